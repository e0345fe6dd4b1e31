//! Judging the requests of one connection. The formats are those of OpenSSH's `PROTOCOL.agent`,
//! `PROTOCOL.sshsig` and RFC 4252.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use config_translator::policy::network::HostName;
use config_translator::policy::{Rule, Verdict};
use config_translator::settings::SshAgent;
use ssh_agent_lib::proto::Request;
use ssh_agent_lib::proto::extension::SessionBind;
use ssh_agent_lib::ssh_encoding::{Decode, Reader};
use ssh_agent_lib::ssh_key::public::KeyData;
use ssh_agent_lib::ssh_key::{Fingerprint, HashAlg};

use super::known_hosts::KnownHosts;

const HOSTS: &str = "credentials.sshAgent.hosts";
const SIGN_COMMITS: &str = "credentials.sshAgent.signCommits";
/// The built-in rule for all else. Its entry says why.
const OTHER: &str = "ssh agent";
const USERAUTH_REQUEST: u8 = 50;
const LIST: u8 = 11;
const SIGN: u8 = 13;
const EXTENSION: u8 = 27;

/// What the settings let through.
pub struct Rules {
    hosts: Vec<(HostName, Option<u16>)>,
    signs_commits: bool,
    known: KnownHosts,
    /// The listed host of each known key that has been asked about, since a hashed name is slow to search.
    found: Mutex<HashMap<[u8; 32], Option<usize>>>,
}

/// What becomes of one request.
#[derive(Debug)]
pub enum Decision {
    /// It goes to the user's agent, and is not worth an event.
    Pass,
    /// It is a question about features, which a client does well without.
    Decline,
    /// With what it is about.
    Judged(String, Verdict),
}

/// The session that a connection has been tied to.
#[derive(Default)]
pub enum Binding {
    #[default]
    None,
    Proven(Box<SessionBind>),
    /// It is forwarded to another machine, or the proof has failed.
    Spoiled,
}

fn refuse(target: &str, why: &str) -> Decision {
    Decision::Judged(target.to_owned(), Verdict::deny(Rule::entry(OTHER, why)))
}

/// Whether `data` is just a login in that very session.
fn is_login(mut data: &[u8], bind: &SessionBind) -> Option<bool> {
    let reader = &mut data;
    let (session, kind, _user) = (
        Vec::<u8>::decode(reader).ok()?,
        u8::decode(reader).ok()?,
        Vec::<u8>::decode(reader).ok()?,
    );
    let (service, method, is_signed) = (
        String::decode(reader).ok()?,
        String::decode(reader).ok()?,
        u8::decode(reader).ok()?,
    );
    let (_algorithm, _key) = (
        String::decode(reader).ok()?,
        Vec::<u8>::decode(reader).ok()?,
    );
    let is_for_host = match method.as_str() {
        "publickey-hostbound-v00@openssh.com" => {
            reader.read_prefixed(KeyData::decode).ok()? == bind.host_key
        }
        method => method == "publickey",
    };
    Some(
        is_for_host
            && session == bind.session_id
            && kind == USERAUTH_REQUEST
            && service == "ssh-connection"
            && is_signed == 1
            && data.is_empty(),
    )
}

/// The namespace of a signature as `ssh-keygen -Y sign` asks for it.
fn namespace(data: &[u8]) -> Option<String> {
    let mut reader = data.strip_prefix(b"SSHSIG")?;
    let [namespace, _reserved, _algorithm, hash] =
        [(); 4].map(|()| Vec::<u8>::decode(&mut reader).ok());
    hash.filter(|_| reader.is_empty())
        .and(String::from_utf8(namespace?).ok())
}

impl Rules {
    pub fn new(settings: &SshAgent, known_hosts: &str) -> Self {
        Self {
            hosts: settings
                .hosts
                .iter()
                .filter_map(|host| HostName::parse_with_port(host).ok())
                .collect(),
            signs_commits: settings.sign_commits,
            known: KnownHosts::parse(known_hosts),
            found: Mutex::default(),
        }
    }

    /// `message` is without its length.
    pub fn judge(&self, binding: &mut Binding, message: &[u8]) -> Decision {
        if !matches!(message.first(), Some(&(LIST | SIGN | EXTENSION))) {
            return refuse("keys", "a sandbox cannot add, remove or lock them");
        }
        let mut rest = message;
        match Request::decode(&mut rest).ok().filter(|_| rest.is_empty()) {
            Some(Request::RequestIdentities) => Decision::Pass,
            Some(Request::Extension(extension)) => match extension.parse_message::<SessionBind>() {
                Ok(None) if extension.name == "query" => Decision::Decline,
                Ok(None) => refuse(
                    &format!("{:.100}", extension.name),
                    "a sandbox cannot use this extension",
                ),
                Ok(Some(bind))
                    if matches!(binding, Binding::None)
                        && !bind.is_forwarding
                        && bind.verify_signature().is_ok() =>
                {
                    *binding = Binding::Proven(Box::new(bind));
                    // A key may have limits of its own on where it is used.
                    Decision::Pass
                }
                _ => {
                    *binding = Binding::Spoiled;
                    Decision::Decline
                }
            },
            Some(Request::SignRequest(request)) => self.judge_signing(binding, &request.data),
            _ => refuse("request", "it cannot be read"),
        }
    }

    fn judge_signing(&self, binding: &Binding, data: &[u8]) -> Decision {
        match (binding, namespace(data)) {
            (Binding::None, Some(namespace)) if namespace == "git" => Decision::Judged(
                "commit".to_owned(),
                Verdict {
                    allowed: self.signs_commits,
                    rule: Rule::bare(SIGN_COMMITS),
                },
            ),
            (Binding::None, Some(namespace)) => refuse(
                &format!("{namespace:.100}"),
                "only git's namespace can be signed in",
            ),
            (Binding::None, None) => refuse(
                "login",
                "the client has not proven its host, as OpenSSH does from 8.9",
            ),
            (Binding::Proven(bind), _) if is_login(data, bind) == Some(true) => {
                self.judge_login(&bind.host_key)
            }
            (Binding::Proven(_), _) => refuse("signature", "it is not a login to the proven host"),
            (Binding::Spoiled, _) => refuse(
                "login",
                "the agent is forwarded, or the host has shown no plain key of its own",
            ),
        }
    }

    fn judge_login(&self, key: &KeyData) -> Decision {
        let fingerprint = key.fingerprint(HashAlg::Sha256);
        let (true, Fingerprint::Sha256(digest)) = (self.known.has(key), fingerprint) else {
            return refuse(
                &fingerprint.to_string(),
                "that host key is not in your known_hosts; connect once from outside",
            );
        };
        let mut found = self.found.lock().unwrap_or_else(PoisonError::into_inner);
        let listed = *found.entry(digest).or_insert_with(|| {
            self.hosts
                .iter()
                .position(|host| self.known.is_of(key, host))
        });
        match (listed, self.known.name_of(key)) {
            (Some(index), _) => Decision::Judged(
                self.hosts[index].0.to_string(),
                Verdict::allow(Rule::bare(HOSTS)),
            ),
            (None, Some(name)) => Decision::Judged(name, Verdict::deny(Rule::bare(HOSTS))),
            (None, None) => Decision::Judged(
                fingerprint.to_string(),
                Verdict::deny(Rule::entry(HOSTS, "this key's host is not listed")),
            ),
        }
    }
}
