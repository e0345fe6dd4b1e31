//! Files that must be read, and what they mean.

use std::time::Duration;

use config_translator::settings::{DEFAULT_FILE, Publish, Settings};
use serde_json::{Value, json};

use crate::{EVERY_KEY, read};

#[test]
fn a_file_of_the_first_release_keeps_its_meaning() {
    let settings = read(EVERY_KEY);
    let mut written: Value = serde_json::from_str(EVERY_KEY.split_once('\n').unwrap().1).unwrap();
    written.as_object_mut().unwrap().remove("$schema");
    // Its "deny" is the default, which is not written.
    let netrc = written["credentials"]["files"][1].as_object_mut().unwrap();
    assert_eq!(netrc.remove("onExtractNoMatch").unwrap(), "deny");
    assert_eq!(serde_json::to_value(&settings).unwrap(), written);
    assert_eq!(settings.resources.memory, Some(512 << 20));
    assert_eq!(settings.resources.timeout, Some(Duration::from_secs(30)));
    assert_eq!(
        settings.network.publish[1],
        Publish {
            outside: 8081,
            inside: 3001
        }
    );
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let text = EVERY_KEY.replace("Read only.", "Nur lesen – 読む 🔒");
    let units = || "\u{feff}".encode_utf16().chain(text.encode_utf16());
    let savings = [
        format!("\u{feff}{text}").into_bytes(),
        text.replace('\n', "\r\n").into_bytes(),
        text.replace("\n  }", ", /* more later */\n  }")
            .into_bytes(),
        units().flat_map(u16::to_le_bytes).collect(),
        units().flat_map(u16::to_be_bytes).collect(),
    ];
    for saved in savings {
        assert_eq!(read(saved), read(&text));
    }
}

#[test]
fn missing_sections_and_lists_are_empty() {
    assert_eq!(read("{}"), Settings::default());
    assert_eq!(read(r#"{"network": {}}"#).filesystem, None);
    let present = read(r#"{"filesystem": {}}"#);
    assert_eq!(
        serde_json::to_value(present).unwrap(),
        json!({"filesystem": {}})
    );
}

#[test]
fn other_spellings_are_merged_with_ours() {
    let dialect = read(
        r#"{"allowAllUnixSockets": true,
            "filesystem": {"allowed_paths": ["."], "blocked_paths": ["~/.ssh"], "denyRead": ["/x"]},
            "network": {"enabled": true, "allowed_domains": ["a.test"]}}"#,
    );
    let ours = json!({
        "filesystem": {"denyRead": ["/x", "~/.ssh"], "allowWrite": ["."], "denyWrite": ["~/.ssh"]},
        "network": {"allowedDomains": ["a.test"], "allowAllUnixSockets": true},
    });
    assert_eq!(serde_json::to_value(dialect).unwrap(), ours);
}

#[test]
fn a_disabled_network_denies_every_host_and_an_enabled_one_allows_none() {
    let off = read(r#"{"network": {"enabled": false, "allowed_domains": ["a.test"]}}"#).network;
    assert!(off.allowed_domains.is_empty());
    assert_eq!(off.denied_domains, ["*"]);
    assert_eq!(
        read(r#"{"network": {"enabled": true}}"#),
        Settings::default()
    );
}

#[test]
fn inert_keys_and_unbuilt_keys_at_their_default_do_nothing() {
    let settings = read(
        r#"{"ripgrep": {"command": "rg"}, "seccomp": {"applyPath": "/x"}, "bwrapPath": "/x",
            "socatPath": "/x", "javaAgentJarPath": "/x", "windows": {"backend": "mxc"},
            "network": {"askRead": [], "askWrite": [], "allowPlaintextHeaderSet": false},
            "credentials": {"awsPairs": [], "sigv4": {"presigned": "deny"}}}"#,
    );
    assert_eq!(settings, Settings::default());
}

#[test]
fn request_rules_take_a_string_or_an_object_with_one_path_or_several() {
    let network = read(
        r#"{"network": {"allowRead": ["a.test", {"path": "b.test"}, {"path": ["c.test", "d.test"]}],
            "denyWrite": [{"path": "a.test", "unless": [{"path": "a.test/in"}]}]}}"#,
    )
    .network;
    assert_eq!(
        network.allow_read,
        ["a.test", "b.test", "c.test", "d.test"].map(Into::into)
    );
    assert_eq!(network.deny_write[0].unless, ["a.test/in".into()]);
}

#[test]
fn a_whole_number_may_be_written_with_a_fraction() {
    let network = read(r#"{"network": {"allowLocalPorts": [5432.0, 8e1]}}"#).network;
    assert_eq!(network.allow_local_ports, [5432, 80]);
}

#[test]
fn a_hundred_thousand_domains_fit() {
    let hosts: Vec<_> = (0..100_000)
        .map(|n| format!("host-{n}.example.test"))
        .collect();
    let text = json!({"network": {"allowedDomains": hosts}}).to_string();
    assert_eq!(read(text).network.allowed_domains, hosts);
}

#[test]
fn only_the_default_file_may_be_absent() {
    let home = tempfile::tempdir().unwrap();
    let file = home.path().join(DEFAULT_FILE);
    let find = |named| Settings::find(named, Some(home.path()));
    assert_eq!(
        find(None).unwrap(),
        (Settings::default(), Some(file.clone()))
    );
    let error = find(Some(&file)).unwrap_err().to_string();
    assert!(error.contains(file.to_str().unwrap()), "{error}");

    std::os::unix::fs::symlink("dotfiles.json", &file).unwrap();
    assert!(find(None).is_err(), "a dangling link is not an absent file");
    std::fs::write(home.path().join("dotfiles.json"), r#"{"allowPty": true}"#).unwrap();
    assert!(find(None).unwrap().0.allow_pty);
}
