//! Masking the files that `credentials.files` names: at the start, and whenever the host rewrites one.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use config_translator::policy::Context;
use config_translator::policy::files::resolve;
use config_translator::settings::{CredentialFile, CredentialMode, Settings};

use super::mask::Request;
use super::secrets::replace;
use super::{Prepared, Secrets};

/// By resolved path, what to show of each file that exists. One that is withheld has nothing.
pub type Contents = BTreeMap<PathBuf, Option<Vec<u8>>>;
type Read<'a> = &'a dyn Fn(&Path) -> io::Result<Vec<u8>>;

pub(super) fn entries(layers: &[Settings]) -> impl Iterator<Item = (&Settings, &CredentialFile)> {
    let all = layers.iter().flat_map(|layer| {
        layer
            .credentials
            .files
            .iter()
            .map(move |entry| (layer, entry))
    });
    all.filter(|(_, entry)| entry.mode == CredentialMode::Mask)
}

impl Prepared {
    /// However a file is spelled, a later entry masks what an earlier one has left of it.
    pub(super) fn mask_file(
        &mut self,
        request: &Request<'_>,
        path: &Path,
        read: Read<'_>,
        contents: &mut Contents,
    ) -> Result<()> {
        let path = resolve(path).path;
        let original = match read(&path) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
                ) =>
            {
                return Ok(());
            }
            read => read.with_context(|| {
                format!(
                    r#"{}: cannot be masked; name one file, or use mode "deny""#,
                    request.place
                )
            })?,
        };
        self.mask(contents.entry(path).or_insert(Some(original)), request)
    }
}

/// Masks the files as they are now, and says whether `secrets` has changed. A secret keeps its
/// placeholder, so a program that read the file earlier gets the new value too. A file that cannot
/// be masked is withheld.
pub fn refresh_files(
    layers: &[Settings],
    context: &Context,
    read: Read<'_>,
    secrets: &mut Secrets,
) -> (Contents, bool) {
    let (mut fresh, mut contents) = (Prepared::default(), Contents::new());
    // An empty file is being rewritten, and what was shown stays meanwhile.
    let read = |path: &Path| {
        read(path).and_then(|content| {
            (!content.is_empty())
                .then_some(content)
                .ok_or(io::ErrorKind::NotFound.into())
        })
    };
    for (layer, entry) in entries(layers) {
        let Some((start, rest)) = context.anchor(&entry.path) else {
            continue;
        };
        let path = start.join(rest);
        if fresh
            .mask_file(
                &Request::for_file(layer, entry),
                &path,
                &read,
                &mut contents,
            )
            .is_err()
        {
            contents.insert(resolve(&path).path, None);
        }
    }
    let (renamed, has_changed) = secrets.succeed(fresh.secrets);
    for content in contents.values_mut().flatten() {
        let pairs = renamed
            .iter()
            .map(|(new, old)| (new.as_bytes(), old.as_bytes()));
        *content = replace(content, pairs).unwrap_or_else(|| std::mem::take(content));
    }
    (contents, has_changed)
}
