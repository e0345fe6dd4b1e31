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

#[test]
fn yarn_pip_uv_and_maven_work_from_local_packages() {
    let presets = || serde_json::json!({"presets": ["npm", "pip", "maven"]});
    let package = r#"mkdir lib; echo '{"name": "lib", "version": "1.0.0"}' > lib/package.json; echo 'exports.n = 7' > lib/index.js; echo '{"name": "app"}' > package.json"#;
    for (name, folder) in [
        ("yarn", "npm/node_modules/yarn/bin"),
        ("yarn-berry", "npm/node_modules/@yarnpkg/cli-dist/bin"),
    ] {
        Workflow::new(name).needs("node").variable("Y", integration::tools(folder).join("yarn.js")).settings(presets()).unstable(&["./.yarn", "./node_modules/.*", "./.pnp.*"])
            .variable("YARN_ENABLE_TELEMETRY", "0").variable("YARN_DISABLE_SELF_UPDATE_CHECK", if name == "yarn" { "true" } else { "" })
            .host(package)
            .step("[ $YARN_DISABLE_SELF_UPDATE_CHECK ] || unset YARN_DISABLE_SELF_UPDATE_CHECK; node $Y add lib@file:./lib > /dev/null 2>&1; node $Y node -p 'require(\"lib\").n' | grep -x 7")
            .compare();
    }
    let wheel = r"mkdir -p ~/w/lib-1.dist-info; cd ~/w; echo 'def main(): print(7)' > lib.py; cd lib-1.dist-info; touch RECORD
        printf 'Metadata-Version: 2.1\nName: lib\nVersion: 1\n' > METADATA; printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > WHEEL
        printf '[console_scripts]\nlib = lib:main\n' > entry_points.txt; cd ..; python3 -m zipfile -c ~/lib-1-py3-none-any.whl *";
    Workflow::new("python").with_tools("apart/bin").needs("uv uvx").settings(presets()).unstable(&["*/__pycache__", "*/RECORD", "*/uv_cache.json", "*/direct_url.json"])
        .variable("UV_PYTHON", "/usr/bin/python3").variable("UV_OFFLINE", "1")
        .host(wheel)
        .step("/usr/bin/python3 -m venv a; a/bin/pip -q --disable-pip-version-check install --no-index -f ~ lib; a/bin/lib")
        .step("uv -q venv b; uv -q pip install -p b --no-index -f ~ lib; b/bin/lib; uvx -q --no-index -f ~ lib")
        .compare();
    Workflow::new("maven").needs("mvn").settings(presets())
        .host("echo '<project><modelVersion>4.0.0</modelVersion><groupId>a</groupId><artifactId>a</artifactId><version>1</version></project>' > pom.xml")
        .step("mvn -q -B -o -Duser.home=$HOME validate")
        .compare();
}

#[test]
fn gh_and_a_headless_browser_start() {
    Workflow::new("gh")
        .needs("gh")
        .settings(serde_json::json!({"presets": ["github"]}))
        .host("gh config set editor vi")
        .step("gh config get editor")
        .compare();
    Workflow::new("chromium").needs("chromium").unstable(&["./profile"])
        .settings(serde_json::json!({"ignoreViolations": {"*": ["*"]}}))
        .host("echo '<script>document.write(6 * 7)</script>' > a.html")
        .step("HOME=$PWD/profile chromium --headless --no-sandbox --disable-background-networking --host-resolver-rules='MAP * ~NOTFOUND' --dump-dom a.html 2> /dev/null")
        .compare();
}

#[test]
fn no_descriptor_number_is_special_and_a_lack_of_them_changes_nothing() {
    Workflow::new("descriptors").needs("python3")
        .host("git init -q ~/a; git -C ~/a commit -q --allow-empty -m one; tar cf ~/a.tar -C ~ a; echo kept > old")
        .step("ulimit -n 64; cp -a ~/a b; tar xf ~/a.tar; python3 -c 'import shutil; shutil.copytree(\"a\", \"c\")'; node -e 'fs.cpSync(\"a\", \"d\", {recursive: true})'; git -C b worktree add -q ../e")
        .step(r#"python3 -c '
import os, resource, signal
signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(0, 1e-4, 1e-4)
import ctypes; write = ctypes.CDLL(None).write; os.dup2(os.open("big", os.O_WRONLY | os.O_CREAT, 0o644), 1010)
print(all(write(1010, b"x", 1) == 1 for _ in range(20000))); signal.setitimer(0, 0)
resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
for name in ["new", "old"]:
    try: open(name, "w")
    except OSError as error: print(error)'"#)
        .unstable(&["*/logs/*"])
        .compare();
}

#[test]
fn cpythons_tests_of_the_system_pass_as_they_do_outside() {
    // What fails either way is listed too. These cases reach other hosts, or use families of sockets that the sandbox refuses.
    let run = "/usr/bin/python3 -m test -v -j2 -i '*CAN*' -i '*RDS*' -i '*TIPC*' -i '*VSOCK*' -i '*Crypto*' -i '*Bluetooth*' -i '*SCTP*' -i '*Qipcrtr*' \\
        test_os test_socket test_subprocess test_shutil test_tempfile 2>&1 | grep -E '^(FAIL|ERROR): ' | sort -u";
    Workflow::new("cpython")
        .needs("/usr/lib/python3.*/test/test_os.py")
        .step(run)
        .compare();
}
