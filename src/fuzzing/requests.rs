//! What the proxy reads of HTTP: paths, heads, secrets in headers, and requests in a tunnel.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::sync::LazyLock;

use config_translator::policy::environment::Surroundings;
use config_translator::policy::network::{Access, HostName, NetworkPolicy, RequestPath};
use config_translator::settings::Settings;
use hyper::header::{
    AUTHORIZATION, CONNECTION, CONTENT_LENGTH, HeaderMap, HeaderValue, PROXY_AUTHORIZATION,
    TRANSFER_ENCODING, UPGRADE,
};
use percent_encoding::percent_decode;
use srt_proxy::credentials;
use srt_proxy::credentials::Sources;
use srt_proxy::http::headers;
use srt_proxy::tunnel::watcher::Watcher;

use super::{nowhere, two_parts};

fn host(name: &str) -> HostName {
    HostName::parse(name).unwrap()
}

/// A path that passes `/open` but not `/open/shut` stays there on a server that decodes it once or
/// twice, drops parameters, takes a backslash for a slash and ignores case.
pub fn request_path(bytes: &[u8]) {
    static POLICY: LazyLock<NetworkPolicy> = LazyLock::new(|| {
        let rules =
            br#"{"network": {"allowRead": ["a.test/open"], "denyRead": ["a.test/open/shut"]}}"#;
        NetworkPolicy::new(&[Settings::parse(rules, "rules").unwrap()]).unwrap()
    });
    let spelled = format!("/{}", String::from_utf8_lossy(bytes));
    let path = RequestPath::new(&spelled);
    assert!(!RequestPath::new(path.normal()).is_ambiguous());
    let verdict = POLICY.check_request(&host("a.test"), 80, Access::Read, &path);
    if verdict.is_err() {
        return;
    }
    let once: Vec<u8> = percent_decode(spelled.as_bytes()).collect();
    for decoded in [percent_decode(&once).collect(), once] {
        let text = String::from_utf8_lossy(&decoded).to_lowercase();
        let mut reached = Vec::new();
        for segment in text.split(['/', '\\']) {
            match segment.split(';').next().unwrap_or(segment) {
                "" | "." => {}
                ".." => drop(reached.pop()),
                name => reached.push(name),
            }
        }
        assert!(
            reached.starts_with(&["open"]) && reached.get(1) != Some(&"shut"),
            "{spelled:?}"
        );
    }
}

/// A head that is passed on has one framing and no password, and a read is a plain GET or HEAD.
pub fn http_head(bytes: &[u8]) {
    let mut fields = [httparse::EMPTY_HEADER; 32];
    let mut head = httparse::Request::new(&mut fields);
    let Ok(httparse::Status::Complete(_)) = head.parse(bytes) else {
        return;
    };
    let line = hyper::Request::builder()
        .method(head.method.unwrap())
        .uri(head.path.unwrap());
    let request =
        (head.headers.iter()).fold(line, |request, one| request.header(one.name, one.value));
    let Ok((mut request, ())) = request.body(()).map(hyper::Request::into_parts) else {
        return;
    };
    if headers::access(&request, false) == Access::Read {
        assert!(request.method.is_safe() && !request.headers.contains_key(UPGRADE));
        assert!(!headers::has_unsafe_method(
            &request.method,
            &request.headers
        ));
    }
    let _ = (
        headers::proxy_password(&request.headers),
        headers::is_last_hop(&mut request),
    );

    let upgrade = headers::upgrade(&request, true);
    let mut passed = request.headers;
    let was_chunked = passed.contains_key(TRANSFER_ENCODING);
    headers::pass_on(&mut passed, upgrade.clone());
    assert!(!passed.contains_key(PROXY_AUTHORIZATION));
    assert_eq!(passed.contains_key(TRANSFER_ENCODING), was_chunked);
    assert!(!(was_chunked && passed.contains_key(CONTENT_LENGTH)));
    assert_eq!(passed.contains_key(CONNECTION), upgrade.is_some());
    for protocols in passed.get_all(UPGRADE) {
        let mut protocols = protocols.to_str().unwrap().split(',');
        assert!(protocols.all(|one| one.trim().eq_ignore_ascii_case("websocket")));
    }
}

/// A secret, a newline and the start of a header: the workload gets a placeholder, which becomes the
/// secret on the way to its own host alone.
pub fn secret(bytes: &[u8]) {
    static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
        let text = br#"{"network": {"allowedDomains": ["*.test"]}, "credentials": {
            "allowPlaintextInject": true,
            "envVars": [{"name": "TOKEN", "mode": "mask", "injectHosts": ["a.test"]}]}}"#;
        Settings::parse(text, "rules").unwrap()
    });
    let (value, before) = two_parts(bytes);
    let real = value.trim_ascii();
    let header = |last: &[u8]| HeaderValue::from_bytes(&[before, last].concat());
    let (Ok(expected), false) = (header(real), real.is_empty()) else {
        return;
    };
    let variables = [("TOKEN".into(), OsString::from_vec(value.to_vec()))];
    let context = nowhere();
    let prepared = credentials::prepare(&Sources {
        layers: std::slice::from_ref(&SETTINGS),
        variables: &variables,
        originals: &variables,
        surroundings: Surroundings::default(),
        cwd: &context.cwd,
        home: None,
        folder: &context.cwd,
        has_mounts: false,
        hostname: None,
        read: &|_| Err(std::io::ErrorKind::NotFound.into()),
        roots: &String::new,
    });
    let prepared = prepared.unwrap();
    let mut given = prepared.environment.iter();
    let (_, placeholder) = given.find(|(name, _)| name == "TOKEN").unwrap();
    let sent = header(placeholder.as_bytes().trim_ascii()).unwrap();
    assert_ne!(sent, expected);

    let mut headers = HeaderMap::from_iter([(AUTHORIZATION, sent.clone())]);
    let secrets = prepared.secrets;
    let inject = |headers: &mut _, name| secrets.inject(headers, &[&host(name)], 80, false);
    inject(&mut headers, "b.test").unwrap();
    assert_eq!(headers[AUTHORIZATION], sent);
    let echoes = inject(&mut headers, "a.test").unwrap();
    assert_eq!(headers[AUTHORIZATION], expected);
    secrets.mask_again(&mut headers, &echoes);
    assert_ne!(headers[AUTHORIZATION], expected);
}

/// However a tunnel's bytes are cut, the same hosts are judged, and among them is each that a
/// strict parser finds in the first request.
pub fn tunnel(bytes: &[u8]) {
    let judged = |size: usize| {
        let (mut watcher, mut names, mut rest) = (Watcher::default(), Vec::new(), bytes);
        while !rest.is_empty() {
            let piece = &rest[..size.min(rest.len())];
            let cleared = watcher.feed(piece, &mut |name| {
                names.extend(name.map(<[u8]>::to_vec));
                Ok(())
            });
            let cleared = usize::try_from(cleared.ok()?).unwrap_or(usize::MAX);
            assert!(cleared >= piece.len());
            rest = rest.get(cleared..).unwrap_or_default();
        }
        Some(names)
    };
    let whole = judged(bytes.len());
    for size in [1, 7] {
        assert_eq!(judged(size), whole, "in pieces of {size}");
    }
    let mut fields = [httparse::EMPTY_HEADER; 32];
    let mut head = httparse::Request::new(&mut fields);
    if let (Some(names), Ok(httparse::Status::Complete(_))) = (whole, head.parse(bytes)) {
        let hosts = head
            .headers
            .iter()
            .filter(|one| one.name.eq_ignore_ascii_case("host"));
        for host in hosts.map(|one| one.value).filter(|value| !value.is_empty()) {
            assert!(
                names.iter().any(|name| name == host),
                "{}",
                host.escape_ascii()
            );
        }
    }
}
