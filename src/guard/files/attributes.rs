//! Mode, owner, length and extended attributes. Landlock covers none but the length.

use std::os::fd::AsFd;

use rustix::fs::{
    Access, AtFlags, FileType, Gid, Mode, OFlags, Uid, XattrFlags, chmod, chownat, getxattr,
    removexattr, setxattr,
};
use rustix::io::{Errno, Result};

use super::copy::{Content, MAX_ATTRIBUTE};
use super::{Change, Keep};
use crate::calls::{Attribute, Subject};
use crate::lookup::{Object, kind};
use crate::procfs::path_to;
use crate::request::{DONE, Reply, Request};

/// Whether the call could leave `file` other than it is. Installers set the mode that a file has.
fn alters(file: &Object, attribute: Attribute, name: &[u8], value: &[u8]) -> bool {
    let (status, path) = (&file.status, || path_to(file.fd.as_fd()));
    let mode = Mode::from_raw_mode(status.st_mode);
    // The kernel may clear these bits whatever the call asks for.
    let is_set_id = mode.intersects(Mode::SUID | Mode::SGID);
    match attribute {
        Attribute::Mode(wanted) => is_set_id || Mode::from_raw_mode(wanted) != mode,
        Attribute::Owner(user, group) => {
            is_set_id
                || ![u32::MAX, status.st_uid].contains(&user)
                || ![u32::MAX, status.st_gid].contains(&group)
        }
        Attribute::Length(_) => true,
        Attribute::SetExtended { .. } => {
            let mut present = vec![0; value.len()];
            getxattr(path(), name, &mut present[..]) != Ok(value.len()) || present != value
        }
        Attribute::RemoveExtended { .. } => {
            getxattr(path(), name, &mut [0_u8; 0][..]) != Err(Errno::NODATA)
        }
    }
}

impl Request<'_> {
    pub(crate) fn change(&mut self, subject: Subject, attribute: Attribute) -> Result<Reply> {
        let (mut object, opened) = self.subject(subject)?;
        let found = kind(&object.status);
        let change = match attribute {
            Attribute::Length(_) if found == FileType::Directory => return Err(Errno::ISDIR),
            Attribute::Length(_) if found != FileType::RegularFile => return Err(Errno::INVAL),
            Attribute::Length(_) => Change::Write,
            _ => Change::Attributes(found),
        };
        let is_written = opened.is_some_and(|flags| flags.intersects(OFlags::RWMODE))
            && found == FileType::RegularFile;
        // A cache cannot be moved, but its mode is as free as what is in it.
        let is_cache = |path: &&std::path::PathBuf| {
            self.domain
                .policy
                .files
                .caches()
                .any(|cache| cache.path == **path && cache.replaces(path))
        };
        let inside = object
            .path
            .as_ref()
            .filter(|_| found == FileType::Directory)
            .filter(is_cache)
            .map(|path| path.join("*"));
        match inside.as_ref().or(object.path.as_ref()) {
            Some(path) if self.permit(path, change)?.is_some() => return Err(Errno::ACCESS),
            Some(_) => {}
            None if object.status.st_nlink == 0 || is_written || self.is_anonymous(&object) => {}
            None => return Err(Errno::ROFS),
        }
        let (name, value) = self.extended_arguments(attribute)?;
        if opened.is_none() {
            object = self.writable_object(object)?;
        }
        // A descriptor that is open for writing has been through this, or was handed in.
        if !is_written && alters(&object, attribute, &name, &value) {
            let access = match attribute {
                Attribute::Length(_) => Access::WRITE_OK,
                _ => Access::EXISTS,
            };
            self.has_written = change == Change::Write;
            object = self.prepare_change(
                object,
                (access, Content::Kept),
                if self.has_written {
                    Keep::Content
                } else {
                    Keep::State
                },
            )?;
        } else if let Some(path) = object.path.as_ref().filter(|_| {
            is_written
                && self.state.recording.is_some()
                && alters(&object, attribute, &name, &value)
        }) {
            self.keep(path, Keep::State)?;
        }
        self.set_attribute(object, attribute, name, value)
    }

    pub(super) fn set_attribute(
        &self,
        object: Object,
        attribute: Attribute,
        name: Vec<u8>,
        value: Vec<u8>,
    ) -> Result<Reply> {
        let has_one_user = !self.state.identities.vary();
        self.finish_with(move || {
            let path = path_to(object.fd.as_fd());
            match attribute {
                Attribute::Mode(mode) => chmod(path, Mode::from_raw_mode(mode)),
                Attribute::Owner(user, group) => {
                    let given = |id: u32| Some(id).filter(|id| *id != u32::MAX);
                    let (user, group) = (
                        given(user).map(Uid::from_raw),
                        given(group).map(Gid::from_raw),
                    );
                    match chownat(&object.fd, "", user, group, AtFlags::EMPTY_PATH) {
                        // An ordinary user's namespace knows no other owner. Outside there would be one,
                        // and no right to give it the file.
                        Err(Errno::INVAL) if has_one_user => Err(Errno::PERM),
                        done => done,
                    }
                }
                Attribute::Length(length) => {
                    let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
                    rustix::fs::ftruncate(rustix::fs::open(path, flags, Mode::empty())?, length)
                }
                Attribute::SetExtended { flags, .. } => {
                    setxattr(path, name, &value, XattrFlags::from_bits_retain(flags))
                }
                Attribute::RemoveExtended { .. } => removexattr(path, name),
            }
            .map(|()| DONE)
        })
    }

    /// The name and value of an extended attribute, as far as the call has them.
    pub(super) fn extended_arguments(&self, attribute: Attribute) -> Result<(Vec<u8>, Vec<u8>)> {
        let read_name = |address| match self.caller.read_path(address) {
            Err(Errno::NAMETOOLONG) => Err(Errno::RANGE),
            read => read,
        };
        match attribute {
            Attribute::SetExtended {
                name, value, size, ..
            } => {
                let size = usize::try_from(size)
                    .ok()
                    .filter(|size| *size <= MAX_ATTRIBUTE)
                    .ok_or(Errno::TOOBIG)?;
                Ok((read_name(name)?, self.caller.read(value, size)?))
            }
            Attribute::RemoveExtended { name } => Ok((read_name(name)?, Vec::new())),
            _ => Ok(Default::default()),
        }
    }

    /// The file, and the flags that it was opened with if the call gave a descriptor.
    pub(super) fn subject(&mut self, subject: Subject) -> Result<(Object, Option<OFlags>)> {
        match subject {
            Subject::Path(at, flags) => {
                let flags = AtFlags::from_bits_retain(flags);
                if !(AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH).contains(flags) {
                    return Err(Errno::INVAL);
                }
                let text = self.caller.read_path(at.path)?;
                let object = self.object(at.fd, &text, flags);
                Ok((
                    object.map_err(|errno| self.lookup_failed(at.fd, &text, errno))?,
                    None,
                ))
            }
            Subject::Descriptor(fd) => {
                let (procfs, mediated) = (&self.state.procfs, self.mediated_file(fd));
                // Only the flags of the very file that is changed can vouch for it.
                let (file, flags) = match procfs.copy(self.caller, fd) {
                    Ok(file) => rustix::fs::fcntl_getfl(&file).map(|flags| (file, flags))?,
                    Err(_) if fd < 0 => return Err(Errno::BADF),
                    Err(_) if mediated.is_some() => (mediated.ok_or(Errno::BADF)?, OFlags::RDONLY),
                    Err(_) => (
                        procfs.handle(self.caller, fd)?,
                        procfs.flags(self.caller, fd)? & OFlags::PATH,
                    ),
                };
                if flags.contains(OFlags::PATH) {
                    return Err(Errno::BADF);
                }
                Ok((self.held(file)?, Some(flags)))
            }
        }
    }

    /// A pipe or a socket.
    pub(super) fn is_anonymous(&self, object: &Object) -> bool {
        self.state
            .procfs
            .name_of(object.fd.as_fd())
            .is_ok_and(|name| name.is_relative())
    }
}
