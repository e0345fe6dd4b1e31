//! Telling a tool that is in the middle of its work from a plain command, which is better served by
//! an error. A held change is safe whoever makes it, so a name is proof enough.

use crate::request::Request;

/// Version control, and what installs hooks for it. Any `git-NAME` counts too.
const TOOLS: &str = "git jj hg sl gh glab dvc husky lefthook pre-commit pre_commit prek hk overcommit \
    simple-git-hooks cog talisman ggshield nbstripout build-script-build";
/// These name their script or module in an early argument.
const INTERPRETERS: [&str; 8] = [
    "node", "bun", "deno", "python", "ruby", "perl", "sh", "bash",
];
/// The scripts that package managers run by themselves.
const LIFECYCLE: [&str; 5] = [
    "preinstall",
    "install",
    "postinstall",
    "prepare",
    "postprepare",
];
const MAX_ANCESTORS: usize = 16;

fn file_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

fn is_tool(line: &[&str]) -> bool {
    let program = line.first().map_or("", |word| file_name(word));
    if program == "git" {
        // These two change nothing but the config, so refusing them leaves no work half done.
        let is_value = |at: usize| ["-c", "-C", "--git-dir", "--work-tree"].contains(&line[at - 1]);
        let verb = (1..line.len()).find(|at| !line[*at].starts_with('-') && !is_value(*at));
        return !verb.is_some_and(|at| ["config", "remote"].contains(&line[at]));
    }
    let is_interpreted = INTERPRETERS
        .contains(&program.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.'))
        && line.get(1) != Some(&"-c");
    let mut names = line
        .iter()
        .take(if is_interpreted { 3 } else { 1 })
        .map(|word| file_name(word));
    names.any(|name| name.starts_with("git-") || TOOLS.split(' ').any(|tool| tool == name))
}

impl Request<'_> {
    pub(super) fn is_tools_work(&self) -> bool {
        let read = |process: u32, name: &str| {
            self.state
                .procfs
                .read(&format!("{process}/{name}"))
                .unwrap_or_default()
        };
        let parent = |process: &u32| {
            read(*process, "status")
                .lines()
                .find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
        };
        let ancestors = std::iter::successors(Some(self.caller.number), parent)
            .take_while(|process| *process != 0 && process.to_string() != self.state.procfs.own);
        ancestors.take(MAX_ANCESTORS).any(|process| {
            is_tool(&Vec::from_iter(
                read(process, "cmdline").split_terminator('\0'),
            ))
        }) || read(self.caller.number, "environ")
            .split('\0')
            .any(|variable| {
                variable
                    .strip_prefix("npm_lifecycle_event=")
                    .is_some_and(|script| LIFECYCLE.contains(&script))
            })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_tool_is_known_by_its_program_or_its_script() {
        let is_tool = |line: &str| super::is_tool(&Vec::from_iter(line.split(' ')));
        for line in [
            "/usr/bin/git -c a=b switch config",
            "git-lfs install",
            "python3.12 -m pre_commit",
            "node node_modules/.bin/husky",
        ] {
            assert!(is_tool(line), "{line}");
        }
        for line in [
            "git -C x config a b",
            "touch git",
            "sh -c git",
            "python3 x.py",
            "",
        ] {
            assert!(!is_tool(line), "{line}");
        }
    }
}
