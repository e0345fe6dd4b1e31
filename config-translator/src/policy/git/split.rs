//! Taking some keys back out of an edited configuration, so that the rest can reach the host.

use std::collections::HashSet;

use super::config::{Entry, parse};

/// Each line with its setting, if it has exactly one. git writes every setting so.
fn lines(text: &[u8]) -> impl Iterator<Item = (&[u8], Option<Entry>)> {
    let mut header: &[u8] = b"";
    text.split_inclusive(|byte| *byte == b'\n')
        .map(move |line| {
            if is_header(line) {
                header = line;
                return (line, None);
            }
            let entries = parse(&[header, line].concat())
                .and_then(|entries| <[Entry; 1]>::try_from(entries).ok());
            (line, entries.map(|[entry]| entry))
        })
}

fn is_header(line: &[u8]) -> bool {
    line.trim_ascii_start().starts_with(b"[")
}

/// `edited`, with `keys` as they are in `original`. The result is a proposal, and has to be judged.
pub fn with_keys_of(original: &[u8], edited: &[u8], keys: &HashSet<String>) -> Vec<u8> {
    let named = |entry: &Option<Entry>| {
        entry
            .as_ref()
            .map(Entry::key)
            .filter(|key| keys.contains(key))
    };
    let mut own: Vec<_> = lines(original)
        .filter_map(|(line, entry)| Some((named(&entry)?, line)))
        .collect();
    let mut kept: Vec<&[u8]> = Vec::new();
    let mut has_dropped = false;
    for (line, entry) in lines(edited).chain([(&b"["[..], None)]) {
        if is_header(line) && std::mem::take(&mut has_dropped) {
            kept.pop_if(|last| is_header(last));
        }
        match named(&entry) {
            Some(key) => {
                kept.extend(
                    own.extract_if(.., |(own, _)| *own == key)
                        .map(|(_, line)| line),
                );
                has_dropped = true;
            }
            None => kept.push(line),
        }
    }
    kept.pop();
    kept.concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_named_keys_go_back_and_all_else_stays() {
        let original = "# mine\n[core]\n\tpager = less\n";
        let edited = "# mine\n[core]\n\tpager = x\n\thooksPath = h\n[filter \"a\"]\n\tclean = x\n[user]\n\tname = n\n";
        let keys = ["core.pager", "core.hookspath", "filter.a.clean"]
            .map(String::from)
            .into();
        let merged = with_keys_of(original.as_bytes(), edited.as_bytes(), &keys);
        assert_eq!(
            String::from_utf8(merged).unwrap(),
            format!("{original}[user]\n\tname = n\n")
        );
    }
}
