//! The kernel cannot hide one name in a folder, so a file whose removal is held stays in view, empty.
//! git is told to pass over it, or `git add -A` would record that.

use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use config_translator::policy::git::pattern;
use rustix::fs::OFlags;

use super::Place;

/// Comes before each line of ours.
const MARK: &[u8] = b"# Its removal is held; see `srt-runtime held`.";
const MAX_BYTES: u64 = 1 << 20;

/// Makes `removed` the files that our lines name in the repository of `workspace`.
pub fn update<'a>(workspace: &Path, removed: impl Iterator<Item = &'a Path>) -> io::Result<()> {
    let Some(top) = workspace.ancestors().find(|top| top.join(".git").exists()) else {
        return Ok(());
    };
    let patterns =
        Vec::from_iter(removed.filter_map(|path| Some(pattern(path.strip_prefix(top).ok()?))));
    let mut flags = OFlags::RDWR;
    if !patterns.is_empty() {
        Place::at(&top.join(".git/info"))?.make_folder(0o755)?;
        flags |= OFlags::CREATE;
    }
    let file = Place::at(&top.join(".git/info/exclude"))?.open(flags)?;
    let status = file.metadata()?;
    if !status.is_file() || status.nlink() != 1 || status.len() > MAX_BYTES {
        return Ok(());
    }
    let (mut old, mut new) = (Vec::new(), Vec::new());
    (&file).take(MAX_BYTES).read_to_end(&mut old)?;
    let mut lines = old.split_inclusive(|byte| *byte == b'\n');
    while let Some(line) = lines.next() {
        match line.trim_ascii_end() == MARK {
            true => drop(lines.next()),
            false => new.extend(line),
        }
    }
    for pattern in patterns {
        new.extend(
            new.last()
                .is_some_and(|last| *last != b'\n')
                .then_some(b'\n'),
        );
        new.extend([MARK, b"\n", &pattern, b"\n"].concat());
    }
    if new != old {
        file.write_all_at(&new, 0)?;
        file.set_len(new.len() as u64)?;
    }
    Ok(())
}
