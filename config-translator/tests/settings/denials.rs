//! A denial either protects what it names, or is refused with the spelling that does.

use std::fs;

use config_translator::policy::{Context, Policy};
use config_translator::settings::Settings;
use serde_json::{Value, json};

/// Judges `settings` in a folder that holds `me/.ssh`, `work/.env` and `extra`.
fn judge(settings: &Value, extra: &[&str]) -> Result<(), String> {
    let top = tempfile::tempdir().unwrap();
    let at = |path: &str| top.path().join(path);
    for path in ["me/.ssh", "work/.env"].iter().chain(extra) {
        fs::create_dir_all(at(path)).unwrap();
    }
    let settings = Settings::parse(settings.to_string().as_bytes(), "s.json");
    let settings = settings.map_err(|error| error.to_string())?;
    let policy = Policy::new(&[settings], &Context::new(at("work"), Some(at("me"))));
    policy.map(drop).map_err(|error| error.to_string())
}

fn path_lists(entry: &str) -> [Value; 4] {
    let credential = |mode| json!({"credentials": {"files": [{"path": entry, "mode": mode, "injectHosts": []}]}});
    [
        json!({"filesystem": {"denyRead": [entry]}}),
        json!({"filesystem": {"denyWrite": [entry]}}),
        credential("deny"),
        credential("mask"),
    ]
}

#[track_caller]
fn says(settings: &Value, advice: &str) {
    let message = judge(settings, &[]).expect_err(&settings.to_string());
    assert!(message.contains(advice), "{settings}\n{message}");
}

#[test]
fn a_path_for_a_shell_is_refused_with_its_spelling() {
    const SSH: &str = r#"write "~/.ssh""#;
    const BOTH: &str = r#"write "~/.ssh", "~/.aws""#;
    for (entry, advice) in [
        ("$HOME/.ssh", SSH),
        ("${HOME}/.ssh", SSH),
        (r"%USERPROFILE%\.ssh", SSH),
        (r#""$HOME/.ssh" "#, SSH),
        ("'~/.ssh'", SSH),
        (" ~/.ssh", SSH),
        ("~/.ssh\u{200b}", SSH),
        ("~me/.ssh", SSH),
        ("~.ssh", SSH),
        ("./~/.ssh", SSH),
        ("Read(~/.ssh)", SSH),
        ("~/.ssh # keys", SSH),
        ("~/.{ssh,aws}", BOTH),
        ("$HOME/.{ssh,aws}", BOTH),
        ("~/.ssh ~/.aws", BOTH),
        ("~/.ssh, ~/.aws", BOTH),
        ("~/.ssh:~/.aws", BOTH),
        ("~/.ssh\n~/.aws", BOTH),
        ("*.pem *.key", r#"write "*.pem", "*.key""#),
        ("**/*.{pem,key}", r#"write "**/*.pem", "**/*.key""#),
        ("$(pwd)/.env", r#"write "./.env""#),
        (r"~/My\ Keys", r#"write "~/My Keys""#),
        ("file:///etc/my%20key", r#"write "/etc/my key""#),
        ("$XDG_CONFIG_HOME/gh", "write the path out"),
        ("/home/$USER/.ssh", "write the path out"),
        ("~other/.ssh", "absolute path"),
        ("!.env.example", "no exception"),
        ("*.@(pem|key)", "one entry for each"),
        (r".*\.pem", "not a regular expression"),
        (r"C:\Users\me", "no drives"),
    ] {
        path_lists(entry).iter().for_each(|one| says(one, advice));
    }
    says(&path_lists("~/.tokens/*")[3], "name each file");
}

#[test]
fn ordinary_names_pass_though_they_are_absent() {
    for entry in [
        "~/Library/Application Support/Bob's keys (old)",
        "**/Screenshot *.png",
        "**/*~",
        "~$*.docx",
        "/sys/bus/pci/0000:00:1f.0",
        "app/[id]/100%",
        "**/[$]id[,]v",
    ] {
        assert_eq!(judge(&path_lists(entry)[0], &[]), Ok(()), "{entry}");
    }
}

#[test]
fn an_odd_name_passes_if_it_is_literal_or_exists() {
    for name in ["$id.tsx", "{a,b}", "a, b", "tail ", "!x", r"a\b", "~x"] {
        let literal = json!({"filesystem": {"denyRead": [{"path": name, "literal": true}]}});
        assert_eq!(judge(&literal, &[]), Ok(()));
        for entry in [name, &format!("{name}/absent")] {
            for settings in path_lists(entry) {
                assert_eq!(judge(&settings, &[&format!("work/{name}")]), Ok(()));
            }
        }
        assert!(judge(&path_lists(name)[0], &[]).is_err(), "{name}");
    }
    let decoy = judge(&path_lists("$HOME/.ssh")[0], &["work/$HOME/.ssh"]);
    assert!(decoy.unwrap_err().contains("~/.ssh"));
}

#[test]
fn misspelled_variables_hosts_requests_and_headers_are_refused() {
    for (section, key, entry, meant) in [
        ("environment", "deny", "$TOKEN", r#""TOKEN""#),
        ("environment", "deny", "%TOKEN% ", r#""TOKEN""#),
        ("environment", "deny", "A, ${B}", r#""A", "B""#),
        ("environment", "deny", "*_{A,B}", r#""*_A", "*_B""#),
        ("environment", "deny", "^AWS_.*", r#""AWS_*""#),
        (
            "network",
            "deniedDomains",
            ".a.test",
            r#""a.test", "*.a.test""#,
        ),
        (
            "network",
            "deniedDomains",
            "a.test b.test",
            r#""a.test", "b.test""#,
        ),
        (
            "network",
            "deniedResolvedAddresses",
            "10.0.0.0/8 ",
            r#""10.0.0.0/8""#,
        ),
        (
            "network",
            "denyRead",
            "a.test/{x,y}",
            r#""a.test/x", "a.test/y""#,
        ),
        ("network", "denyWrite", "a.test/x ", r#""a.test/x""#),
        (
            "network",
            "denyWrite",
            "a.test/x, b.test",
            r#""a.test/x", "b.test""#,
        ),
        (
            "network",
            "stripResponseHeaders",
            "Set-Cookie:",
            r#""Set-Cookie""#,
        ),
    ] {
        says(&json!({section: {key: [entry]}}), &format!("write {meant}"));
        let meant: Value = serde_json::from_str(&format!("[{meant}]")).unwrap();
        assert_eq!(judge(&json!({section: {key: meant}}), &[]), Ok(()));
    }
}

#[test]
fn a_huge_value_is_never_repeated_whole() {
    for unit in ["x", "$a", "{a,b}", "a, ", "${"] {
        for huge in [unit.repeat(500_000), format!("${}", unit.repeat(800))] {
            let others = [
                json!({"network": {"deniedDomains": [huge]}}),
                json!({"network": {"deniedResolvedAddresses": [huge]}}),
                json!({"credentials": {"envVars": [{"name": huge, "mode": "deny"}]}}),
            ];
            for settings in path_lists(&huge).iter().chain(&others) {
                let message = judge(settings, &[]).err().unwrap_or_default();
                assert!(message.len() < 2000, "{unit}: {}", message.len());
                assert!(huge.len() < 5000 || !message.is_empty());
            }
        }
    }
}
