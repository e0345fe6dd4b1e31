//! What a workload sends to the ssh agent's socket.

use config_translator::settings::SshAgent;
use srt_proxy::ssh_agent::{Binding, Decision, Rules};

/// The first line is a `known_hosts` file, and the rest is a request. With no session proven, nothing
/// but git's namespace is signed in.
pub fn ssh_agent(bytes: &[u8]) {
    let (known, message) = super::two_parts(bytes);
    let settings = SshAgent {
        hosts: vec!["a.test:22".to_owned()],
        sign_commits: true,
    };
    match Rules::new(&settings, &String::from_utf8_lossy(known)).judge(&mut Binding::None, message)
    {
        Decision::Judged(_, verdict) if verdict.allowed => assert!(
            message
                .windows(13)
                .any(|part| part == b"SSHSIG\0\0\0\x03git")
        ),
        Decision::Pass => assert!(message == [11] || message[0] == 27),
        _ => {}
    }
}
