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

#[test]
fn java_finds_its_cgroup_and_attaches_to_itself() {
    Workflow::new("java").needs("java jcmd")
        .host(r#"echo 'class A { public static void main(String[] a) throws Exception {
            System.out.println(java.lang.management.ManagementFactory.getPlatformMBeanServer().getDefaultDomain());
            java.io.File.createTempFile("abc", "").delete();
            System.out.println(new ProcessBuilder("jcmd", "" + ProcessHandle.current().pid(), "VM.version").start().waitFor()); } }' > A.java"#)
        .step("java A.java").compare();
}

#[test]
fn message_queues_tmux_and_postgres_work() {
    Workflow::new("services").needs("python3 tmux").variable("SHELL", "/bin/sh").unstable(&["./db"])
        .step(r#"python3 -c 'import ctypes, os; c = ctypes.CDLL(None); name = b"/srt-%d" % os.getpid(); print(c.mq_open(name, 0o102, 0o600, None) > 0, c.mq_unlink(name))'"#)
        .step("tmux -S socket new -d 'echo in > pane; tmux -S socket wait -S done; cat'; tmux -S socket wait done; tmux -S socket kill-server; rm -f socket; cat pane")
        .step("PATH=$(echo /usr/lib/postgresql/*/bin):$PATH; initdb -A trust --no-sync db > /dev/null; pg_ctl -s -D db -o \"-k $PWD/db -h ''\" -l db/log start; psql -h $PWD/db -Atc 'select 6 * 7' postgres; pg_ctl -s -D db stop")
        .compare();
}

#[test]
fn package_managers_take_turns_inside_and_outside() {
    let library = r#"mkdir ~/lib; cd ~/lib; echo '{"name": "lib", "version": "1.0.0"}' > package.json; echo 'exports.n = 7' > index.js; tar czf "$OLDPWD/lib.tgz" --mtime=@0 -C ~ lib; cd "$OLDPWD"; echo '{"name": "app"}' > package.json"#;
    for (name, add, install) in [
        ("npm", "npm install --no-audit", "npm ci --no-audit"),
        ("pnpm", "pnpm add", "pnpm install"),
        ("bun", "bun add", "bun install"),
    ] {
        Workflow::new(name)
            .with_tools("npm/node_modules/.bin")
            .needs(name)
            .settings(serde_json::json!({"presets": ["npm"]}))
            .unstable(&["./node_modules/.*"])
            .variable("npm_config_update_notifier", "false")
            .host(library)
            .step(&format!("{add} ./lib.tgz > /dev/null 2>&1"))
            .host(&format!("{install} > /dev/null 2>&1"))
            .step(&format!(
                "rm -r node_modules; {install} > /dev/null 2>&1; node -p 'require(\"lib\").n'"
            ))
            .compare();
    }
}

#[test]
fn go_gradle_and_dotnet_build() {
    let presets = || serde_json::json!({"presets": ["go", "gradle", "dotnet"]});
    Workflow::new("go").needs("go").settings(presets()).step("go mod init a 2>&-; echo 'package main; func main() { println(7) }' > a.go; go vet; go run .").compare();
    Workflow::new("gradle").with_tools("apart/bin").needs("gradle").settings(presets()).unstable(&["./.gradle", "./build"])
        .host("touch settings.gradle; echo 'plugins { id \"java\" }' > build.gradle; mkdir -p src/main/java; echo 'class A {}' > src/main/java/A.java")
        .step("gradle -q --offline --no-daemon -Duser.home=$HOME -g ~/.gradle jar; ls build/libs").compare();
    Workflow::new("dotnet").with_tools("apart/lib/dotnet").needs("dotnet").settings(presets()).unstable(&["./obj", "./bin"]).variable("DOTNET_CLI_TELEMETRY_OPTOUT", "1").variable("DOTNET_NOLOGO", "1").variable("DOTNET_SYSTEM_GLOBALIZATION_INVARIANT", "1")
        .host("echo '<configuration><packageSources><clear/></packageSources></configuration>' > nuget.config; dotnet new console -n a -o . --no-restore > /dev/null")
        .step("dotnet build --disable-build-servers -p:UseAppHost=false -v q > /dev/null; dotnet bin/Debug/*/a.dll").compare();
}
