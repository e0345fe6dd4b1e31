//! Files with several names. A write to one that is hard-linked from outside would change a file
//! that no rule opened, such as one in pnpm's store, so its name is first given to a copy.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use config_translator::policy::Rule;
use rustix::fs::{Access, AtFlags, CWD, FileType, OFlags, Stat, accessat, fstat};
use rustix::io::{Errno, Result};

use super::copy::{Content, replace_with_copy};
use super::siblings::Siblings;
use super::{FileId, Keep, file_id};
use crate::lookup::{Entry, Object, kind, same_file};
use crate::procfs::path_to;
use crate::request::Request;

/// The rule that refuses a change when no faithful copy can be made.
const HARD_LINK: Rule = Rule::bare("hard link that cannot be replaced by a copy");
/// Past this many files, the names of one more have to be searched for.
const MAX_REMEMBERED: usize = 250_000;

#[derive(Default)]
pub struct Links {
    /// The files whose further names were all made by one sandbox.
    own: HashMap<FileId, Own>,
    /// Each copy, and the file whose place it took.
    copies: HashMap<FileId, FileId>,
    pub(super) siblings: Option<Siblings>,
}

#[derive(Clone, Copy)]
struct Own {
    names: u64,
    domain: u64,
}

impl Links {
    /// The file had `count` names, and `domain` has given it one more.
    pub(super) fn note_linked(&mut self, (id, count): (FileId, u64), is_first: bool, domain: u64) {
        if count > 0
            && (is_first || self.are_all_own((id, count), domain))
            && (self.own.len() < MAX_REMEMBERED || self.own.contains_key(&id))
        {
            let names = count + 1;
            self.own.insert(id, Own { names, domain });
        }
    }

    pub(super) fn note_unlinked(&mut self, id: FileId) {
        if let Some(file) = self.own.get_mut(&id) {
            file.names = file.names.saturating_sub(1);
            if file.names == 0 {
                self.own.remove(&id);
            }
        }
    }

    /// A nested sandbox may be denied a name that the one around it linked.
    fn are_all_own(&self, (id, count): (FileId, u64), domain: u64) -> bool {
        let own = self.own.get(&id);
        own.is_some_and(|own| count <= own.names && [own.domain, 0].contains(&domain))
    }
}

fn id_of(file: BorrowedFd<'_>) -> Result<FileId> {
    file_id(file, Path::new(""))
}

/// The field's width depends on the architecture.
#[allow(clippy::useless_conversion)]
pub(super) fn name_count(status: &Stat) -> u64 {
    status.st_nlink.into()
}

impl Request<'_> {
    /// Follows a `link` that gave `source` one more name.
    pub(super) fn note_linked(&mut self, source: &Object) {
        let count = name_count(&source.status);
        let is_first = count == 1 && !self.has_lost_its_name(source);
        if let Ok(id) = id_of(source.fd.as_fd()) {
            let links = &mut self.state.files.links;
            links.note_linked((id, count), is_first, self.domain.id);
        }
    }

    /// Runs `act`, which takes the name `entry` from its bearer, and keeps the count of names true.
    pub(super) fn unlinking(
        &mut self,
        entry: &Entry,
        act: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let own = &self.state.files.links.own;
        let bearer = || file_id(entry.folder.as_fd(), entry.name.as_ref()).ok();
        let id = (!own.is_empty()).then(bearer).flatten();
        act(self)?;
        id.into_iter()
            .for_each(|id| self.state.files.links.note_unlinked(id));
        Ok(())
    }

    fn made_all_names(&self, file: &Object) -> bool {
        let (links, count) = (&self.state.files.links, name_count(&file.status));
        id_of(file.fd.as_fd()).is_ok_and(|id| links.are_all_own((id, count), self.domain.id))
    }

    /// Whether `file` was reached by a descriptor, and lives on only under other names.
    fn has_lost_its_name(&self, file: &Object) -> bool {
        let name = self.state.procfs.name_of(file.fd.as_fd());
        name.is_ok_and(|name| {
            name.as_os_str().as_encoded_bytes().ends_with(b" (deleted)")
                && Some(&name) != file.path.as_ref()
        })
    }

    /// Whether whoever started the sandbox sends the caller's output to `file`.
    pub(super) fn is_output(&self, file: &Object) -> bool {
        [1, 2].into_iter().any(|fd| {
            self.state.procfs.copy(self.caller, fd).is_ok_and(|held| {
                fstat(&held).is_ok_and(|status| same_file(&status, &file.status))
                    && rustix::fs::fcntl_getfl(&held)
                        .is_ok_and(|flags| flags.intersects(OFlags::RWMODE))
            })
        })
    }

    /// Comes before a permitted change to `file`, and gives the file to make it on.
    pub(super) fn prepare_change(
        &mut self,
        mut file: Object,
        (access, content): (Access, Content),
        keep: Keep,
    ) -> Result<Object> {
        let Some(path) = file.path.clone().filter(|_| self.state.recording.is_some()) else {
            return self.unshared(file, access, content);
        };
        if file.status.st_nlink > 1 {
            // The record may hold one of its names.
            self.keep(&path, Keep::State)?;
            file.status = fstat(&file.fd)?;
        }
        let file = self.unshared(file, access, content)?;
        self.keep(&path, keep).map(|()| file)
    }

    /// The file to change in place of `file`, whose own path may be changed: itself, or a copy that
    /// now has its name. `access` is what the change needs, so that one which fails copies nothing.
    fn unshared(&mut self, file: Object, access: Access, content: Content) -> Result<Object> {
        let is_named = kind(&file.status) == FileType::RegularFile && file.status.st_nlink > 0;
        let Some(path) = file.path.clone().filter(|_| is_named) else {
            return Ok(file);
        };
        let is_lost = self.has_lost_its_name(&file);
        if (file.status.st_nlink == 1 && !is_lost)
            || self.domain.policy.files.is_private(&path)
            || self.is_temporary(&file.status)
            || self.made_all_names(&file)
            || self.is_output(&file)
        {
            return Ok(file);
        }
        accessat(CWD, path_to(file.fd.as_fd()), access, AtFlags::EACCESS)?;
        if self.may_write_all_names(&file, &path) {
            return Ok(file);
        }
        self.confirm()?;
        match self.copy_at(&file, &path, content) {
            Err(errno @ (Errno::NOSPC | Errno::DQUOT | Errno::MFILE | Errno::IO)) => Err(errno),
            Err(_) => Err(self.refuse(&path, HARD_LINK)),
            copy => copy,
        }
    }

    fn copy_at(&mut self, file: &Object, path: &Path, content: Content) -> Result<Object> {
        let original = id_of(file.fd.as_fd())?;
        let entry = self.entry(libc::AT_FDCWD, path.as_os_str().as_encoded_bytes())?;
        if entry.path != path {
            return Err(Errno::STALE);
        }
        let bearer = file_id(entry.folder.as_fd(), entry.name.as_ref())?;
        if bearer != original {
            // A descriptor still holds the original after its name has gone to a copy.
            let copy = entry.into_object()?;
            let source = self.state.files.links.copies.get(&id_of(copy.fd.as_fd())?);
            return match source == Some(&original) {
                true => self.unshared(copy, Access::EXISTS, content),
                false => Err(Errno::STALE),
            };
        }
        let source = self.inspecting(|_| super::copy::open_source(file))?;
        self.keep(path, Keep::File)?;
        self.has_written = true;
        let fd = replace_with_copy(&source, &entry, content)?;
        let copies = &mut self.state.files.links.copies;
        if copies.len() == MAX_REMEMBERED {
            copies.clear();
        }
        copies.insert(id_of(fd.as_fd())?, original);
        Ok(Object {
            status: fstat(&fd)?,
            fd,
            path: Some(entry.path),
        })
    }
}
