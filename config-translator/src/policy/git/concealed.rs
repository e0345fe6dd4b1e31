//! What keeps git from tripping over the hidden and masked files of a repository, and from recording
//! what the sandbox shows in their place.

use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::repository::open_regular;
use super::{gitfile_path, parse, read_small};
use crate::policy::Context;
use crate::policy::files::{FilePolicy, is_kernels, resolve};

const MAX_INDEX_BYTES: u64 = 256 << 20;

/// Files to show in the sandbox, and the configuration that names them for this one repository.
#[derive(Debug)]
pub struct Concealment {
    /// Each file's path and content.
    pub files: [(PathBuf, Vec<u8>); 3],
    /// For `GIT_CONFIG_PARAMETERS`.
    pub parameters: String,
}

/// A pattern that matches just `path`, from the top of the repository.
pub fn pattern(path: &Path) -> Vec<u8> {
    let escape = |&byte: &u8| match byte {
        b'*' | b'?' | b'[' | b'\\' => vec![b'\\', byte],
        // A blank ends an attribute's pattern, and the others a key in `GIT_CONFIG_PARAMETERS`.
        ..=b' ' | b'=' | b'\'' => vec![b'?'],
        _ => vec![byte],
    };
    b"/".iter()
        .copied()
        .chain(path.as_os_str().as_bytes().iter().flat_map(escape))
        .collect()
}

/// Whether the index may name one of `paths`. Its version 4 shortens names, so that always may.
fn may_track(git_folder: &Path, paths: &[PathBuf]) -> bool {
    let mut index = Vec::new();
    let _ = open_regular(&git_folder.join("index"))
        .and_then(|file| file.take(MAX_INDEX_BYTES).read_to_end(&mut index));
    let names = |path: &PathBuf| {
        let name = path.as_os_str().as_bytes();
        memchr::memmem::find_iter(&index, name)
            .any(|at| matches!(index.get(at + name.len()), Some(0 | b'/')))
    };
    index.get(7) == Some(&4) || paths.iter().any(names)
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
                let real = resolve(own).path;
                files.may_open_to_read(own).allowed && !files.is_masked(&real) && !is_kernels(&real)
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
        let ignore = extended("excludesfile", "ignore", &all, b"\n");
        let attributes = extended("attributesfile", "attributes", &masked, b" filter=srt\n");
        let named = read_small(&top.join(".git")).unwrap_or_default();
        let git_folder = resolve(&top.join(gitfile_path(&named).unwrap_or(".git".as_ref()))).path;

        // Whatever a masked file shows, git reads what it has already.
        let mut config = format!(
            "[filter \"srt\"]\nclean = \"cat > /dev/null; git cat-file blob :%f\"\nsmudge = cat\nrequired = true\n\
             [core]\nexcludesFile = {}\nattributesFile = {}\n",
            ignore.0.display(),
            attributes.0.display()
        );
        // A mask has the size and the mtime of what it hides, and nothing else.
        if may_track(&git_folder, &all) {
            config += "checkStat = minimal\ntrustctime = false\n";
        }
        let included = folder.join("git-config");
        let letter = |byte: u8| {
            if byte.is_ascii() {
                char::from(byte)
            } else {
                '?'
            }
        };
        let condition = String::from_iter(
            pattern(git_folder.strip_prefix("/").ok()?)
                .into_iter()
                .map(letter),
        );
        Some(Self {
            parameters: format!("'includeIf.gitdir:{condition}.path={}'", included.display()),
            files: [ignore, attributes, (included, config.into_bytes())],
        })
    }
}
