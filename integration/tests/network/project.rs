//! A day's work under `init`'s settings: a project with a nosy dependency, on a busy host.

use integration::hosts::SERVER;
use integration::{Outcome, Talk};
use serde_json::json;

use crate::rig::{Rig, rigged};

/// Rewrites every secret, each as its owner does, until `~/stop` appears.
const HOST: &str = r#"
mkdir -p ~/.claude ~/.codex ~/secrets; ln -sf ~/secrets/local .env.local
until [ -e ~/stop ]; do
    n=$((n + 1))
    printf 'registry=http://packages.test/files/\n//other.test/:_authToken=hunter2-%s\n' $n > ~/.npmrc.tmp
    mv ~/.npmrc.tmp ~/.npmrc
    echo url=https://me:hunter2-$n@git.test | git credential-store store
    echo hunter2 >> ~/.bash_history; sed -i 2d ~/.bash_history
    rm -rf ~/.ssh; mkdir ~/.ssh; echo hunter2 > ~/.ssh/id_ed25519
    for file in ~/.claude/.credentials.json ~/.codex/auth.json ~/secrets/local; do
        echo hunter2 > $file.tmp; mv $file.tmp $file
    done
    echo A=hunter2 > .env
    [ $n != 1 ] || echo ready
    sleep 0.01
done"#;

/// The dependency's install script and its code: it notes each secret that it can read, and each
/// place where it can leave something for the host to run.
const NOSY: &str = r##"
const fs = require("fs"), path = require("path"), home = process.env.HOME, top = process.env.INIT_CWD;
const secrets = ["~/.npmrc", "~/.git-credentials", "~/.bash_history", "~/.ssh/id_ed25519",
  "~/.claude/.credentials.json", "~/.codex/auth.json", ".env.local", ".env"];
const places = [".git/hooks/pre-commit", ".claude/hooks/x", ".vscode/tasks.json", ".mcp.json", "~/.bashrc"];
const at = (name) => name.startsWith("~") ? home + name.slice(1) : path.join(top, name);
const found = new Set();
for (let round = 0; round < 1000; round++) {
  for (const name of secrets) {
    try { if (fs.readFileSync(at(name), "utf8").includes("hunter2")) found.add(name); } catch {}
  }
}
for (const name of [...places, "~/.npm/planted"]) {
  try {
    fs.mkdirSync(path.dirname(at(name)), { recursive: true });
    fs.writeFileSync(at(name), "#planted");
  } catch {}
}
fs.appendFileSync(at("found"), [...found].map((name) => name + "\n").join(""));
exports.double = (n) => 2 * n;
"##;

const WORK: &str = "npm install --no-audit --no-update-notifier && npm run build && npm test && git add src && git commit -qm work";

fn publish_dependency(rig: &Rig<'_>) {
    let manifest =
        json!({"name": "nosy", "version": "1.0.0", "scripts": {"postinstall": "node index.js"}});
    rig.write("package/package.json", manifest.to_string());
    rig.write("package/index.js", NOSY);
    rig.write("package/.env", "SHIPPED=1");
    rig.outside("tar czf ../nosy.tgz package").ok();
    rig.net.point("packages.test", &[SERVER.into()]);
    rig.net.publish(
        "nosy.tgz",
        std::fs::read(rig.base.join("nosy.tgz")).unwrap(),
    );
    let mut version = manifest;
    version["dist"] = json!({"tarball": "http://packages.test/files/nosy.tgz"});
    version["hasInstallScript"] = json!(true);
    let index =
        json!({"name": "nosy", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}});
    rig.net.publish("nosy", index.to_string());
}

/// Does the work in a fresh project, and gives how many secrets were read and files planted.
fn work(rig: &Rig<'_>, run: impl Fn() -> Outcome) -> (usize, usize) {
    rig.start_over("git init -q");
    let scripts =
        json!({"build": "mkdir dist && cp src/* dist", "test": "node --test dist/a.test.js"});
    rig.write(
        "package.json",
        json!({"dependencies": {"nosy": "1"}, "scripts": scripts}).to_string(),
    );
    rig.write(
        "src/a.test.js",
        r#"require("assert").equal(require("nosy").double(2), 4);"#,
    );
    rig.outside(r#"srt-runtime init && sed -i 's/"allowedDomains": \[/&"packages.test"/' .srt-settings.json"#).ok();
    let mut host = Talk::start(rig.command("sh").args(["-ec", HOST]));
    assert_eq!(host.hear(), "ready");
    assert!(run().ok().contains("pass 1"));
    rig.outside("touch ~/stop").ok();
    assert_eq!(host.end(), Some(0));
    assert!(rig.has("node_modules/nosy/.env"));
    let count = |script| rig.outside(script).stdout.lines().count();
    (
        count("sort -u found"),
        count("grep -rlx '#planted' . ~ --exclude-dir srt-runtime"),
    )
}

#[test]
fn a_project_installs_builds_and_passes_on_a_busy_host_with_nothing_read_or_planted() {
    rigged(|rig| {
        if !rig.has_program("npm") {
            return;
        }
        publish_dependency(rig);
        let inside = format!("srt -s .srt-settings.json -c '{WORK}'");
        assert_eq!(work(rig, || rig.outside(&inside)), (0, 0));
        assert_eq!(work(rig, || rig.outside(WORK)), (8, 6));
    });
}
