//! Starting a real sandbox, and seeing what it refuses.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::json;
use srt_sandbox::launch::scratch::Scratch;

use super::{Check, Level, engines};

/// Prints a word for each act that went as it should. Its input is the caller's network namespace.
const SCRIPT: &str = r#"
    echo >allowed && echo works
    (echo >../outside) 2>&- || echo writes
    (read -r line <../secret) 2>&- || echo reads
    (echo >.bashrc) 2>&- || echo names
    [ /proc/self/ns/net -ef /proc/self/fd/0 ] || echo network
"#;

/// Each word, with its check's name, what it shows, and the check that says how to get it.
const PROTECTIONS: [(&str, &str, &str, &str); 4] = [
    (
        "writes",
        "write rules",
        "a write outside allowWrite",
        "Landlock",
    ),
    ("reads", "read rules", "a read under denyRead", "Landlock"),
    (
        "names",
        "protected names",
        "making a .bashrc",
        "seccomp notification",
    ),
    (
        "network",
        "private network",
        "sharing the host's network",
        "user namespaces",
    ),
];

pub fn run() -> Result<(Level, Vec<Check>)> {
    let beside = std::env::current_exe()?.with_file_name("srt");
    let Some(srt) = beside
        .is_file()
        .then_some(beside)
        .or_else(|| engines::find("srt"))
    else {
        return Ok((
            Level::None,
            vec![Check::fail(
                "sandbox",
                "there is no srt program",
                "install srt beside srt-runtime",
            )],
        ));
    };
    let scratch = Scratch::new()?;
    fs::write(scratch.path().join("secret"), "secret\n")?;
    let mut checks = Vec::new();
    for (level, name) in [(Level::Full, "sandbox"), (Level::Weaker, "weaker sandbox")] {
        let said = match start(&srt, &scratch, level) {
            Ok(said) => said,
            Err(error) => {
                checks.push(Check::fail(name, error.to_string(), "see the checks above"));
                continue;
            }
        };
        checks.push(Check::pass(name, "started, and wrote an allowed file"));
        for (word, name, act, cause) in PROTECTIONS {
            checks.push(if said.lines().any(|line| line == word) {
                Check::pass(name, format!("{act} was refused"))
            } else {
                Check::fail(
                    name,
                    format!("{act} was not refused"),
                    format!("see {cause}, above"),
                )
            });
        }
        // A weaker sandbox lacks a private network or the protected names, but never these.
        let needed = &PROTECTIONS[..if level == Level::Full { 4 } else { 2 }];
        if needed
            .iter()
            .all(|(word, ..)| said.lines().any(|line| line == *word))
        {
            return Ok((level, checks));
        }
    }
    Ok((Level::None, checks))
}

fn start(srt: &Path, scratch: &Scratch, level: Level) -> Result<String> {
    let settings = json!({
        "filesystem": {"allowWrite": ["."], "denyRead": [scratch.path().join("secret")]},
        "enableWeakerNestedSandbox": level == Level::Weaker,
    });
    let mut command = Command::new(srt);
    command.args([
        "--quiet",
        "--settings-json",
        &settings.to_string(),
        "/bin/sh",
        "-c",
        SCRIPT,
    ]);
    let output = command
        .current_dir(scratch.temp())
        .stdin(fs::File::open("/proc/self/ns/net")?)
        .output()?;
    let said = String::from_utf8_lossy(&output.stdout).into_owned();
    anyhow::ensure!(
        said.starts_with("works"),
        "{}",
        String::from_utf8_lossy(&output.stderr)
            .trim()
            .replace('\n', " ")
    );
    Ok(said)
}
