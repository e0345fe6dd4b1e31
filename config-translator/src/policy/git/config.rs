//! Reading git's configuration files, byte for byte as git-config(1) describes them.
//!
//! A file is read as a stream, so its size costs no memory.

use std::iter::Peekable;

/// No change to a larger file is judged.
pub const MAX_CONFIG_BYTES: usize = 4 << 20;
/// What is kept of a header, a name or a value. No path or ref is so long.
const MAX_FIELD_BYTES: usize = 64 << 10;

/// One setting.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Entry {
    /// In lower case.
    pub section: String,
    /// What stands between the section and the name.
    pub subsection: Option<Vec<u8>>,
    /// In lower case.
    pub name: String,
    /// A name that stands alone has none.
    pub value: Option<Vec<u8>>,
}

impl Entry {
    /// The key as `git config` takes it.
    pub fn key(&self) -> String {
        match &self.subsection {
            Some(middle) => format!(
                "{}.{}.{}",
                self.section,
                String::from_utf8_lossy(middle),
                self.name
            ),
            None => format!("{}.{}", self.section, self.name),
        }
    }

    /// From a key as `git -c` takes it.
    pub(super) fn from_key(key: &[u8], value: Option<&[u8]>) -> Self {
        let mut parts = key.rsplitn(2, |byte| *byte == b'.');
        let mut entry = Self {
            name: lower_case(parts.next().unwrap_or_default()),
            value: value.map(<[u8]>::to_vec),
            ..Self::default()
        };
        entry.set_header(parts.next().unwrap_or_default());
        entry
    }

    /// Roughly the memory that a copy takes.
    pub(super) fn weight(&self) -> usize {
        let length = |part: &Option<Vec<u8>>| part.as_ref().map_or(0, Vec::len);
        let names = self.section.len() + self.name.len();
        size_of::<Self>() + names + length(&self.subsection) + length(&self.value)
    }

    fn set_header(&mut self, header: &[u8]) {
        let mut parts = header.splitn(2, |byte| *byte == b'.');
        self.section = lower_case(parts.next().unwrap_or_default());
        self.subsection = parts.next().map(<[u8]>::to_vec);
    }
}

/// Calls `visit` with each setting in order, and says whether that was an exact reading.
///
/// It is not if git would refuse the file, or if it has a NUL or an overlong field. Reading then
/// goes on at the next line, since whoever mends the file will keep the rest. Settings under a
/// broken header have no section.
pub(super) fn read(bytes: impl Iterator<Item = u8>, mut visit: impl FnMut(&Entry)) -> bool {
    let mut text = Text {
        bytes: bytes.peekable(),
        last: b'\n',
        is_exact: true,
    };
    let mark = b"\xef\xbb\xbf".iter();
    let marked = mark.take_while(|byte| text.bytes.next_if_eq(*byte).is_some());
    text.is_exact = matches!(marked.count(), 0 | 3);
    let mut entry = Entry::default();
    // To git a key ends at a NUL, so a header with one is the whole key of all that follows.
    let mut whole_key = None;
    while text.bytes.peek().is_some() {
        let is_well_formed = match text.next() {
            byte if is_space(byte) => true,
            b'#' | b';' => {
                text.skip_line();
                true
            }
            b'[' => {
                let header = text.header();
                let bytes = header.as_deref().unwrap_or_default();
                let end = bytes.iter().position(|byte| *byte == 0);
                whole_key = end.map(|end| Entry::from_key(&bytes[..end], None));
                entry.set_header(bytes);
                header.is_some()
            }
            first if first.is_ascii_alphabetic() => {
                let is_complete = text.setting(first, &mut entry);
                if let Some(whole) = &mut whole_key {
                    whole.value = entry.value.take();
                }
                visit(whole_key.as_ref().unwrap_or(&entry));
                is_complete
            }
            _ => false,
        };
        if !is_well_formed {
            text.is_exact = false;
            text.skip_line();
        }
    }
    text.is_exact
}

/// The settings in order, or `None` if the file is malformed or they would take over 16 MiB.
pub fn parse(bytes: &[u8]) -> Option<Vec<Entry>> {
    select(bytes, |_| true)
}

/// The same, for only the settings that are `wanted`.
pub(super) fn select(bytes: &[u8], wanted: impl Fn(&Entry) -> bool) -> Option<Vec<Entry>> {
    // Each entry holds a copy of its header, so a long one could multiply a file's size.
    let (mut entries, mut room) = (Vec::new(), Some(16usize << 20));
    let is_exact = read(bytes.iter().copied(), |entry| {
        if room.is_some() && wanted(entry) {
            room = room.and_then(|room| room.checked_sub(entry.weight()));
            entries.push(entry.clone());
        }
    });
    (is_exact && room.is_some()).then_some(entries)
}

fn lower_case(name: &[u8]) -> String {
    String::from_utf8_lossy(name).to_ascii_lowercase()
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r' | b'\n')
}

fn is_key(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'-'
}

struct Text<I: Iterator<Item = u8>> {
    bytes: Peekable<I>,
    last: u8,
    is_exact: bool,
}

impl<I: Iterator<Item = u8>> Text<I> {
    /// CRLF and the end of the file both read as a newline.
    fn next(&mut self) -> u8 {
        self.last = match self.bytes.next() {
            Some(b'\r') => self.bytes.next_if_eq(&b'\n').unwrap_or(b'\r'),
            other => other.unwrap_or(b'\n'),
        };
        self.is_exact &= self.last != 0;
        self.last
    }

    fn skip_line(&mut self) {
        while self.last != b'\n' {
            self.next();
        }
    }

    fn push(&mut self, field: &mut Vec<u8>, byte: u8) {
        match field.len() < MAX_FIELD_BYTES {
            true => field.push(byte),
            false => self.is_exact = false,
        }
    }

    /// What follows `[`, as `section` or `section.subsection`.
    fn header(&mut self) -> Option<Vec<u8>> {
        let mut header = Vec::new();
        let mut byte = self.next();
        while is_key(byte) || byte == b'.' {
            self.push(&mut header, byte.to_ascii_lowercase());
            byte = self.next();
        }
        if is_space(byte) {
            while is_space(byte) && byte != b'\n' {
                byte = self.next();
            }
            (byte == b'"').then(|| header.push(b'.'))?;
            loop {
                let byte = match self.next() {
                    b'"' => break,
                    b'\\' => self.next(),
                    byte => byte,
                };
                (byte != b'\n').then(|| self.push(&mut header, byte))?;
            }
            byte = self.next();
        }
        (byte == b']' && !header.is_empty()).then_some(header)
    }

    /// Fills in the name and the value as far as they go, and says whether they were well formed.
    fn setting(&mut self, first: u8, entry: &mut Entry) -> bool {
        let mut name = Vec::new();
        let mut byte = first;
        while is_key(byte) {
            self.push(&mut name, byte);
            byte = self.next();
        }
        while matches!(byte, b' ' | b'\t') {
            byte = self.next();
        }
        (entry.name, entry.value) = (lower_case(&name), None);
        byte == b'\n' || (byte == b'=' && self.value(entry.value.insert(Vec::new())))
    }

    fn value(&mut self, value: &mut Vec<u8>) -> bool {
        // The length without trailing blanks.
        let mut kept = 0;
        let mut quoted = false;
        loop {
            match self.next() {
                b'\n' => break,
                b'#' | b';' if !quoted => {
                    self.skip_line();
                    break;
                }
                blank if is_space(blank) && !quoted => {
                    if !value.is_empty() {
                        self.push(value, blank);
                    }
                    continue;
                }
                b'"' => quoted = !quoted,
                b'\\' => match self.next() {
                    b'\n' => {}
                    b't' => self.push(value, b'\t'),
                    b'b' => self.push(value, 8),
                    b'n' => self.push(value, b'\n'),
                    byte @ (b'\\' | b'"') => self.push(value, byte),
                    _ => return false,
                },
                byte => self.push(value, byte),
            }
            kept = value.len();
        }
        value.truncate(value.iter().position(|byte| *byte == 0).unwrap_or(kept));
        !quoted
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;

    use super::*;

    /// What the installed git reads, in the form of `git config --list --null`.
    fn by_git(text: &str) -> Option<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let mut git = Command::new("git");
        let output = git
            .args(["config", "--list", "--null", "--file"])
            .arg(file.path())
            .output()
            .unwrap();
        output
            .status
            .success()
            .then(|| String::from_utf8(output.stdout).unwrap())
    }

    fn by_us(text: &str) -> Option<String> {
        let line = |entry: &Entry| match &entry.value {
            Some(value) => format!("{}\n{}\0", entry.key(), String::from_utf8_lossy(value)),
            None => format!("{}\0", entry.key()),
        };
        Some(parse(text.as_bytes())?.iter().map(line).collect())
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::with_cases(400)
        })]

        #[test]
        fn a_file_reads_as_git_reads_it(
            body in r#"(\[Core\]|\[a\.B\]|\[a "B\\"c"\]|key|K-2 = |x=|\n|\n|\r\n|\r| |\\\n|\\n|"|"v"|#|;){0,10}"#,
        ) {
            let text = format!("[user]\n{body}");
            // Releases of git differ on whether a blank inside a value becomes a space.
            let even = |read: Option<String>| read.map(|read| read.replace('\r', " "));
            prop_assert_eq!(even(by_us(&text)), even(by_git(&text)));
        }
    }
}
