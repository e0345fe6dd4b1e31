//! Reading Seatbelt's refusals from the lines of macOS's `log stream --style ndjson`.

use serde::Deserialize;

/// One report of the kernel's.
#[derive(Debug, PartialEq)]
pub struct Denial {
    pub program: String,
    /// Seatbelt's own name for it, such as `file-write-create`.
    pub operation: String,
    pub target: String,
    pub times: u16,
}

#[derive(Deserialize)]
struct LogEntry {
    #[serde(rename = "eventMessage")]
    message: String,
    #[serde(rename = "processID")]
    process: u32,
}

impl Denial {
    /// Reads `[N duplicate reports for ]Sandbox: PROGRAM(PID) deny(1) OPERATION TARGET\nTAG`.
    pub fn parse(line: &[u8], tag: &str) -> Option<Self> {
        // Any program can write to the log, but only the kernel is process 0.
        let LogEntry {
            message,
            process: 0,
        } = serde_json::from_slice(line).ok()?
        else {
            return None;
        };
        let message = message.strip_suffix(tag)?.strip_suffix('\n')?;
        let (repeats, report) = message.split_once("Sandbox: ")?;
        // A program's name may hold those words too, but then no pid comes before them.
        let (program, act) = report.match_indices(") deny(").find_map(|(at, words)| {
            let (program, pid) = report[..at].rsplit_once('(')?;
            pid.parse::<u32>().ok()?;
            Some((program, &report[at + words.len()..]))
        })?;
        let (_, act) = act.split_once(") ")?;
        let (operation, target) = act.split_once(' ').unwrap_or((act, ""));
        let times = repeats.split(' ').next().and_then(|n| n.parse().ok());
        Some(Self {
            program: program.to_owned(),
            operation: operation.to_owned(),
            target: target.to_owned(),
            times: times.unwrap_or(1),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(process: u32, message: &str) -> Option<Denial> {
        let line = json!({"processID": process, "eventMessage": message}).to_string();
        Denial::parse(line.as_bytes(), "TAG")
    }

    #[test]
    fn odd_names_and_repeats_are_read() {
        let message = "3 duplicate reports for Sandbox: A (GPU)(12) deny(1) file-read-data \
                       /a b\n) deny(1) c\nTAG";
        let expected = Denial {
            program: "A (GPU)".into(),
            operation: "file-read-data".into(),
            target: "/a b\n) deny(1) c".into(),
            times: 3,
        };
        assert_eq!(parse(0, message), Some(expected));
    }

    #[test]
    fn only_the_kernels_reports_about_this_sandbox_count() {
        let message = "Sandbox: sh(1) deny(1) file-write-create /a\nTAG";
        assert!(parse(0, message).is_some());
        assert_eq!(parse(501, message), None);
        assert_eq!(parse(0, &message.replace("TAG", "OTHER")), None);
    }
}
