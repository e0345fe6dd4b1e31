//! Reading the JSON files that are not settings: bundles, processes and the node's configuration.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::DeserializeOwned;

const MAX_BYTES: u64 = 16 << 20;

/// The file may be in UTF-8, or in UTF-16 with a byte order mark.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || {
        let mut bytes = Vec::new();
        let text = decoded(File::open(path)?);
        text.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() as u64 <= MAX_BYTES,
            "it is larger than {} MiB",
            MAX_BYTES >> 20
        );
        serde_json::from_slice(&bytes).map_err(|error| {
            // Following the keys costs time, so only a file with a fault pays for it.
            let mut again = serde_json::Deserializer::from_slice(&bytes);
            match serde_path_to_error::deserialize::<_, T>(&mut again) {
                Err(placed) if error.is_data() => anyhow!("{placed}"),
                _ => error.into(),
            }
        })
    };
    read().with_context(|| format!("reading {}", path.display()))
}

/// `file` as UTF-8, if a byte order mark says what it is. Other bytes pass as they are.
pub fn decoded(file: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new()
        .strip_bom(true)
        .utf8_passthru(true)
        .build(file)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn read(bytes: impl AsRef<[u8]>) -> Result<BTreeMap<String, Vec<u8>>, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read_json(file.path()).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_file_is_read_as_windows_saves_it_and_a_fault_names_its_key() {
        let marked = "\u{feff}{\"é\": [1]}\r\n";
        let wide = Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes));
        assert_eq!(read(marked).unwrap()["é"], [1]);
        assert_eq!(read(wide), read(marked));
        let error = read(r#"{"a": [1, "2"]}"#).unwrap_err();
        assert!(error.contains(": a[1]: invalid type"), "{error}");
        assert!(read("{} {}").unwrap_err().contains("trailing"));
    }
}
