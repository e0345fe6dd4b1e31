//! What must hold of each of our parsers on any bytes. Each function panics if it does not.
//!
//! The targets in `fuzz/` call these with libFuzzer's input, and the tests with seeded input.

mod caller;
mod files;
#[cfg(target_os = "linux")]
mod linux;
mod network;
mod requests;
mod ssh;
#[cfg(test)]
mod tests;

pub use caller::{control, denial_log, event_log, settings};
use config_translator::policy::Context;
use config_translator::policy::network::HostName;
pub use files::{git_config, path_pattern};
#[cfg(target_os = "linux")]
pub use linux::{annotation, registration, socket_address};
pub use network::{dns_query, host_pattern, hosts_file, socks, tls_hello};
pub use requests::{http_head, request_path, secret, tunnel};
pub use ssh::ssh_agent;

/// Folders that no machine has, so that what is on its disk changes nothing.
fn nowhere() -> Context {
    Context::new("/nowhere/work".into(), Some("/nowhere/home".into()))
}

/// The first line, and the rest.
fn two_parts(bytes: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = bytes.splitn(2, |byte| *byte == b'\n');
    [(); 2].map(|()| parts.next().unwrap_or_default()).into()
}

#[track_caller]
fn assert_one_line(text: &str, start: &str) {
    let inert = !text.contains(char::is_control);
    assert!(inert && text.starts_with(start), "{text:?}");
}

#[track_caller]
fn assert_normal(host: &HostName) {
    let text = host.to_string();
    assert!(text.bytes().all(|byte| byte.is_ascii_graphic()), "{text:?}");
    assert_eq!(HostName::parse(&text).as_ref(), Ok(host));
}
