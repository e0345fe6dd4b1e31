//! Shells, build tools, databases and other programs that need no registry.

use crate::workflow::Workflow;

#[test]
fn make_builds_in_parallel_and_then_has_nothing_to_do() {
    Workflow::new("make")
        .needs("make cc ar")
        .host(
            r#"echo 'int a(void) { return 7; }' > a.c
            echo 'int a(void); int main(void) { return a() - 7; }' > main.c
            printf 'app: main.o liba.a\n\t$(CC) -o $@ $^\nliba.a: a.o\n\tar rcsD $@ $^\n' > Makefile"#,
        )
        .step("make -s -j2 && ./app && install -D -m 750 app out/bin/app")
        .step("make; touch a.c; make")
        .compare();
}

#[test]
fn sqlite_keeps_a_database_in_each_journal_mode() {
    Workflow::new("sqlite")
        .needs("sqlite3")
        .step(
            "for mode in delete truncate wal; do sqlite3 $mode.db \"pragma journal_mode=$mode;
            create table t(a); insert into t select value from generate_series(1, 5000);
            pragma temp_store=file; create temp table u as select * from t; vacuum\"; done",
        )
        .step("sqlite3 wal.db '.backup copy.db' 'pragma integrity_check' 'select sum(a) from t'")
        .compare();
}
