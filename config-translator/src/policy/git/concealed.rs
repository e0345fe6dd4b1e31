//! What keeps git from tripping over the hidden and masked files of a repository, and from recording
//! what the sandbox shows in their place.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::{parse, read_small};
use crate::policy::Context;
use crate::policy::files::FilePolicy;

/// Two files to show in the sandbox, and the configuration that names them.
#[derive(Debug)]
pub struct Concealment {
    /// Each file's path and content.
    pub files: [(PathBuf, Vec<u8>); 2],
    /// For `GIT_CONFIG_PARAMETERS`.
    pub parameters: String,
}

/// A pattern that matches just `path`, from the top of the repository.
fn pattern(path: &Path) -> Vec<u8> {
    let escape = |&byte: &u8| match byte {
        b'*' | b'?' | b'[' | b'\\' => vec![b'\\', byte],
        // An attribute's pattern ends at a blank.
        ..=b' ' => vec![b'?'],
        _ => vec![byte],
    };
    b"/".iter()
        .copied()
        .chain(path.as_os_str().as_bytes().iter().flat_map(escape))
        .collect()
}

impl Concealment {
    /// There is none unless the workspace's repository holds such a file. Ours go into `folder`.
    pub fn of(files: &FilePolicy, context: &Context, folder: &Path) -> Option<Self> {
        let top = context
            .cwd
            .ancestors()
            .find(|top| top.join(".git").exists())?;
        let lists = files
            .layers()
            .iter()
            .flat_map(|layer| layer.deny_read.literals());
        let hidden = lists
            .map(|(path, _)| path)
            .filter(|path| !files.may_read(path).allowed)
            .map(Path::to_owned);
        let inside = |path: PathBuf| {
            Some(
                path.strip_prefix(top)
                    .ok()
                    .filter(|_| path.exists() && path != top)?
                    .to_owned(),
            )
        };
        let masked = Vec::from_iter(files.masked().filter_map(inside));
        let all = Vec::from_iter(hidden.filter_map(inside).chain(masked.iter().cloned()));
        all.first()?;

        let configs = context
            .git
            .configs()
            .into_iter()
            .chain([top.join(".git/config")]);
        let entries = Vec::from_iter(
            configs
                .filter_map(|config| parse(&read_small(&config).ok()?))
                .flatten(),
        );
        // The user's own file comes first, since ours takes its place.
        let extended = |key: &str, usual: &str, paths: &[PathBuf], end: &[u8]| {
            let named = entries
                .iter()
                .rfind(|entry| entry.section == "core" && entry.name == key)
                .and_then(|entry| entry.value.as_deref());
            let named = named.and_then(|value| {
                context
                    .git
                    .expand(std::ffi::OsStr::from_bytes(value).as_ref())
                    .pop()
            });
            let base = context
                .git
                .path("XDG_CONFIG_HOME")
                .or_else(|| Some(context.home.as_ref()?.join(".config")));
            let own = named
                .or_else(|| Some(base?.join("git").join(usual)))
                .map(|own| top.join(own));
            let own = own.filter(|own| {
                files.may_open_to_read(own).allowed
                    && !files.is_masked(&crate::policy::files::resolve(own).path)
            });
            let mut text = own
                .and_then(|own| read_small(&own).ok())
                .unwrap_or_default();
            text.push(b'\n');
            paths
                .iter()
                .for_each(|path| text.extend([&pattern(path), end].concat()));
            (folder.join(format!("git-{usual}")), text)
        };
        let shown = [
            extended("excludesfile", "ignore", &all, b"\n"),
            extended("attributesfile", "attributes", &masked, b" filter=srt\n"),
        ];
        let pairs = [
            format!("core.excludesFile={}", shown[0].0.display()),
            format!("core.attributesFile={}", shown[1].0.display()),
            // A mask has the size and the mtime of what it hides, and nothing else.
            "core.checkStat=minimal".to_owned(),
            "core.trustctime=false".to_owned(),
            // Whatever a masked file shows, git reads what it has already.
            "filter.srt.clean=cat > /dev/null; git cat-file blob :%f".to_owned(),
            "filter.srt.smudge=cat".to_owned(),
            "filter.srt.required=true".to_owned(),
        ];
        Some(Self {
            files: shown,
            parameters: pairs.map(|pair| format!("'{pair}'")).join(" "),
        })
    }
}
