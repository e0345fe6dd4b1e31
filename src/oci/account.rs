//! Users in `/etc/passwd`. libc's lookup is avoided: inside a container it would load the image's
//! own libraries into a privileged process.

use std::fs::File;
use std::io::Read;

use rustix::fs::{Mode, OFlags};

const MAX_BYTES: u64 = 8 << 20;

#[derive(Debug, PartialEq, Eq)]
pub struct Account {
    pub name: String,
    pub home: String,
}

pub fn find(uid: u32) -> Option<Account> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = File::from(rustix::fs::open("/etc/passwd", flags, Mode::empty()).ok()?);
    file.metadata().ok().filter(std::fs::Metadata::is_file)?;
    let mut bytes = Vec::new();
    file.take(MAX_BYTES).read_to_end(&mut bytes).ok()?;
    String::from_utf8_lossy(&bytes).lines().find_map(|line| {
        match line.split(':').collect::<Vec<_>>()[..] {
            [name, _, id, _, _, home, ..] if id.parse() == Ok(uid) => Some(Account {
                name: name.to_owned(),
                home: home.to_owned(),
            }),
            _ => None,
        }
    })
}
