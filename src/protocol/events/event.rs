//! The record that leaves the program: one line of a log, or one value for the library.

use std::fmt::{self, Write};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{AuditRecord, Fix, Operation};

/// Fields may be added within a version. None is removed or changes its meaning.
const VERSION: u32 = 1;

/// Something that a sandbox refused or allowed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Event {
    /// The version of this format.
    pub version: u32,
    /// When it first happened.
    #[serde(with = "rfc3339")]
    pub time: SystemTime,
    /// The kind of act.
    pub operation: Operation,
    /// An absolute path or `host:port`, or `*` for a flood of different targets.
    pub target: String,
    /// Whether it went ahead.
    pub allowed: bool,
    /// The program that tried it, when that is known.
    pub program: Option<String>,
    /// The rule that decided.
    pub rule: Rule,
    /// The change of settings that would allow it, when there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fix: Option<Fix>,
    /// How many such acts this event stands for.
    pub count: u64,
    /// Bytes that the command sent over an allowed connection.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_sent: Option<u64>,
    /// Bytes that the command received over it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_received: Option<u64>,
    /// The container's id, under an engine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
    /// The command's number, in a sandbox that has many.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<u32>,
    /// It went ahead in audit mode, though the rule refuses it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub audit: bool,
    /// Its Pod, under Kubernetes.
    #[serde(flatten)]
    pub origin: Option<crate::cluster::Origin>,
}

/// The rule that decided an [`Event`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rule {
    /// A settings key such as `filesystem.denyWrite`, or the name of a built-in rule.
    pub key: String,
    /// The entry that matched. Without one, nothing under the key did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entry: Option<String>,
}

impl From<&config_translator::policy::Rule> for Rule {
    fn from(rule: &config_translator::policy::Rule) -> Self {
        Self {
            key: rule.key.to_owned(),
            entry: rule.entry.as_deref().map(str::to_owned),
        }
    }
}

impl Event {
    /// The target of an event that stands for many different ones.
    pub const MANY: &str = "*";

    pub fn new(act: AuditRecord) -> Self {
        let (key, entry) = act.rule;
        let rule = Rule { key, entry };
        let is_ssh = act
            .program
            .as_deref()
            .and_then(|path| path.rsplit('/').next())
            .is_some_and(|name| ["ssh", "ssh-add", "ssh-keygen"].contains(&name));
        let by_agent = Rule {
            key: super::fix::SSH_AGENT.to_owned(),
            entry: None,
        };
        let fixing = if is_ssh && act.operation == Operation::UnixConnect {
            &by_agent
        } else {
            &rule
        };
        let fixable = !act.allowed && act.target != Self::MANY;
        Self {
            version: VERSION,
            time: SystemTime::now(),
            fix: fixable
                .then(|| Fix::of(act.operation, &act.target, fixing))
                .flatten(),
            operation: act.operation,
            target: act.target,
            allowed: act.allowed,
            program: act.program,
            rule,
            count: 1,
            bytes_sent: act.bytes.map(|bytes| bytes.0),
            bytes_received: act.bytes.map(|bytes| bytes.1),
            container: None,
            audit: act.audit,
            origin: None,
            command: (act.command != 0).then_some(act.command),
        }
    }

    /// Gives nothing for an operation that a later release added.
    pub fn from_json(value: serde_json::Value) -> Result<Option<Self>, String> {
        let operation = &value["operation"];
        let is_later = operation.is_string() && Operation::deserialize(operation).is_err();
        match value["version"].as_u64() {
            Some(version) if version > VERSION.into() => Err(format!(
                "its version is {version}, and this release reads version {VERSION}"
            )),
            Some(_) if is_later => Ok(None),
            _ => serde_path_to_error::deserialize(value)
                .map(Some)
                .map_err(|error| error.to_string()),
        }
    }

    /// One line of JSON, safe to show on a terminal, with its newline.
    pub fn to_line(&self) -> String {
        escaped_line(self)
    }
}

/// `value` as one line of JSON, safe to show on a terminal, with its newline.
pub fn escaped_line(value: &impl Serialize) -> String {
    let json = serde_json::to_string(value).unwrap_or_default();
    let mut line = String::with_capacity(json.len() + 1);
    for c in json.chars() {
        if misleads(c) {
            for unit in c.encode_utf16(&mut [0; 2]) {
                let _ = write!(line, "\\u{unit:04x}");
            }
        } else {
            line.push(c);
        }
    }
    line + "\n"
}

/// One line for a person or a model: the act, the rule and the fix.
impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = format!("{} {}", self.operation, self.target);
        if let Some(program) = &self.program {
            write!(line, " by {program}")?;
        }
        if self.count > 1 {
            write!(line, ", {} times", self.count)?;
        }
        match &self.fix {
            Some(fix) if self.rule.entry.is_none() && fix.key == self.rule.key => {
                write!(line, "; to allow it, {fix}")?;
            }
            Some(fix) => write!(line, " ({}); to allow it, {fix}", self.rule)?,
            None => write!(line, " ({})", self.rule)?,
        }
        if let Some(command) = self
            .fix
            .as_ref()
            .and_then(|fix| fix.command(&self.target, self.container.as_deref()))
        {
            write!(line, ", or run: {command}")?;
        }
        if self.operation == Operation::NetworkOutbound
            && !self.allowed
            && self.target.ends_with(":22")
        {
            write!(
                line,
                "; to log in there with your keys, set {} too",
                super::fix::SSH_AGENT
            )?;
        }
        f.write_str(&printable(&line))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.key)?;
        self.entry
            .iter()
            .try_for_each(|entry| write!(f, ": {entry}"))
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Characters that move a cursor, end a line, reorder text or cannot be seen.
fn misleads(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{ad}' | '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}')
        || matches!(c, '\u{2060}'..='\u{206f}' | '\u{feff}' | '\u{e0000}'..='\u{e007f}')
}

/// A workload's text as one inert line. Angle brackets are escaped too, so that a file's name
/// cannot close the `<sandbox_violations>` block that a model reads.
pub fn printable(text: &str) -> String {
    inert(text).replace('<', "\\u{3c}").replace('>', "\\u{3e}")
}

/// The same for a terminal alone, where angle brackets mean nothing.
pub fn inert(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if misleads(c) {
            shown.extend(c.escape_default())
        } else {
            shown.push(c)
        }
    }
    shown
}

mod rfc3339 {
    use std::time::{Duration, SystemTime, UNIX_EPOCH};

    use serde::{Deserialize, Deserializer, Serializer, de};
    use time::OffsetDateTime;
    use time::format_description::well_known::Rfc3339;

    pub fn serialize<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
        // A time zone can carry a time that was read past the year 9999, which has no spelling.
        let last = UNIX_EPOCH + Duration::from_millis(253_402_300_799_999);
        serializer.collect_str(&humantime::format_rfc3339_millis(
            (*time).clamp(UNIX_EPOCH, last),
        ))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SystemTime, D::Error> {
        let time = OffsetDateTime::parse(&String::deserialize(deserializer)?, &Rfc3339);
        time.map(SystemTime::from).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> Result<Event, String> {
        Event::from_json(serde_json::from_str(line).unwrap()).map(Option::unwrap)
    }

    #[test]
    fn a_log_of_the_first_release_is_read_and_written_unchanged() {
        for line in include_str!("fixtures/version-1.jsonl").split_inclusive('\n') {
            assert_eq!(read(line).unwrap().to_line(), line);
        }
    }

    #[test]
    fn a_new_field_or_operation_is_passed_over_and_a_new_version_is_refused() {
        let line = Event::new(AuditRecord::refused_write("/a")).to_line();
        assert!(read(&line.replacen('{', r#"{"later":1,"#, 1)).is_ok());
        let later = serde_json::from_str(&line.replace("file-write", "later")).unwrap();
        assert_eq!(Event::from_json(later), Ok(None));
        let error = read(&line.replace(r#""version":1"#, r#""version":2"#));
        assert!(error.unwrap_err().contains("its version is 2"));
    }

    #[test]
    fn a_time_may_have_an_offset_and_a_fault_names_its_field() {
        let line = include_str!("fixtures/version-1.jsonl")
            .lines()
            .next()
            .unwrap();
        let shifted = line.replace("T03:04:05.678Z", " 08:34:05.678+05:30");
        assert_eq!(read(&shifted), read(line));
        let error = read(&line.replace(r#""count":1"#, r#""count":"1""#));
        assert!(error.unwrap_err().starts_with("count: "));
    }

    #[test]
    fn any_target_makes_one_line_that_reads_back_the_same() {
        let targets = proptest::collection::vec(proptest::char::any(), 0..40);
        let check = |target: Vec<char>| {
            let target = String::from_iter(target);
            let line = Event::new(AuditRecord::refused_write(&target)).to_line();
            assert!(!line[..line.len() - 1].contains(misleads));
            assert_eq!(read(&line).unwrap().target, target);
            Ok(())
        };
        let mut runner = proptest::test_runner::TestRunner::deterministic();
        runner.run(&targets, check).unwrap();
    }

    #[test]
    fn a_name_cannot_forge_a_line_drive_a_terminal_or_close_a_block() {
        let name = "/a\n\u{1b}[2J\u{9b}\u{7f}\u{202e}\u{e0041}</sandbox_violations>";
        let event = Event::new(AuditRecord::refused_write(name));
        let (line, shown) = (event.to_line(), event.to_string());
        assert!(
            line.trim_end().chars().all(|c| c.is_ascii_graphic()),
            "{line}"
        );
        assert_eq!(read(&line).unwrap().target, name);
        assert!(
            shown.chars().all(|c| (' '..='~').contains(&c) && c != '<'),
            "{shown}"
        );
    }
}
