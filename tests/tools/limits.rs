//! Input at and past each stated limit, under caps on memory and processor time.

use std::process::Command;

use config_translator::policy::git::MAX_CONFIG_BYTES;
use config_translator::settings::MAX_BYTES;
use integration::{Run, Scene, User};
use serde_json::json;

use crate::learn::refusal;

/// `words` as a command whose every process dies past `mebibytes` of data, or a minute of work.
fn capped(scene: &Scene, mebibytes: usize, words: &[&str]) -> Command {
    let mut command = scene.command("prlimit");
    command.arg(format!("--data={}", mebibytes << 20));
    command.args(["--cpu=60", "--core=0"]).args(words);
    command
}

#[test]
fn settings_past_a_limit_are_refused() {
    let scene = Scene::new(User::Ordinary);
    let check = |file| capped(&scene, 64, &["srt-runtime", "check", "-s", file]).run();
    scene.write("s", "{}".to_owned() + &" ".repeat(MAX_BYTES - 2));
    check("s").ok();
    check("/dev/zero").exits(2).says("at most 4 MiB");
    let entry =
        |section: &str, key: &str, text: String| json!({section: {key: [text]}}).to_string();
    for (text, problem) in [
        ("[".repeat(MAX_BYTES), "nested more than"),
        (r#"{"a":"#.repeat(MAX_BYTES / 5), "nested more than"),
        (
            entry("filesystem", "denyRead", "/a".repeat(1 << 20)),
            "filesystem.denyRead",
        ),
        (
            entry("filesystem", "denyWrite", "*a".repeat(1 << 10)),
            "filesystem.denyWrite",
        ),
        (
            entry("network", "allowedDomains", "é.".repeat(1 << 20)),
            "network.allowedDomains",
        ),
    ] {
        scene.write("s", text);
        check("s").exits(2).says(problem);
    }
}

#[test]
fn a_log_without_an_end_is_refused() {
    let scene = Scene::new(User::Ordinary);
    let learn = |log| capped(&scene, 64, &["srt-runtime", "learn", log]).run();
    learn("/dev/null").ok();
    learn("/dev/zero").exits(2).says("at most 1 MiB");
}

#[test]
fn a_log_at_its_limits_is_learned_from() {
    let scene = Scene::new(User::Ordinary);
    let learn = || capped(&scene, 64, &["srt-runtime", "learn", "log"]).run();
    let host = |n| refusal("network-outbound", format!("h{n}.test:1"));
    scene.write("log", String::from_iter((0..10_000).map(host)));
    assert_eq!(learn().ok().matches(".test:1").count(), 10_000);

    // Together these are larger than the memory.
    let long = |n| refusal("file-write", format!("/{n}/{}", "a".repeat(1_000_000)));
    scene.write("log", String::from_iter((0..70).map(long)));
    assert_eq!(learn().exits(0).stderr.lines().count(), 70);
}

#[test]
fn a_bundle_past_a_limit_is_refused() {
    let scene = Scene::new(User::Ordinary);
    let run = || capped(&scene, 128, &["srt-runtime", "run", "b"]).run();
    crate::policy::tool(&scene, "bundle", &["-o", "b", "true"]).ok();
    run().ok();
    let nested = r#"{"ociVersion": "1.2.1", "windows": {"credentialSpec": {"a":"#.to_owned();
    scene.write("b/config.json", nested + &"[".repeat(8 << 20));
    run().exits(125).says("recursion limit");
    scene.outside("truncate -s 1G b/config.json").ok();
    run().exits(125).says("larger than 16 MiB");
}

#[test]
fn a_control_line_larger_than_memory_is_passed_over() {
    let scene = Scene::new(User::Ordinary);
    // The command ends when the last line has been reported.
    let script = r#"{ head -c 100M /dev/zero; echo; echo '{"allowPty": true}'; } |
        srt --control-fd 3 sh -c 'until grep -q allowPty told; do sleep 0.1; done' 3<&0 </dev/null 2>told
        cat told >&2"#;
    let outcome = capped(&scene, 64, &["timeout", "120", "sh", "-c", script]).run();
    outcome.says("at most 4 MiB").says("allowPty cannot change");
}

#[test]
fn the_largest_git_config_does_not_swell_the_guard() {
    let scene = Scene::new(User::Ordinary);
    scene.outside("git init -q").ok();
    let settings = scene.settings.to_str().unwrap();
    let install = |entries: usize| {
        let header = format!("[color \"{}\"]\n", "b".repeat(490));
        scene.write("more", header + &"a\n".repeat(entries));
        let script = "cd .git && rm -f config.lock && cat config ../more > config.lock &&
            mv config.lock config";
        capped(&scene, 128, &["srt", "-s", settings, "sh", "-c", script]).run()
    };
    install(10).ok();

    install(MAX_CONFIG_BYTES / 2 - 1000).ok();
    let before = scene.read(".git/config");
    install(MAX_CONFIG_BYTES).exits(1).says("File too large");
    assert_eq!(scene.read(".git/config"), before);
}

#[test]
fn long_lists_are_read_or_refused_without_a_pass_over_each_pair() {
    let scene = Scene::new(User::Ordinary);
    let list = |form: &str| Vec::from_iter((0..60_000).map(|n| form.replace('N', &n.to_string())));
    let tool = |verb, settings| {
        let file = scene.set(settings).settings.to_str().unwrap();
        capped(&scene, 256, &["srt-runtime", verb, "-s", file]).run()
    };
    let hosts = json!({"allowedDomains": list("hN.test")});
    tool(
        "check",
        json!({"presets": vec!["npm"; 300_000], "network": hosts}),
    )
    .ok();
    for files in [
        json!({"allowWrite": list("/n/N/*"), "denyRead": list("/n/N/*a")}),
        json!({"allowWrite": list("/N")[..9000], "unprotect": list(".claude/settingsN.json")}),
    ] {
        tool("seatbelt", json!({"filesystem": files}))
            .exits(2)
            .says("512 KiB");
    }
}
