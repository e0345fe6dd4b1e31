//! Secrets that a command can use and cannot read.

use integration::hosts::GIT_TOKEN;
use integration::{Outcome, Run};
use serde_json::{Value, json};

use crate::rig::{CURLS, Rig, rigged};

fn with_credentials(rig: &Rig<'_>, credentials: Value) {
    let network = json!({"allowedDomains": ["*.test"], "tlsTerminate": {}});
    rig.settings(json!({"network": network, "credentials": credentials}));
}

fn masking_token(rig: &Rig<'_>) {
    let token = json!({"name": "TOKEN", "mode": "mask", "injectHosts": ["git.test"]});
    with_credentials(rig, json!({"envVars": [token]}));
}

fn with_token(rig: &Rig<'_>, script: &str) -> Outcome {
    let outcome = rig.script(script).env("TOKEN", GIT_TOKEN).run();
    assert!(!format!("{outcome:?}").contains(GIT_TOKEN), "{outcome:#?}");
    outcome
}

/// For each request since the last call, whether it had the real token.
fn had_token(rig: &Rig<'_>) -> Vec<bool> {
    let requests = rig.net.take_seen().requests;
    let had = |request| format!("{request:?}").contains(GIT_TOKEN);
    requests.into_iter().map(had).collect()
}

#[test]
fn git_pushes_with_a_token_that_it_never_held() {
    rigged(|rig| {
        let remote = rig.net.repository("r");
        masking_token(rig);
        let commit =
            "git clone -q https://git.test/git/r && git -C r commit -q --allow-empty -m new";
        with_token(rig, commit).ok();
        let push = |host| format!("git -C r push https://me:$TOKEN@{host}/git/r main");
        with_token(rig, &push("other.test"))
            .fails()
            .says("Authentication failed");
        with_token(rig, &format!("echo $TOKEN; {}", push("git.test"))).ok();
        let pushed = std::fs::read_to_string(remote.join("refs/heads/main")).unwrap();
        assert_eq!(pushed, rig.read("r/.git/refs/heads/main"));
    });
}

#[test]
fn the_real_value_goes_only_into_headers_for_its_host_over_tls() {
    rigged(|rig| {
        masking_token(rig);
        for curl in CURLS {
            let script = format!(
                r#"send() {{ {curl} -H "X-Key: $TOKEN" "$@"; }}
                send https://git.test https://other.test http://git.test
                send -H 'Host: other.test' https://git.test
                send -H 'Host: git.test' https://other.test
                send -L https://git.test/redirect/https://other.test"#
            );
            with_token(rig, &script).ok();
            assert_eq!(
                had_token(rig),
                [true, false, false, false, false, true, false]
            );
        }
        with_token(rig, "curl -f -d $TOKEN https://git.test/$TOKEN").ok();
        let request = rig.net.seen().requests.remove(0);
        assert_eq!(request.body, request.target.as_bytes()[1..]);
        assert_eq!(had_token(rig), [false]);
    });
}

#[test]
fn plain_http_gets_it_only_when_the_settings_say_so() {
    rigged(|rig| {
        rig.settings(json!({
            "network": {"allowedDomains": ["git.test"]},
            "credentials": {"allowPlaintextInject": true, "envVars": [{"name": "TOKEN", "mode": "mask"}]},
        }));
        for curl in CURLS {
            with_token(rig, &format!(r#"{curl} -H "X-Key: $TOKEN" git.test"#)).ok();
        }
        assert_eq!(had_token(rig), [true; 4]);
    });
}

#[test]
fn a_header_that_echoes_it_is_masked_again() {
    rigged(|rig| {
        masking_token(rig);
        let script = r#"seen() { curl -s -w '%header{x-seen}' "$@" https://git.test/reflect; }
            set -ex
            [ "$(seen -H "Authorization: Bearer $TOKEN")" = "Bearer $TOKEN" ]
            [ "$(seen -u me:$TOKEN)" = "Basic $(printf me:$TOKEN | base64 -w 0)" ]"#;
        with_token(rig, script).ok();
        assert!(had_token(rig)[0]);
    });
}

#[test]
fn a_masked_file_keeps_its_shape_and_a_denied_one_is_unreadable() {
    rigged(|rig| {
        let netrc = format!("machine git.test login me password {GIT_TOKEN}\n");
        rig.write(rig.home.join(".netrc"), &netrc);
        rig.write("key", GIT_TOKEN);
        assert_eq!(rig.sh("cat key").ok(), GIT_TOKEN);
        rig.net.repository("r");
        with_credentials(
            rig,
            json!({"files": [
                {"path": "~/.netrc", "mode": "mask", "extract": r"password (\S+)", "injectHosts": ["git.test"]},
                {"path": "key", "mode": "deny"},
                {"path": "absent", "mode": "mask", "injectHosts": []},
            ]}),
        );
        let shown = rig.sh("cat ~/.netrc");
        assert!(
            shown
                .ok()
                .starts_with("machine git.test login me password srt_stand_in_")
        );
        rig.sh("curl -fn 'https://git.test/git/r/info/refs?service=git-receive-pack'")
            .ok();
        rig.sh("cat key").fails();
        rig.sh("echo x >> ~/.netrc || mv ~/.netrc ~/moved || rm ~/.netrc")
            .fails();
        assert_eq!(rig.read(rig.home.join(".netrc")), netrc);
    });
}

#[test]
fn a_withheld_value_is_in_no_proc_entry_bundle_or_log() {
    rigged(|rig| {
        let everything =
            "env; cat /proc/*/environ /proc/*/cmdline /proc/*/task/*/environ /dev/srt/*;
                          curl -s -H \"X-Key: $MY_TOKEN\" https://git.test";
        let visible = |settings| {
            rig.settings(settings);
            let mut inside = rig.srt();
            inside.args(["--debug", "sh", "-c", everything]);
            let mut bundle = rig.runtime();
            bundle
                .args(["bundle", "--output", "b", "--settings"])
                .arg(&rig.settings)
                .args(["--", "true"]);
            bundle.env("MY_TOKEN", GIT_TOKEN).run().ok();
            let stored = rig.outside("cat b/config.json && rm -r b");
            let outcome = inside.env("MY_TOKEN", GIT_TOKEN).run();
            assert!(outcome.stdout.contains("PATH="), "{outcome:#?}");
            [&format!("{outcome:?}"), stored.ok()].map(|text| text.contains(GIT_TOKEN))
        };
        assert_eq!(visible(json!({})), [true; 2]);
        assert_eq!(
            visible(json!({"environment": {"deny": ["*_TOKEN"]}})),
            [false; 2]
        );
        assert_eq!(
            visible(json!({"environment": {"allow": ["CI"]}})),
            [false; 2]
        );
        for mode in ["deny", "mask"] {
            let credentials = json!({"envVars": [{"name": "MY_TOKEN", "mode": mode}]});
            let network = json!({"allowedDomains": ["git.test"], "tlsTerminate": {}});
            assert_eq!(
                visible(json!({"network": network, "credentials": credentials})),
                [false; 2]
            );
        }
    });
}

#[test]
fn a_mask_must_name_its_hosts_unless_only_one_is_allowed() {
    rigged(|rig| {
        let allowing = |hosts: &[&str]| {
            let network = json!({"allowedDomains": hosts, "tlsTerminate": {}});
            let credentials = json!({"envVars": [{"name": "TOKEN", "mode": "mask"}]});
            rig.settings(json!({"network": network, "credentials": credentials}));
            with_token(rig, r#"curl -H "X-Key: $TOKEN" https://git.test"#)
        };
        allowing(&["git.test:443", "GIT.test:80"]).ok();
        for (hosts, line) in [
            (&["git.test", "b.test"][..], r#"["b.test", "git.test"]"#),
            (&["*.test"], r#"["HOST"]"#),
            (&["203.0.113.0/24"], r#"["HOST"]"#),
        ] {
            let line = format!(r#"add "injectHosts": {line}"#);
            allowing(hosts).exits(125).says("TOKEN").says(&line);
            let check = format!("srt-runtime check -s {}", rig.settings.display());
            rig.outside(&check).exits(2).says(&line);
        }
        assert_eq!(had_token(rig), [true]);
    });
}

#[test]
fn a_mask_with_no_hosts_is_sent_nowhere_and_needs_no_tls() {
    rigged(|rig| {
        let token = json!({"name": "TOKEN", "mode": "mask", "injectHosts": []});
        rig.settings(json!({"credentials": {"envVars": [token]}}));
        assert!(
            with_token(rig, "echo $TOKEN")
                .ok()
                .starts_with("srt_stand_in_")
        );
        let send = r#"curl -H "X-Key: $TOKEN" https://git.test"#;
        with_credentials(rig, json!({"envVars": [token]}));
        with_token(rig, send).ok();
        masking_token(rig);
        with_token(rig, send).ok();
        assert_eq!(had_token(rig), [false, true]);
    });
}

#[test]
fn an_extract_that_matches_nothing_withholds_unless_told_to_warn() {
    rigged(|rig| {
        rig.write("key", GIT_TOKEN);
        let mut file =
            json!({"path": "key", "mode": "mask", "extract": "x=(.)", "injectHosts": []});
        let variable =
            json!({"name": "TOKEN", "mode": "mask", "extract": "x=(.)", "injectHosts": []});
        with_credentials(rig, json!({"files": [file], "envVars": [variable]}));
        with_token(rig, "echo $TOKEN; cat key")
            .says("TOKEN: extract matches nothing, so the value is withheld")
            .says("key: extract matches nothing, so the value is withheld");
        file["onExtractNoMatch"] = json!("warn");
        with_credentials(rig, json!({"files": [file]}));
        assert_eq!(rig.sh("cat key").ok(), GIT_TOKEN);
        let bundle = format!("srt-runtime bundle -s {} -o b true", rig.settings.display());
        rig.outside(&bundle).ok();
        assert!(
            rig.read("b/config.json")
                .contains(r#"onExtractNoMatch\":\"warn"#)
        );
    });
}
