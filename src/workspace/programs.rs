//! Our own executables. A workload that replaced one would run unconfined at the next start.

use std::env;
use std::path::{Path, PathBuf};

/// The running program, with the symlink by which it was started and the one installed beside it.
pub fn running() -> Vec<PathBuf> {
    let Some(program) = env::current_exe().and_then(|path| path.canonicalize()).ok() else {
        return Vec::new();
    };
    let mut programs = installed_with(&program);
    if let Some(link) = started_as(&program).filter(|link| *link != program) {
        programs.extend(installed_with(&link));
    }
    programs
}

/// `program`, and the names `srt` and `srt-runtime` beside it, where each is looked for first.
pub fn installed_with(program: &Path) -> Vec<PathBuf> {
    let beside = ["srt", "srt-runtime"].map(|name| program.with_file_name(name));
    let others = beside.into_iter().filter(|path| path != program);
    others.chain([program.to_owned()]).collect()
}

/// The path that our first argument stands for in a shell, if that leads to `program`.
fn started_as(program: &Path) -> Option<PathBuf> {
    let name = PathBuf::from(env::args_os().next()?);
    let candidates = match name.components().count() {
        1 => env::split_paths(&env::var_os("PATH")?)
            .map(|folder| folder.join(&name))
            .collect(),
        _ => vec![name],
    };
    let found = candidates.into_iter().find(|path| path.is_file())?;
    let found = std::path::absolute(found).ok()?;
    (found == program || found.canonicalize().ok()? == program).then_some(found)
}
