//! What only Linux reads: a container's annotation, and what a workload tells the guard.

use std::collections::HashMap;
use std::path::Path;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use config_translator::oci::SETTINGS_ANNOTATION;
use config_translator::policy::Policy;
use config_translator::settings::Settings;
use srt_guard::nested::Registration;
use srt_guard::sockets::{tcp, unix};
use srt_oci::Node;

use super::{assert_one_line, nowhere};

/// No annotation switches confinement off, and each encoding of one gives the same settings.
pub fn annotation(bytes: &[u8]) {
    let read = |value: String| {
        let annotations = HashMap::from([(SETTINGS_ANNOTATION.to_owned(), value)]);
        match Node::default().layers(&annotations) {
            Ok(layers) => Some(layers.unwrap().own.unwrap()),
            Err(error) => {
                assert_one_line(&format!("{error:#}"), "the annotation");
                None
            }
        }
    };
    let decoded = read(BASE64_STANDARD.encode(bytes));
    assert_eq!(decoded.is_some(), Settings::parse(bytes, "").is_ok());
    assert_eq!(read(BASE64_URL_SAFE_NO_PAD.encode(bytes)), decoded);
    let plain = read(String::from_utf8_lossy(bytes).into_owned());
    if decoded.is_some() && str::from_utf8(bytes).is_ok() {
        assert_eq!(plain, decoded);
    }
}

/// Nothing that a nested sandbox registers, checked by no settings reader, lifts a rule around it.
pub fn registration(bytes: &[u8]) {
    let Ok(Ok(inner)) = serde_json::from_slice(bytes).map(|read: Registration| read.policy())
    else {
        return;
    };
    let rules = br#"{"filesystem": {"allowWrite": ["."], "denyRead": ["~"]}}"#;
    let outer = Policy::new(&[Settings::parse(rules, "rules").unwrap()], &nowhere());
    let files = outer.unwrap().files.narrowed(inner.files);
    for path in [
        "/nowhere/a",
        "/nowhere/work/.bashrc",
        "/nowhere/work/.git/hooks/a",
    ] {
        assert!(!files.may_write(Path::new(path)).allowed, "{path}");
    }
    assert!(!files.may_read(Path::new("/nowhere/home/a")).allowed);
    assert!(!files.may_connect_unix(Path::new("/nowhere/a")).allowed);
    assert!(!files.is_private(Path::new("/nowhere/work/a")));
}

/// The address with which the guard connects is the one that it judged, at the kernel's offsets.
pub fn socket_address(bytes: &[u8]) {
    if let Some(address) = tcp::parse(bytes) {
        let encoded = tcp::encode(address);
        let ip = if address.is_ipv4() { 4..8 } else { 8..24 };
        assert_eq!(
            (&encoded[..4], &encoded[ip.clone()]),
            (&bytes[..4], &bytes[ip])
        );
        assert_eq!(tcp::parse(&encoded), Some(address));
    }
    match unix::parse(bytes) {
        unix::Name::Path(path) => {
            assert!(!path.is_empty() && !path.contains(&0) && bytes[2..].starts_with(path));
            assert!(matches!(bytes.get(2 + path.len()), None | Some(0)));
        }
        unix::Name::Abstract(name) => assert_eq!((bytes[2], &bytes[3..]), (0, name)),
        unix::Name::Other => {}
    }
}
