use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use config_translator::policy::network::HostName;
use hyper::HeaderMap;
use serde_json::{Value, json};

use super::*;

const REAL: &str = "real-token-value";

fn try_prepare(layers: Value, value: &str, has_mounts: bool) -> Result<Prepared> {
    let variables = [("TOKEN", value), ("COPY", value)].map(|(n, v)| (n.into(), v.into()));
    prepare(&Sources {
        layers: &serde_json::from_value::<Vec<Settings>>(layers).unwrap(),
        variables: &variables,
        originals: &variables,
        surroundings: Surroundings::default(),
        cwd: Path::new("/work"),
        home: Some(Path::new("/home")),
        folder: Path::new("/dev/srt"),
        has_mounts,
        roots: &super::host_roots,
        hostname: None,
        read: &|path| match path.to_str() {
            Some("/home/token") => Ok(value.into()),
            _ => Err(io::ErrorKind::NotFound.into()),
        },
    })
}

fn variable(prepared: &Prepared, name: &str) -> Option<String> {
    let found = prepared.environment.iter().find(|(own, _)| own == name);
    found.map(|(_, value)| value.to_str().unwrap().to_owned())
}

fn masking(hosts: &[&str]) -> Value {
    json!({"credentials": {"envVars": [{"name": "TOKEN", "mode": "mask", "injectHosts": hosts}]}})
}

fn sent(prepared: &Prepared, value: &str, host: &str, secure: bool) -> String {
    let mut headers = HeaderMap::new();
    headers.insert("authorization", value.parse().unwrap());
    let host = HostName::parse(host).unwrap();
    let echoes = prepared.secrets.inject(&mut headers, &[&host], 443, secure);
    let echoes = echoes.unwrap();
    let sent = headers["authorization"].to_str().unwrap().to_owned();
    prepared.secrets.mask_again(&mut headers, &echoes);
    assert_eq!(headers["authorization"], value, "an echo is masked again");
    sent
}

#[test]
fn the_real_value_goes_to_its_hosts_only_and_over_tls_only() {
    let prepared = try_prepare(json!([masking(&["a.test"])]), REAL, true).unwrap();
    let placeholder = variable(&prepared, "TOKEN").unwrap();
    assert!(!format!("{prepared:?}").contains(REAL));
    assert_eq!(variable(&prepared, "COPY").unwrap(), placeholder);
    assert_eq!(sent(&prepared, &placeholder, "a.test", true), REAL);
    assert_eq!(sent(&prepared, &placeholder, "b.test", true), placeholder);
    assert_eq!(sent(&prepared, &placeholder, "a.test", false), placeholder);
    let basic = |word: &str| format!("Basic {}", BASE64_STANDARD.encode(format!("me:{word}")));
    assert_eq!(
        sent(&prepared, &basic(&placeholder), "a.test", true),
        basic(REAL)
    );
}

#[test]
fn repeated_placeholders_cannot_swell_a_request() {
    let prepared = try_prepare(json!([masking(&["a.test"])]), &"x".repeat(4096), true).unwrap();
    let (placeholder, host) = (variable(&prepared, "TOKEN"), HostName::parse("a.test"));
    let (value, host) = (placeholder.unwrap().repeat(8), host.unwrap());
    let fits = |count| {
        let header = (hyper::header::COOKIE, value.parse().unwrap());
        let mut headers = std::iter::repeat_n(header, count).collect();
        (prepared.secrets.inject(&mut headers, &[&host], 443, true)).is_ok()
    };
    assert_eq!([fits(2), fits(3)], [true, false]);
}

#[test]
fn a_second_layer_can_only_cut_the_hosts_of_a_secret() {
    let layers = json!([
        masking(&["a.test", "b.test"]),
        masking(&["b.test", "c.test"])
    ]);
    let prepared = try_prepare(layers, REAL, true).unwrap();
    let placeholder = variable(&prepared, "TOKEN").unwrap();
    let gets =
        ["a.test", "b.test", "c.test"].map(|h| sent(&prepared, &placeholder, h, true) == REAL);
    assert_eq!(gets, [false, true, false]);
}

#[test]
fn extract_masks_its_group_and_on_request_the_copies() {
    let shown = |duplicates: bool| {
        let entry = json!({"path": "~/token", "mode": "mask", "extract": "key=(\\w+)",
                           "maskDuplicates": duplicates});
        let layers = json!([{"credentials": {"files": [entry]}}]);
        let mut prepared = try_prepare(layers, "key=a\n# a\nkey=a\n", true).unwrap();
        let text = String::from_utf8(prepared.files.remove(0).content).unwrap();
        text.replace(&text[4..text.find('\n').unwrap()], "*")
    };
    assert_eq!(shown(false), "key=*\n# a\nkey=*\n");
    assert_eq!(shown(true), "key=*\n# *\nkey=*\n");
}

#[test]
fn decode_also_masks_a_match_of_extract_that_is_no_token() {
    let entry = json!({"name": "TOKEN", "mode": "mask", "extract": "=(\\S+)", "decode": "jwt"});
    let value = format!("id={} refresh=opaque-secret", super::jwt::blank().unwrap());
    let prepared =
        try_prepare(json!([{"credentials": {"envVars": [entry]}}]), &value, true).unwrap();
    let shown = variable(&prepared, "TOKEN").unwrap();
    assert!(
        shown.contains(" refresh=") && !shown.contains("opaque"),
        "{shown}"
    );
}

#[test]
fn only_javas_presets_name_the_temporary_folder_to_it() {
    let options = |preset: &str| {
        let layers = json!([{"presets": [preset]}]);
        let mut prepared = try_prepare(layers.clone(), REAL, true).unwrap();
        prepared.append(java::OPTIONS, "-Xss1m");
        let layers: Vec<Settings> = serde_json::from_value(layers).unwrap();
        prepared.lead_java_to(Path::new("/own"), &layers);
        variable(&prepared, java::OPTIONS).unwrap()
    };
    assert_eq!(
        options("maven"),
        "-Xss1m -Djava.io.tmpdir=/own -XX:-UsePerfData"
    );
    assert_eq!(options("npm"), "-Xss1m");
}

#[test]
fn an_extract_that_matches_nothing_warns_withholds_or_refuses() {
    let with = |choice: &str| {
        let entry = json!({"name": "TOKEN", "mode": "mask", "extract": "x=(.)",
                           "onExtractNoMatch": choice});
        try_prepare(json!([{"credentials": {"envVars": [entry]}}]), REAL, true)
    };
    let warned = with("warn").unwrap();
    assert_eq!(variable(&warned, "TOKEN").unwrap(), REAL);
    assert!(warned.warnings[0].contains("credentials.envVars: TOKEN"));
    assert_eq!(variable(&with("deny").unwrap(), "TOKEN"), None);
    let error = format!("{:#}", with("error").unwrap_err());
    assert!(error.contains("TOKEN") && !error.contains(REAL), "{error}");
}

#[test]
fn a_file_that_cannot_be_covered_is_hidden() {
    let layers = json!([{"credentials": {"files": [{"path": "~/token", "mode": "mask"}]}}]);
    let covered = try_prepare(layers.clone(), "token\n", true).unwrap();
    assert!(covered.hidden.is_empty() && covered.files[0].content.ends_with(b"\n"));
    let uncovered = try_prepare(layers, "token\n", false).unwrap();
    assert!(uncovered.files.is_empty());
    assert_eq!(uncovered.hidden, [Path::new("/home/token")]);
}

#[test]
fn only_a_sandbox_that_opens_tls_gets_a_ca() {
    let plain = try_prepare(json!([{}]), REAL, true).unwrap();
    assert!(plain.secrets.authority.is_none() && plain.files.is_empty());
    let opening = try_prepare(json!([{"network": {"tlsTerminate": {}}}]), REAL, true).unwrap();
    let bundle = String::from_utf8_lossy(&opening.files[0].content);
    assert!(bundle.contains("CERTIFICATE") && !bundle.contains("PRIVATE KEY"));
    assert_eq!(
        variable(&opening, "SSL_CERT_FILE").unwrap(),
        "/dev/srt/ca-bundle.pem"
    );
}
