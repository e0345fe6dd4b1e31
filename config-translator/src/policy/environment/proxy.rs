//! The variables that point programs at our proxy, and away from the caller's.

use std::net::SocketAddr;

use super::{Variables, set};

/// Names that programs read in either case.
const URL_NAMES: [&str; 4] = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "GRPC_PROXY"];
const OTHER_NAMES: [&str; 6] = [
    "FTP_PROXY",
    "NO_PROXY",
    "RSYNC_PROXY",
    "DOCKER_HTTP_PROXY",
    "DOCKER_HTTPS_PROXY",
    "CLOUDSDK_PROXY_PASSWORD",
];
const DIRECT: &str =
    "localhost,127.0.0.1,::1,169.254.0.0/16,10.0.0.0/8,172.16.0.0/12,192.168.0.0/16";
const USER: &str = "srt";

/// Removes the caller's proxy variables, and any other that repeats the login in one of them.
pub(super) fn forget_parent(variables: &mut Variables) {
    let mut logins = Vec::new();
    variables.retain(|name, value| {
        let name = name.to_str().unwrap_or_default();
        let mut names = URL_NAMES.iter().chain(&OTHER_NAMES);
        if !names.any(|known| known.eq_ignore_ascii_case(name)) {
            return true;
        }
        let value = value.to_string_lossy();
        let rest = value.split_once("://").map_or(&*value, |(_, rest)| rest);
        let login = rest.rsplit_once('@').filter(|(login, _)| !login.is_empty());
        logins.extend(login.map(|(login, _)| format!("{login}@")));
        false
    });
    // A bare user name could be part of any address, so it counts only inside a URL.
    for login in logins.iter_mut().filter(|login| !login.contains(':')) {
        login.insert_str(0, "://");
    }
    variables.retain(|_, value| !logins.iter().any(|l| value.to_string_lossy().contains(l)));
}

pub(super) fn point_at(variables: &mut Variables, address: SocketAddr, secret: Option<&str>) {
    let login = secret.map_or(String::new(), |secret| format!("{USER}:{secret}@"));
    let url = format!("http://{login}{address}");
    // Given an HTTP proxy, curl asks it to speak FTP instead of opening a tunnel.
    let socks = format!("socks5h://{login}{address}");
    let urls = URL_NAMES.map(|name| (name, url.as_str()));
    for (name, value) in [("FTP_PROXY", &*socks), ("NO_PROXY", DIRECT)]
        .iter()
        .chain(&urls)
    {
        set(variables, name, value);
        set(variables, &name.to_ascii_lowercase(), value);
    }
    set(variables, "DOCKER_HTTP_PROXY", &url);
    set(variables, "DOCKER_HTTPS_PROXY", &url);
    set(variables, "RSYNC_PROXY", format!("{login}{address}"));
    set(variables, "CLOUDSDK_PROXY_TYPE", "http");
    set(
        variables,
        "CLOUDSDK_PROXY_ADDRESS",
        address.ip().to_string(),
    );
    set(variables, "CLOUDSDK_PROXY_PORT", address.port().to_string());
    if let Some(secret) = secret {
        // With no guard to carry a direct connection, each of these needs telling.
        for name in ["NO_PROXY", "no_proxy"] {
            set(variables, name, "localhost,127.0.0.1,::1");
        }
        set(variables, "NODE_USE_ENV_PROXY", "1");
        let java = ["http", "https"].map(|kind| format!("-D{kind}.proxyHost={} -D{kind}.proxyPort={} -D{kind}.proxyUser={USER} -D{kind}.proxyPassword={secret}", address.ip(), address.port()));
        let java = format!(
            "{} -Djdk.http.auth.tunneling.disabledSchemes=",
            java.join(" ")
        );
        let own = super::get(variables, "JAVA_TOOL_OPTIONS")
            .unwrap_or_default()
            .replace(&java, "");
        set(
            variables,
            "JAVA_TOOL_OPTIONS",
            format!("{} {java}", own.trim()).trim(),
        );
        set(variables, "CLOUDSDK_PROXY_USERNAME", USER);
        set(variables, "CLOUDSDK_PROXY_PASSWORD", secret);
    }
}
