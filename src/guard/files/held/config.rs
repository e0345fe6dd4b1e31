//! A repository's config, of which only the keys that run programs are held. The rest of an edit, such as
//! a new branch's upstream, reaches the host as it would with nothing held.

use std::collections::HashSet;
use std::io::{Seek, Write};
use std::os::fd::AsFd;
use std::path::Path;

use config_translator::policy::git::{self, Judged, Part};
use rustix::fs::{MemfdFlags, OFlags, memfd_create};
use rustix::io::{Errno, Result};
use srt_workspace::history::Name;

use super::ToKeeper;
use crate::files::Keep;
use crate::files::git::{config_rule, content};
use crate::lookup::{Entry, Object};
use crate::procfs::HANDLE;
use crate::request::Request;

/// Past this many in one file, all of an edit is held.
const MAX_KEYS: usize = 64;

pub(super) struct Split {
    /// The bytes that were judged.
    pub whole: Vec<u8>,
    /// The edit adds nothing to what is held.
    pub is_harmless: bool,
    pub for_host: Option<Vec<u8>>,
}

impl Request<'_> {
    pub(super) fn split_config(&self, source: &Object, to: &Entry) -> Result<Option<Split>> {
        let Some(Ok(seen)) =
            matches!(Part::of(&to.path), Some((_, Part::Config))).then(|| Self::object_at(to))
        else {
            return Ok(None);
        };
        let (seen, whole) = (content(seen.fd.as_fd())?, content(source.fd.as_fd())?);
        let host = match self.is_held(&to.path) {
            true => content(self.on_host(&to.path, HANDLE | OFlags::NOFOLLOW)?.as_fd())?,
            false => seen.clone(),
        };
        let fault = |old: &[u8], new: &[u8]| {
            self.fault(
                &to.path,
                Judged::Config,
                (old, new),
                self.in_old_repository(&to.path),
            )
        };
        let (mut keys, mut proposal) = (HashSet::new(), whole.clone());
        let is_settled = loop {
            let Some(key) = fault(&host, &proposal)? else {
                break true;
            };
            if keys.len() == MAX_KEYS || !keys.insert(key) {
                break false;
            }
            proposal = git::with_keys_of(&host, &whole, &keys);
        };
        let own = fault(&seen, &whole)?;
        if let Some(key) = &own {
            self.unreported.set(Some((
                to.path.clone(),
                config_rule(key.clone(), &seen, &whole),
            )));
        }
        let is_free = self
            .ask(|host, _| {
                host.judge_by_name(&to.path, config_translator::policy::files::Change::Write)
            })
            .allowed;
        let is_news =
            is_free && is_settled && !host.is_empty() && git::parse(&proposal) != git::parse(&host);
        Ok(Some(Split {
            is_harmless: own.is_none() && is_free,
            for_host: is_news.then_some(proposal),
            whole,
        }))
    }

    pub(super) fn write_through(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        let mut file = std::fs::File::from(memfd_create(c"config", MemfdFlags::CLOEXEC)?);
        file.write_all(bytes)
            .and_then(|()| file.rewind())
            .map_err(|_| Errno::NOSPC)?;
        self.keep(path, Keep::File)?;
        self.has_written = true;
        self.ask_keeper(
            path,
            &ToKeeper::WriteThrough(Name(path.to_owned())),
            &[file.as_fd()],
        )
        .map(drop)
    }
}
