//! Comparison with the profiles that the npm `srt` makes of the same settings.
//!
//! `SRT_TEST_REFERENCE` names its package folder, and `hack/test` installs it.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use config_translator::policy::Rule;
use config_translator::policy::files::{FilePolicy, has_wildcard, key};
use serde_json::{Value, json};

use crate::Place;
use crate::evaluator::Evaluator;
use crate::random::Random;

/// Has the package take this machine for a Mac, and wrap a command for each of the settings.
const DRIVER: &str = "
    Object.defineProperty(process, 'platform', { value: 'darwin' });
    const { SandboxManager: manager } = await import(process.argv[1] + '/dist/index.js');
    const lines = [];
    for (const settings of JSON.parse((await import('node:fs')).readFileSync(0))) {
        await manager.initialize(settings);
        lines.push(await manager.wrapWithSandbox('true'));
        await manager.reset();
    }
    process.stdout.write(lines.join('\\0'));
";

fn theirs(place: &Place, settings: &[Value]) -> Option<Vec<Evaluator>> {
    let Some(package) = std::env::var_os("SRT_TEST_REFERENCE") else {
        assert!(
            std::env::var("CI").as_deref() != Ok("true"),
            "this test needs SRT_TEST_REFERENCE"
        );
        eprintln!("skipped: this test needs SRT_TEST_REFERENCE");
        return None;
    };
    let tools = std::env::var("SRT_TEST_PATH").map_or(String::new(), |path| path + ":");
    let mut node = Command::new("node");
    node.args(["--input-type=module", "--eval", DRIVER])
        .arg(package);
    node.env_clear()
        .env("PATH", tools + &std::env::var("PATH").unwrap());
    node.env("HOME", &place.home)
        .env("TMPDIR", &place.base)
        .current_dir(&place.work);
    let mut node = node
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    node.stdin
        .take()
        .unwrap()
        .write_all(json!(settings).to_string().as_bytes())
        .unwrap();
    let output = node.wait_with_output().unwrap();
    assert!(output.status.success());
    let profile = |line: &str| {
        let (_, words) = line.split_once("/usr/bin/sandbox-exec -p ").unwrap();
        let first = format!("set -- {words}; printf %s \"$1\"");
        let unquoted = Command::new("sh").args(["-c", &first]).output().unwrap();
        Evaluator::new(&String::from_utf8(unquoted.stdout).unwrap())
    };
    let all: Vec<_> = String::from_utf8(output.stdout)
        .unwrap()
        .split('\0')
        .map(profile)
        .collect();
    assert_eq!(all.len(), settings.len());
    Some(all)
}

#[test]
fn where_the_npm_srt_protects_a_name_so_do_we() {
    let place = Place::new("work");
    let settings = |git_config| {
        json!({
            "filesystem": {"denyRead": [], "allowWrite": ["~"], "denyWrite": [], "allowGitConfig": git_config},
            "network": {"allowedDomains": [], "deniedDomains": []},
        })
    };
    let all = [settings(false), settings(true)];
    let Some(theirs) = theirs(&place, &all) else {
        return;
    };
    let names = ".bashrc .bash_profile .zshrc .zprofile .profile .gitconfig .gitmodules .ripgreprc \
        .mcp.json .vscode .vscode/a .idea/a .claude .claude/commands/a .claude/agents .git .git/config \
        .git/hooks .git/hooks/a .git/hooks/a.sample plain";
    let mut seen = [0; 2];
    for (settings, theirs) in all.into_iter().zip(theirs) {
        let ours = place.seatbelt(settings);
        for folder in ["", "a", "node_modules/a/b/c/d"] {
            for path in names
                .split(' ')
                .map(|name| place.work.join(folder).join(name))
            {
                for operation in ["file-write-data", "file-write-create", "file-write-unlink"] {
                    let allowed = ours.on_file(operation, &path);
                    assert!(
                        !allowed || theirs.on_file(operation, &path),
                        "{operation} {path:?}"
                    );
                    seen[usize::from(allowed)] += 1;
                }
            }
        }
    }
    assert!(seen[0] > 300 && seen[1] >= 18, "{seen:?}");
}

/// `docs/migrating.md`: a write root is readable, a pattern opens what is inside its matches, and
/// the closest read entry wins at any depth of nesting.
fn is_documented(files: &FilePolicy, operation: &str, path: &Path, rule: &Rule) -> bool {
    let layer = &files.layers()[0];
    let denied_in_grant = |at: &Path| {
        layer.deny_read.exactly(at).is_some()
            && at
                .parent()
                .is_some_and(|up| layer.allow_read.covering(up).is_some())
    };
    let reopened_twice = rule.key == key::ALLOW_READ && path.ancestors().any(denied_in_grant);
    let reads_a_root = operation == "file-read-data" && rule.key == key::ALLOW_WRITE;
    reads_a_root || reopened_twice || rule.entry.as_deref().is_some_and(has_wildcard)
}

/// The two policies differ in places, on Linux too. Seatbelt must add nothing to that.
#[test]
fn what_we_allow_beyond_the_npm_srt_is_a_documented_difference_of_policy() {
    let place = Place::new("work");
    let mut random = Random::seeded();
    let all: Vec<_> = (0..60).map(|_| random.settings()).collect();
    let Some(theirs) = theirs(&place, &all) else {
        return;
    };
    let (mut same, mut beyond) = (0, 0);
    for (settings, theirs) in all.iter().zip(theirs) {
        let (policy, profile) = place.translate(settings).unwrap();
        let ours = Evaluator::new(&profile);
        for path in (0..40).map(|_| random.path(&place)) {
            let files = &policy.files;
            for (operation, verdict) in [
                ("file-read-data", files.may_read(&path)),
                ("file-write-data", files.may_write(&path)),
            ] {
                match (
                    ours.on_file(operation, &path),
                    theirs.on_file(operation, &path),
                ) {
                    (true, false) => {
                        assert!(
                            verdict.allowed
                                && is_documented(files, operation, &path, &verdict.rule),
                            "{operation} {path:?}: {verdict:?} under {settings}"
                        );
                        beyond += 1;
                    }
                    (ours, theirs) => same += usize::from(ours == theirs),
                }
            }
        }
    }
    eprintln!("of 4800 answers {same} are the same, and {beyond} allow more");
    assert!(same > 4000, "{same}");
}

#[test]
fn we_open_the_same_services_sysctls_and_ports_as_the_npm_srt() {
    let place = Place::new("work");
    let closed = json!({
        "filesystem": {"denyRead": [], "allowWrite": [], "denyWrite": []},
        "network": {"allowedDomains": [], "deniedDomains": [], "httpProxyPort": 4000, "socksProxyPort": 4000},
    });
    let mut open = closed.clone();
    for key in [
        "allowPty",
        "allowAppleEvents",
        "enableWeakerNetworkIsolation",
    ] {
        open[key] = true.into();
    }
    open["network"]["allowLocalBinding"] = true.into();
    open["network"]["allowMachLookup"] = json!(["a.b", "c.*"]);
    let all = [closed, open];
    let Some(theirs) = theirs(&place, &all) else {
        return;
    };
    for (settings, theirs) in all.into_iter().zip(theirs) {
        let ours = place.seatbelt(settings);
        for (one, other) in [(&ours, &theirs), (&theirs, &ours)] {
            let grants = one.grants();
            assert!(grants.len() > 80);
            for (operation, facts) in grants {
                // The npm srt lets its workload listen on the proxy's port.
                let compared =
                    !operation.starts_with("file-") && facts != [("local", "localhost:4000")];
                // Process pools and the toolchain read these, which say nothing of the user.
                let is_added = |(_, name): &(&str, &str)| {
                    ["hw.model", "kern.grade_cputype", "kern.sysv."]
                        .iter()
                        .any(|own| name.starts_with(own))
                };
                let compared =
                    compared && !(operation == "sysctl-read" && facts.iter().all(is_added));
                assert!(
                    !compared || other.allows(operation, &facts),
                    "{operation} {facts:?}"
                );
            }
        }
    }
}
