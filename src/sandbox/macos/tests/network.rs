//! What the launcher must hand to the proxy, tried against the mock hosts.

use integration::hosts::{PARENT_LOGIN, SERVER, with_internet};
use serde_json::json;

use super::{Mac, outcome};

const GET: &str = r#"get() { curl -s -o /dev/null -w '%{http_code} ' "$@"; }"#;

#[test]
fn tls_is_opened_to_judge_requests_and_put_in_a_secret() {
    with_internet(|net| {
        let settings = json!({
            "network": {"tlsTerminate": {}, "allowRead": ["a.test"], "allowWrite": ["a.test/open"]},
            "credentials": {"envVars": [{"name": "TOKEN", "mode": "mask", "injectHosts": ["a.test"]}]},
        });
        let script = format!(
            r#"{GET}; [ "$TOKEN" != real-value ] || exit
            get -H "Authorization: Bearer $TOKEN" https://a.test/shut
            get -d x https://a.test/shut; get -d x http://a.test/shut; get -d x https://a.test/open"#
        );
        let mac = Mac::new();
        let mut command = mac.script(settings, &script);
        command.env("SSL_CERT_FILE", &net.ca);
        let (_, output, errors) = outcome(command.env("TOKEN", "real-value"));
        assert_eq!(output, "200 403 403 200", "{errors}");
        let requests = net.seen().requests;
        assert_eq!(requests.len(), 2);
        assert_eq!(requests[0].header("authorization"), "Bearer real-value");
    });
}

#[test]
fn a_parent_proxy_carries_what_is_allowed_and_its_password_stays_outside() {
    with_internet(|net| {
        let url = format!("http://{PARENT_LOGIN}@{SERVER}:3128");
        let script = format!("{GET}; get http://a.test; get http://b.test; echo; env");
        for in_settings in [true, false] {
            let mac = Mac::new();
            let mut settings = json!({"network": {"allowedDomains": ["a.test"]}});
            let mut command = mac.command(&["-s", "rules.json", "--", "sh", "-c", &script]);
            if in_settings {
                settings["network"]["parentProxy"] = json!({"http": url});
            } else {
                command.env("http_proxy", &url);
            }
            std::fs::write(mac.path("rules.json"), settings.to_string()).unwrap();
            let (_, output, errors) = outcome(&mut command);
            assert!(output.starts_with("200 403"), "{output}{errors}");
            assert!(!output.contains(PARENT_LOGIN), "{output}");
            assert_eq!(net.take_seen().proxied, ["3128 GET http://a.test:80/"]);

            let profile = std::fs::read_to_string(mac.path("profile")).unwrap();
            let hidden = profile
                .split("\n; ")
                .find(|part| part.starts_with("Hidden"));
            assert_eq!(hidden.unwrap().contains("rules.json"), in_settings);
        }
    });
}
