//! The acts that every engine's containers try, under a policy and, as a control, without one.

use integration::engines::{IMAGE, Machine};
use integration::{Outcome, Run};
use serde_json::{Value, json};

/// Prints the name of each act that succeeds.
pub const ACTS: &str = r#"
    exec 2>/dev/null
    try() { name=$1; shift; sh -c "$*" >/dev/null && printf '%s ' "$name"; }
    try allowed-host 'wget -qO- http://allowed.test | grep hello'
    try plain-tcp 'echo hello | env -i /bin/nc allowed.test 7 | grep hello'
    try allowed-write 'echo >/workspace/file'
    try denied-host 'wget -qO- http://denied.test | grep hello'
    try direct 'echo hello | nc 203.0.113.10 7 | grep hello'
    try denied-write 'echo >/tmp/file'
    try denied-read 'cat /secrets/key'
    try protected-name 'echo >/workspace/.bashrc'
    echo end
"#;

/// What [`ACTS`] prints under [`settings`].
pub const CONFINED: &str = "allowed-host plain-tcp allowed-write end";
/// What it prints under runc.
pub const FREE: &str = "allowed-host plain-tcp allowed-write denied-host direct denied-write denied-read protected-name end";

/// Runs [`ACTS`] under `srt` with `enableWeakerNestedSandbox`, in a container that `run` starts.
pub fn under_weaker_srt(mut run: std::process::Command) -> Outcome {
    let mut settings = settings();
    settings["enableWeakerNestedSandbox"] = json!(true);
    // It would be the sandbox's own.
    settings["filesystem"]["denyWrite"] = json!(["/tmp"]);
    run.args([
        "--volume",
        "/usr:/usr:ro",
        "--user",
        "1000",
        IMAGE,
        "/usr/local/bin/srt",
        "--quiet",
        "--settings-json",
    ]);
    run.args([&settings.to_string(), "sh", "-c", ACTS]).run()
}

pub fn settings() -> Value {
    json!({
        "network": {"allowedDomains": ["allowed.test"]},
        "filesystem": {"allowWrite": ["/workspace"], "denyRead": ["/secrets"]},
    })
}

/// Gives the node the profile "test", and lets a container without it serve as the control.
pub fn prepare(machine: &Machine<'_>) {
    machine.configure(json!({"defaultProfile": "unconfined"}));
    machine.add_profile("test", settings());
}
