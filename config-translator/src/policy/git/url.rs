//! Where a remote's URL leads.

use crate::policy::network::HostName;

/// The host and port that git reaches for `url`: `Some(None)` for a local path, and `None` for a
/// URL that runs a helper program or that could be read in two ways.
pub fn remote_host(url: &str) -> Option<Option<(HostName, u16)>> {
    if url.starts_with('-') || url.contains(char::is_control) {
        return None;
    }
    let (authority, default) = match url.split_once(':') {
        Some((before, _)) if before.contains('/') => return Some(None),
        None => return Some(None),
        Some(("file", rest)) if rest.starts_with("///") => return Some(None),
        Some((_, rest)) if rest.starts_with(':') => return None,
        Some((scheme, rest)) if rest.starts_with("//") => {
            let port = match scheme {
                "https" => 443,
                "http" => 80,
                "ssh" | "git+ssh" | "ssh+git" => 22,
                "git" => 9418,
                _ => return None,
            };
            // git decodes an ssh URL before it splits it, and curl afterwards.
            let authority = rest[2..].split('/').next()?;
            (
                Some(authority).filter(|text| scheme.starts_with("http") || !text.contains('%'))?,
                port,
            )
        }
        Some((_, rest)) if rest.contains("@[") => return None,
        Some((authority, _)) => (authority, 22),
    };
    let (login, place) = authority.rsplit_once('@').unwrap_or(("", authority));
    if authority.contains(['?', '#', '\\', ' '])
        || login.contains(['@', '['])
        || login.starts_with('-')
    {
        return None;
    }
    let (host, port) = match place.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, port.parse().ok()?),
        _ => (place, default),
    };
    Some(Some((
        HostName::parse(host)
            .ok()
            .filter(|_| !host.starts_with('-'))?,
        port,
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_names_the_host_that_git_would_reach() {
        let host = |name: &str, port| Some(Some((HostName::parse(name).unwrap(), port)));
        for (url, expected) in [
            ("https://u:p@A.test/r", host("a.test", 443)),
            ("http://[::1]:8080/r", host("[::1]", 8080)),
            ("git@a.test:r.git", host("a.test", 22)),
            ("ssh://git@a.test:2222/r", host("a.test", 2222)),
            ("../other:repo", Some(None)),
            ("file:///srv/r", Some(None)),
            ("https://b.test#@a.test/r", None),
            ("ssh://b.test%2f@a.test/r", None),
            ("ssh://-oProxyCommand=x/r", None),
            ("hg://a.test/r", None),
        ] {
            assert_eq!(remote_host(url), expected, "{url}");
        }
    }
}
