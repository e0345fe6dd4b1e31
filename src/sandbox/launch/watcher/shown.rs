//! The files that the sandbox is shown in place of the host's: masked secrets, and fixed ones such
//! as `resolv.conf`.

use std::collections::BTreeMap;
use std::io::{Seek, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use config_translator::policy::Context;
use config_translator::policy::files::{FilePolicy, resolve};
use config_translator::settings::Settings;
use rustix::fs::{MemfdFlags, memfd_create};
use srt_proxy::credentials;
use srt_proxy::credentials::{FileReader, Secrets};
use srt_sys::channel::Channel;

use super::remount::Remounter;
use crate::launch::mounts::OWN_FOLDER;

pub struct ShownFiles {
    layers: Vec<Settings>,
    context: Context,
    reader: FileReader,
    secrets: Secrets,
    /// Takes the secrets to the proxy.
    proxy: Channel,
    /// By the number of their backing file: the path as written, and where it leads.
    fixed: BTreeMap<usize, (PathBuf, PathBuf)>,
    /// By resolved path: the number of the backing file, and its content if we have written it.
    masked: BTreeMap<PathBuf, (usize, Option<Vec<u8>>)>,
    /// The next number, and those that are free again.
    next: usize,
    spare: Vec<usize>,
}

impl ShownFiles {
    /// `paths` are those that were shown at the start, in order.
    pub fn new(
        layers: Vec<Settings>,
        context: Context,
        reader: FileReader,
        secrets: Secrets,
        proxy: Channel,
        paths: Vec<PathBuf>,
        files: &FilePolicy,
    ) -> Self {
        let (mut fixed, mut masked, next) = (BTreeMap::new(), BTreeMap::new(), paths.len());
        for (index, path) in paths.into_iter().enumerate() {
            if files.is_masked(&path) {
                masked.insert(path, (index, None));
            } else if !path.starts_with(OWN_FOLDER) {
                fixed.insert(index, (path.clone(), path));
            }
        }
        Self {
            layers,
            context,
            reader,
            secrets,
            proxy,
            fixed,
            masked,
            next,
            spare: Vec::new(),
        }
    }

    /// The number of the backing file that belongs at `path`.
    pub fn backing_of(&self, path: &Path) -> Option<usize> {
        let fixed = || {
            self.fixed()
                .find(|(_, own)| *own == path)
                .map(|(index, _)| index)
        };
        self.masked
            .get(path)
            .map(|(index, _)| *index)
            .or_else(fixed)
    }

    pub fn fixed(&self) -> impl Iterator<Item = (usize, &Path)> {
        self.fixed
            .iter()
            .map(|(index, (_, path))| (*index, path.as_path()))
    }

    /// Follows the symlinks of the fixed files again, and gives them with where they lead.
    pub fn fixed_ways(&mut self) -> Vec<PathBuf> {
        let mut ways = Vec::new();
        for (written, path) in self.fixed.values_mut() {
            let at = resolve(written);
            path.clone_from(&at.path);
            ways.extend(at.links.into_iter().chain([at.path]));
        }
        ways
    }

    /// Masks the files as they are now. The proxy has a secret before its placeholder is shown.
    pub fn refresh(&mut self, files: &FilePolicy, mounts: &Remounter) -> Result<()> {
        self.fixed
            .retain(|_, (_, path)| files.may_read(path).allowed);
        if files.masked().next().is_none() {
            return Ok(());
        }
        let read = |path: &Path| self.reader.read(path);
        let (contents, has_changed) =
            credentials::refresh_files(&self.layers, &self.context, &read, &mut self.secrets);
        if has_changed {
            self.send_secrets()
                .context("giving the proxy a refreshed secret")?;
        }
        // A version that has gone passes its backing file on.
        let gone: Vec<_> = self
            .masked
            .keys()
            .filter(|path| !files.is_masked(path) && !path.exists())
            .cloned()
            .collect();
        self.spare.extend(
            gone.iter()
                .filter_map(|path| Some(self.masked.remove(path)?.0)),
        );
        for (path, content) in contents {
            match content.filter(|_| files.is_masked(&path) && files.may_read(&path).allowed) {
                Some(content) => self.store(path, content, mounts)?,
                None => self
                    .spare
                    .extend(self.masked.remove(&path).map(|(index, _)| index)),
            }
        }
        Ok(())
    }

    fn store(&mut self, path: PathBuf, content: Vec<u8>, mounts: &Remounter) -> Result<()> {
        let (index, written) = self.masked.entry(path).or_insert_with(|| {
            let fresh = || {
                self.next += 1;
                self.next - 1
            };
            (self.spare.pop().unwrap_or_else(fresh), None)
        });
        if written.as_ref() != Some(&content) {
            mounts
                .write(*index, &content)
                .context("writing a masked file")?;
            *written = Some(content);
        }
        Ok(())
    }

    /// They may be larger than a message.
    fn send_secrets(&self) -> Result<()> {
        let mut file = std::fs::File::from(memfd_create(c"secrets", MemfdFlags::CLOEXEC)?);
        file.write_all(&self.secrets.export()?)?;
        file.rewind()?;
        Ok(self.proxy.send(&(), &[file.as_fd()])?)
    }
}
