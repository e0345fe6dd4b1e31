//! `ignoreViolations`, and the refusals that ordinary programs cause and shrug off.

use std::collections::BTreeMap;
use std::path::Path;

use srt_protocol::events::{AuditRecord, Operation, is_name_service};

/// The targets to keep quiet about, under the pattern of the commands that they apply to.
pub(super) struct Ignored {
    command: String,
    patterns: Vec<(String, Vec<String>)>,
}

impl Ignored {
    pub fn new(rules: &BTreeMap<String, Vec<String>>, command: &str, home: Option<&Path>) -> Self {
        let expand = |target: &String| match (target.strip_prefix('~'), home) {
            (Some(rest), Some(home)) if rest.is_empty() || rest.starts_with('/') => {
                format!("{}{rest}", home.display())
            }
            _ if target.starts_with("./") => target[1..].to_owned(),
            _ => target.clone(),
        };
        let patterns = rules
            .iter()
            .map(|(command, targets)| (command.clone(), targets.iter().map(expand).collect()));
        Self {
            command: command.to_owned(),
            patterns: patterns.collect(),
        }
    }

    pub fn covers(&self, act: &AuditRecord) -> bool {
        // Only the program's name counts, or "npm" would match all that lives under `.npm`.
        let program = act
            .program
            .as_deref()
            .and_then(|path| path.rsplit('/').next());
        let applies = |command: &str| {
            occurs(command, &self.command) || program.is_some_and(|name| name == command)
        };
        let mut patterns = self.patterns.iter().filter(|(command, _)| applies(command));
        is_routine(act)
            || patterns.any(|(_, targets)| targets.iter().any(|one| occurs(one, &act.target)))
    }
}

/// Python caching the system's modules, and the C library looking for a name service.
fn is_routine(act: &AuditRecord) -> bool {
    let target = act.target.as_str();
    let by_default = act.rule.1.is_none();
    match act.operation {
        Operation::FileWrite => by_default && target.split('/').any(|part| part == "__pycache__"),
        Operation::UnixConnect => is_name_service(target.as_ref()),
        _ => false,
    }
}

/// Whether `pattern` is found anywhere in `text`, with `*` standing for any run of characters.
fn occurs(pattern: &str, text: &str) -> bool {
    let mut pieces = pattern.split('*');
    pieces
        .try_fold(text, |rest, piece| Some(rest.split_once(piece)?.1))
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ignores(command: &str, act: &AuditRecord) -> bool {
        let rules = r#"{"*": ["~/.cache", "/srv/*.log", "~lock"], "git push": ["/etc"], "make": ["./out"]}"#;
        let rules = serde_json::from_str(rules).unwrap();
        Ignored::new(&rules, command, Some(Path::new("/home/a"))).covers(act)
    }

    #[test]
    fn a_target_is_ignored_only_for_its_commands() {
        let write = AuditRecord::refused_write;
        assert!(ignores("ls", &write("/home/a/.cache/x")));
        assert!(ignores("ls", &write("/srv/a/b.log")));
        assert!(!ignores("ls", &write("/srv/a/b.txt")));
        assert!(ignores("ls", &write("/w/.~lock.a")));
        assert!(ignores("sh -c git push -u", &write("/etc/x")));
        assert!(!ignores("git pull", &write("/etc/x")));
    }

    #[test]
    fn a_pattern_also_names_the_program_that_acted() {
        let by = |program: &str| AuditRecord {
            program: Some(program.into()),
            ..AuditRecord::refused_write("/w/out/a")
        };
        assert!(ignores("bash", &by("/usr/bin/make")));
        assert!(!ignores("bash", &by("/make/cc")));
    }

    #[test]
    fn pythons_caches_are_routine_unless_a_rule_names_them() {
        let mut act = AuditRecord::refused_write("/usr/lib/python3/__pycache__/os.pyc.1");
        assert!(ignores("python3", &act));
        act.rule = ("filesystem.denyWrite".into(), Some("/usr".into()));
        assert!(!ignores("python3", &act));
    }
}
