//! Files that must be refused, and what the refusal says.

use std::path::Path;

use config_translator::settings::Settings;

use crate::refusal;

#[track_caller]
fn each_says(cases: &[(&str, &str)]) {
    for (text, expected) in cases {
        let message = refusal(text);
        assert!(message.starts_with("s.json:1:"), "{message}");
        assert!(message.contains(expected), "{text}\n{message}");
    }
}

#[test]
fn an_unknown_key_is_placed_and_the_nearest_known_one_offered() {
    assert_eq!(
        refusal("{\r\n  \"network\": {\r\n    /* é */ \"allowDomains\": []}}"),
        r#"s.json:3:13: network.allowDomains: unknown key; did you mean "allowedDomains"?"#
    );
    each_says(&[
        (
            r#"{"filesystem": {"deny_read": []}}"#,
            r#"did you mean "denyRead"?"#,
        ),
        (r#"{"allowedDomains": []}"#, "belongs under network"),
        (
            r#"{"network": {"allowPty": true}}"#,
            "belongs at the top level",
        ),
        (
            r#"{"filesystem": {"denyRead": [{"path": "a", "literl": true}]}}"#,
            r#"denyRead[0].literl: unknown key; did you mean "literal"?"#,
        ),
        (
            r#"{"\u001b[2J": 1}"#,
            r"\u{1b}[2J: unknown key; the nearest",
        ),
    ]);
}

#[test]
fn a_character_that_is_hard_to_see_is_named() {
    each_says(&[("{“presets”: []}", "'“'"), ("{\u{200b}}", r"'\u{200b}'")]);
}

#[test]
fn a_duplicate_key_is_refused_at_any_depth() {
    each_says(&[
        (
            r#"{"network": {}, "network": {}}"#,
            "1:17: network: duplicate key",
        ),
        (
            r#"{"environment": {"set": {"A": "", "\u0041": ""}}}"#,
            "environment.set.A: duplicate key",
        ),
    ]);
}

#[test]
fn a_wrong_type_is_named_in_the_words_of_json() {
    each_says(&[
        ("[]", "expected an object"),
        (
            r#"{"network": []}"#,
            "network: expected an object, found a list",
        ),
        (
            r#"{"filesystem": null}"#,
            "filesystem: expected an object, found null",
        ),
        (
            r#"{"environment": {"allow": null}}"#,
            "expected a list, found null",
        ),
        (
            r#"{"allowPty": "true"}"#,
            "expected true or false, found a string",
        ),
        (
            r#"{"filesystem": {"blocked_paths": "/x"}}"#,
            "filesystem.blocked_paths: expected a list",
        ),
        (
            r#"{"filesystem": {"blocked_paths": 1, "denyRead": []}}"#,
            "blocked_paths: expected a list",
        ),
        (
            r#"{"network": {"allowed_domains": ["a", 1]}}"#,
            "allowed_domains[1]: expected a string, found 1",
        ),
        (
            r#"{"network": {"enabled": 0}}"#,
            "network.enabled: expected true or false",
        ),
        (
            r#"{"presets": ["nmp"]}"#,
            r#"presets[0]: expected one of "npm""#,
        ),
        (
            r#"{"credentials": {"files": [{"path": "a"}]}}"#,
            r#"the key "mode" is missing"#,
        ),
    ]);
}

#[test]
fn a_value_that_cannot_be_used_is_placed() {
    each_says(&[
        (
            r#"{"filesystem": {"allowWrite": [".", ""]}}"#,
            "1:37: filesystem.allowWrite[1]: is empty",
        ),
        (
            r#"{"filesystem": {"denyRead": ["a\u0000b"]}}"#,
            "denyRead[0]: holds a NUL",
        ),
        (r#"{"mandatoryDenySearchDepth": 11}"#, "from 1 to 10"),
        (
            r#"{"network": {"allowLocalPorts": [65536]}}"#,
            "a port from 1 to 65535",
        ),
        (
            r#"{"network": {"allowLocalPorts": [0]}}"#,
            "a port from 1 to 65535",
        ),
        (
            r#"{"network": {"publish": [80, "80:81"]}}"#,
            "publish[1]: port 80 is published twice",
        ),
        (r#"{"network": {"default": "allow"}}"#, r#"only "deny""#),
        (r#"{"default": "allow"}"#, "does not open the network"),
        (
            r#"{"network": {"tlsTerminate": {"caKeyPath": "k"}}}"#,
            "both caCertPath and caKeyPath",
        ),
        (
            r#"{"network": {"allowMachLookup": ["a.*.b"]}}"#,
            "allowMachLookup[0]",
        ),
        (
            r#"{"network": {"denyRead": [{"path": []}]}}"#,
            "at least one",
        ),
        (
            r#"{"environment": {"set": {"A=B": ""}}}"#,
            "environment.set.A=B",
        ),
        (
            r#"{"credentials": {"envVars": [{"name": "T", "mode": "mask"}]}}"#,
            "needs \"tlsTerminate\"",
        ),
        (
            r#"{"resources": {"memory": "lots"}}"#,
            r#"resources.memory: expected a size"#,
        ),
        (r#"{"resources": {"cpus": 1e999}}"#, "resources.cpus"),
        (r#"{"devices": ["/dev/../etc/shadow"]}"#, "under /dev"),
        (
            r#"{"allowAllUnixSockets": true, "network": {"allowAllUnixSockets": false}}"#,
            "contradicts",
        ),
    ]);
}

#[test]
fn a_rule_needs_a_path_and_a_file_cannot_hold_callbacks() {
    each_says(&[
        (
            r#"{"network": {"ruleCallbacks": {}}}"#,
            "network.ruleCallbacks: callbacks are functions",
        ),
        (r#"{"network": {"allowRead": [{"when": 1}]}}"#, "path"),
        (
            r#"{"network": {"denyRead": [{"path": "a", "unless": [{}]}]}}"#,
            "path",
        ),
    ]);
}

#[test]
fn text_that_is_empty_cut_short_or_not_json_is_refused() {
    each_says(&[
        ("", "the settings are empty"),
        ("\u{feff} // nothing", "the settings are empty"),
        (r#"{"network": {"#, "invalid JSON"),
        (r#"{"devices": ["a" "b"]}"#, "invalid JSON"),
        ("{network: {}}", "invalid JSON"),
        ("{} {}", "invalid JSON"),
        ("{\0}\0", "save it as UTF-8"),
    ]);
    assert!(
        refusal(b"{\"devices\": [\"caf\xe9\"]}").contains("1:18: devices[0]: this is not UTF-8")
    );
}

#[test]
fn input_past_the_limits_is_refused() {
    let endless = Settings::load(Path::new("/dev/zero")).unwrap_err();
    assert_eq!(
        endless.to_string(),
        "/dev/zero: settings may be at most 4 MiB"
    );
    for depth in [40, 1_000_000] {
        let text = format!(
            r#"{{"windows": {}{}}}"#,
            "[".repeat(depth),
            "]".repeat(depth)
        );
        assert!(refusal(text).contains("nested more than 32 deep"));
    }
}

#[test]
fn keys_that_need_one_another_say_so() {
    let masking = |rest: &str| {
        format!(
            r#"{{"credentials": {{"envVars": [{{"name": "A", "mode": "mask", "injectHosts": []{rest}}}}}"#
        )
    };
    let pair = r#""awsPairs": [{"accessKeyIdVar": "A", "secretAccessKeyVar": "B"}]"#;
    each_says(&[
        (&masking(r#", "maskClaims": ["a"]}]"#), "maskClaims: needs"),
        (
            &masking(r#", "decode": "jwt", "maskClaims": []}]"#),
            "name a claim",
        ),
        (
            &masking(&format!("}}], {pair}")),
            "secretAccessKeyVar: expected a variable that envVars masks",
        ),
        (
            r#"{"network": {"mitmProxy": {"socketPath": "a", "domains": []}}}"#,
            "socketPath: expected an absolute path",
        ),
    ]);
}
