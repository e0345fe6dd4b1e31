//! What `credentials.sshAgent` adds to a sandbox.

use std::os::unix::net::UnixListener;
use std::path::PathBuf;

use anyhow::{Context, Result};
use config_translator::policy;
use config_translator::settings::{Filesystem, PathEntry, Settings};
use srt_proxy::ssh_agent::{Rules, SshAgent};
use srt_workspace::RunFolder;

/// What ssh and git need from `~/.ssh`. None of it is secret.
const PUBLIC: [&str; 5] = [
    "config*",
    "conf.d",
    "known_hosts*",
    "*.pub",
    "allowed_signers",
];

/// Those that exist, less any that `files` hide by a narrower rule than one for all of `~/.ssh`.
fn public_files(files: &Filesystem) -> Result<Vec<PathEntry>> {
    let context = policy::Context::new(std::env::current_dir()?, std::env::home_dir());
    let hiding = |deny_read| {
        policy::Policy::new(
            &[Settings {
                filesystem: Some(Filesystem {
                    deny_read,
                    ..Filesystem::default()
                }),
                ..Settings::default()
            }],
            &context,
        )
        .map(|policy| policy.files)
    };
    let Some(folder) = context
        .home
        .as_ref()
        .and_then(|home| home.join(".ssh").canonicalize().ok())
    else {
        return Ok(Vec::new());
    };
    let mut narrower = files.deny_read.clone();
    narrower.retain(|entry| {
        hiding(vec![entry.clone()]).map_or(true, |own| own.may_read(&folder).allowed)
    });
    let (users, public) = (
        hiding(narrower)?,
        hiding(
            PUBLIC
                .map(|name| format!("~/.ssh/{name}").as_str().into())
                .into(),
        )?,
    );
    let paths = folder
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    Ok(paths
        .filter(|path| !public.may_read(path).allowed && users.may_read(path).allowed)
        .filter_map(|path| Some(PathEntry::literal(path.to_str()?)))
        .collect())
}

/// Makes the socket, and points `settings` at it.
pub fn open(settings: &mut Settings) -> Result<Option<(SshAgent, RunFolder)>> {
    let Some(wanted) = &settings.credentials.ssh_agent else {
        return Ok(None);
    };
    let upstream = std::env::var("SSH_AUTH_SOCK")
        .ok()
        .filter(|path| path.starts_with('/'));
    let upstream = upstream.context(
        "credentials.sshAgent: SSH_AUTH_SOCK names no agent; run `eval $(ssh-agent) && ssh-add`",
    )?;
    let own = std::env::home_dir().map(|home| home.join(".ssh/known_hosts"));
    let files = own
        .into_iter()
        .chain([PathBuf::from("/etc/ssh/ssh_known_hosts")]);
    let files = files.flat_map(|file| {
        [
            file.with_file_name(format!(
                "{}2",
                file.file_name().unwrap_or_default().display()
            )),
            file,
        ]
    });
    let known =
        Vec::from_iter(files.filter_map(|file| srt_proxy::credentials::read_file(&file).ok()))
            .join(&b'\n');
    let rules = Rules::new(wanted, &String::from_utf8_lossy(&known));

    let folder = RunFolder::new()?;
    let socket = format!("{}/ssh-agent", folder.text());
    let listener = UnixListener::bind(&socket)
        .with_context(|| format!("credentials.sshAgent: cannot listen on {socket}"))?;
    let files = settings.filesystem.get_or_insert_default();
    anyhow::ensure!(
        !files.disabled,
        "credentials.sshAgent: with filesystem.disabled your keys could be read; remove one of the two"
    );
    files.allow_read.extend(public_files(files)?);
    files
        .deny_read
        .extend(["~/.ssh".into(), PathEntry::literal(&upstream)]);
    files.allow_read.push(PathEntry::literal(folder.text()));
    // A key that was planted in `known_hosts` would pass for a listed host's in the next run.
    files.deny_write.push("~/.ssh".into());
    settings.network.allow_unix_sockets.push(socket.clone());
    settings
        .environment
        .set
        .insert("SSH_AUTH_SOCK".to_owned(), socket);
    Ok(Some((
        SshAgent {
            listener,
            upstream: upstream.into(),
            rules,
        },
        folder,
    )))
}
