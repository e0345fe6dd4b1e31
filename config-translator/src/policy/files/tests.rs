use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;

/// A scratch tree with `home/` and, as the working directory, `work/`.
struct Tree(PathBuf, #[expect(dead_code)] TempDir);

impl Tree {
    fn new(files: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        let tree = Self(folder.path().canonicalize().unwrap(), folder);
        for file in files.iter().chain(&["home/.keep", "work/.keep"]) {
            fs::create_dir_all(tree.at(file).parent().unwrap()).unwrap();
            fs::write(tree.at(file), "").unwrap();
        }
        tree
    }

    fn at(&self, path: &str) -> PathBuf {
        self.0.join(path)
    }

    fn layers(&self, layers: &[Value]) -> Result<FilePolicy, Error> {
        let settings = |files| serde_json::from_value(json!({"filesystem": files})).unwrap();
        let layers: Vec<Settings> = layers.iter().map(settings).collect();
        FilePolicy::new(
            &layers,
            &Context::new(self.at("work"), Some(self.at("home"))),
            false,
        )
    }

    fn policy(&self, files: Value) -> FilePolicy {
        self.layers(&[files]).unwrap()
    }

    #[track_caller]
    fn check(&self, judge: impl Fn(&Path) -> Verdict, allowed: &str, refused: &str) {
        for (paths, expected) in [(allowed, true), (refused, false)] {
            for path in paths.split_whitespace() {
                let verdict = judge(&self.at(path));
                assert_eq!(verdict.allowed, expected, "{path}: {}", verdict.rule);
            }
        }
    }
}

#[test]
fn the_more_specific_read_rule_wins() {
    let tree = Tree::new(&[
        "home/pub/a.pem",
        "home/pub/b.pem",
        "home/c.txt",
        "home/d.txt",
    ]);
    let mut policy = tree.policy(json!({
        "denyRead": ["~", "~/pub/secret", "~/pub/*.pem", "~/c.txt"],
        "allowRead": ["~/pub", "~/pub/b.pem", "~/*.txt"],
        "allowWrite": ["~/cache"],
    }));
    for _ in ["as written", "expanded"] {
        let allowed = "work/a home/pub/x home/pub/b.pem home/d.txt home/cache/x homely";
        let refused = "home home/x home/pub/secret/x home/pub/a.pem home/c.txt";
        tree.check(|path| policy.may_read(path), allowed, refused);
        policy.expand_reads().unwrap();
    }
}

#[test]
fn a_write_needs_a_grant_and_no_denial() {
    let tree = Tree::new(&[]);
    let policy = tree.policy(json!({
        "allowWrite": [".", "~/logs/*/*.log", "locked/open"],
        "denyWrite": ["locked", "**/*.key"],
        "denyRead": ["hidden"],
    }));
    let allowed = "work/a work/lockedin home/logs/a/b.log";
    let refused = "home/a home/logs/a/b work/locked/open/a work/a/b/c.key work/hidden/a";
    tree.check(|path| policy.may_write(path), allowed, refused);
    assert!(
        policy.may_create_parent(&tree.at("home/logs/a"))
            && !policy.may_create_parent(&tree.at("home/other"))
    );
    assert!(
        policy
            .denial_ignoring_case(&tree.at("work/LOCKED/a"))
            .is_some()
    );
}

#[test]
fn nothing_but_the_temporary_folder_is_writable_by_default() {
    let tree = Tree::new(&[]);
    let policy = tree.policy(json!({"allowWrite": []}));
    tree.check(
        |path| policy.may_write(path),
        "/dev/srt/tmp/.git/hooks/a /tmp/absent-name",
        "work/a /dev/srt/srt",
    );
    assert!(
        !FilePolicy::default()
            .may_write(Path::new("/dev/srt/tmp/a"))
            .allowed
    );
}

#[test]
fn names_are_protected_at_the_top_and_if_old_within_the_depth() {
    let old = "work/a/.bashrc work/a/b/.bashrc work/a/.vscode/x work/a/.claude/settings.json";
    let deep = "work/a/b/c/.bashrc work/a/b/.vscode/x work/node_modules/.bashrc";
    let tree = Tree::new(&format!("{old} {deep}").split(' ').collect::<Vec<_>>());
    let policy = tree.policy(
        json!({"allowWrite": [".", "~"], "unprotect": [".idea", ".claude/settings.local.json"]}),
    );
    let free = "work/new/.bashrc work/.idea/x work/.claude/notes work/.claude/settings.local.json work/.git/hooks/a.sample";
    let top = "work/.bashrc work/.BashRC work/.ba\u{17f}hrc home/.zshrc work/.claude/commands/a work/.claude/settings.json";
    let git = "work/.git/config work/a/b/c/d/.git/hooks/pre-commit";
    tree.check(
        |path| policy.may_write(path),
        &format!("{free} {deep}"),
        &format!("{top} {old} {git}"),
    );
    let error = tree
        .layers(&[json!({"unprotect": [".vscod"]})])
        .unwrap_err();
    assert!(error.to_string().contains(".vscode"), "{error}");
}

#[test]
fn a_denial_follows_its_symlinks_and_pins_them() {
    let tree = Tree::new(&["work/real/secret"]);
    symlink("real", tree.at("work/link")).unwrap();
    let policy =
        tree.policy(json!({"allowWrite": ["."], "denyWrite": ["link/secret", "absent/x"]}));
    tree.check(
        |path| policy.may_write(path),
        "work/real/other work/absent",
        "work/real/secret work/link",
    );
    assert!(policy.rule_through(&tree.at("work/absent")).is_some());
    assert!(policy.rule_through(&tree.at("work/other")).is_none());
}

#[test]
fn a_grant_does_not_follow_a_symlink_that_a_command_could_have_planted() {
    let tree = Tree::new(&["data/a", "victim/a"]);
    symlink("../victim", tree.at("work/build")).unwrap();
    symlink("../data", tree.at("home/cache")).unwrap();
    let policy = tree.policy(json!({"allowWrite": ["build", "~/cache"]}));
    tree.check(|path| policy.may_write(path), "data/a", "victim/a");
    assert_eq!(policy.warnings().count(), 1);
}

#[test]
fn brackets_mean_themselves_where_such_a_folder_exists() {
    let tree = Tree::new(&["work/[id]/a.key"]);
    let policy = tree.policy(
        json!({"allowWrite": ["."], "denyWrite": ["[id]/*.key", {"path": "*", "literal": true}]}),
    );
    tree.check(
        |path| policy.may_write(path),
        "work/[id]/a work/x",
        "work/[id]/a.key work/i/a.key work/*",
    );
}

#[test]
fn a_read_pattern_hides_what_its_symlinks_lead_to() {
    let tree = Tree::new(&["work/a/b/.env", "work/real", "outside/.env", "work/plain"]);
    symlink("real", tree.at("work/.env")).unwrap();
    symlink("../outside", tree.at("work/mounted")).unwrap();
    symlink("..", tree.at("work/a/loop")).unwrap();
    let mut policy = tree.policy(json!({"denyRead": ["**/.env"]}));
    policy.expand_reads().unwrap();
    tree.check(
        |path| policy.may_read(path),
        "work/plain",
        "work/a/b/.env work/real outside/.env",
    );
}

#[test]
fn an_act_must_pass_every_layer() {
    let tree = Tree::new(&[]);
    let policy = tree
        .layers(&[
            json!({"allowWrite": ["a", "b"]}),
            json!({"allowWrite": ["b", "c"]}),
        ])
        .unwrap();
    tree.check(
        |path| policy.may_write(path),
        "work/b/x",
        "work/a/x work/c/x",
    );
}

#[test]
fn a_top_is_one_in_any_letter_case() {
    let tree = Tree::new(&[]);
    let policy = tree.policy(json!({"allowWrite": [".."]}));
    assert!(policy.may_write(&tree.at("WORK/notes")).allowed);
    assert!(!policy.may_write(&tree.at("WORK/.bashrc")).allowed);
    assert!(policy.may_write(&tree.at("other/.bashrc")).allowed);
}

#[test]
fn each_listed_name_holds_in_its_scope_until_it_is_lifted() {
    let tree = Tree::new(&[]);
    let strict = tree.policy(json!({"allowWrite": [".", "~"]}));
    for name in protected_names() {
        let path = name.path().replace('*', "x");
        let [home, work] = ["home", "work"].map(|top| tree.at(top).join(&path));
        assert_eq!(
            strict.may_write(&home).rule,
            Rule::entry(PROTECTED_NAME, name.text)
        );
        assert_eq!(strict.may_write(&work).allowed, name.is_home(), "{name:?}");
        let lifted = tree.policy(json!({"allowWrite": ["~"], "unprotect": [name.text]}));
        assert!(lifted.may_write(&home).allowed, "{name:?}");
    }
}

#[test]
fn unprotect_takes_a_folder_of_names_or_the_home_folder_alone() {
    let tree = Tree::new(&[]);
    let policy =
        tree.policy(json!({"allowWrite": [".", "~"], "unprotect": [".codex", "~/.claude/skills"]}));
    tree.check(
        |path| policy.may_write(path),
        "work/.codex/config.toml home/.codex/plugins/a home/.claude/skills/a",
        "work/.claude/skills/a home/.claude/hooks/a",
    );
    for wrong in ["", "~", ".cla", ".vscode/tasks.json", "~/.git/hooks"] {
        let error = tree.layers(&[json!({"unprotect": [wrong]})]).unwrap_err();
        assert!(error.to_string().len() < 160, "{error}");
    }
}

#[test]
fn without_a_guard_the_names_beyond_a_symlink_become_denied_paths() {
    let tree = Tree::new(&["work/config/fish/config.fish", "work/.kiro/hooks/a"]);
    symlink("../work/config", tree.at("home/.config")).unwrap();
    let mut policy = tree.policy(json!({"allowWrite": ["."]}));
    policy.expand_writes().unwrap();
    let is_denied = |path| policy.layers()[0].deny_write.covering(&tree.at(path));
    assert!(is_denied("work/config/fish").is_some() && is_denied("work/.kiro/hooks").is_some());
    assert!(is_denied("work/config").is_none());
}

/// Settings of every kind, which are tried in pairs.
fn rules() -> [Value; 10] {
    [
        json!({"allowWrite": ["~"]}),
        json!({"allowWrite": ["a/b"]}),
        json!({"denyWrite": ["a/b/x"]}),
        json!({"denyWrite": ["**/*.key", "a/B"]}),
        json!({"denyWrite": ["a/*/x"]}),
        json!({"denyRead": ["a"], "allowRead": ["a/b"]}),
        json!({"denyRead": ["**/.env"]}),
        json!({"denyRead": ["a/b/.env"]}),
        json!({"askWrite": ["a/b/x"]}),
        json!({"unprotect": [".vscode"]}),
    ]
}

#[test]
fn a_folders_verdict_allows_only_what_the_whole_judgement_does() {
    use crate::policy::git::{Host, PathCache};
    use rustix::fs::FileType::{Directory, RegularFile};

    let folders = "work work/a work/a/b work/a/B work/a/b/c work/a/.claude work/a/.vscode work/a/own \
        work/a/.git work/a/.git/hooks work/a/.git/objects work/a/.git/modules/m work/a/b/.config \
        work/bare work/bare/hooks home home/.config home/.config/fish home/c other";
    let names = "x X b z.key .env .env~ .env.swp .git HEAD config hooks own .bashrc settings.json \
        pre-push more linked mise.toml fish config.worktree commondir";
    let tree = Tree::new(&["work/a/b/.env", "work/bare/HEAD", "work/a/.git/HEAD"]);
    let repositories = "work/a/.git/refs work/bare/refs work/bare/objects";
    for folder in folders.split_whitespace().chain(repositories.split(' ')) {
        fs::create_dir_all(tree.at(folder)).unwrap();
    }
    let config = "[core]\nhooksPath = own\n[include]\npath = ../b/c/more\n";
    fs::write(tree.at("work/a/.git/config"), config).unwrap();
    symlink("c/linked", tree.at("work/a/b/.profile")).unwrap();
    let (rules, mut allowed) = (rules(), 0);
    let pairs = (0..rules.len()).flat_map(|one| (0..=one).map(move |other| [one, other]));
    for pair in pairs {
        let mut settings = json!({"allowWrite": ["."]});
        for (key, list) in pair.iter().flat_map(|at| rules[*at].as_object().unwrap()) {
            let entries = settings.as_object_mut().unwrap().entry(key);
            let entries = entries.or_insert(json!([])).as_array_mut().unwrap();
            entries.extend(list.as_array().unwrap().clone());
        }
        let (policy, mut cache) = (tree.policy(settings.clone()), PathCache::default());
        let host = Host::new(&policy);
        for folder in folders.split_whitespace() {
            for name in names.split_whitespace() {
                let path = tree.at(folder).join(name);
                cache.refresh(&host, &path);
                let verdict = cache.folder_verdict(&policy, &path);
                for change in [
                    Change::Make(RegularFile),
                    Change::Make(Directory),
                    Change::Arrive(RegularFile),
                    Change::Arrive(Directory),
                    Change::Attributes(RegularFile),
                    Change::Write,
                    Change::Alias,
                    Change::Remove,
                    Change::Leave,
                ] {
                    if verdict.is_some_and(|folder| folder.allows(&policy, &path, change)) {
                        let whole = (
                            host.judge_by_name(&path, change).allowed,
                            host.judge_on_disk(&cache, &path, change),
                        );
                        assert_eq!(whole, (true, Ok(None)), "{change:?} {path:?} {settings}");
                        allowed += 1;
                    }
                }
            }
        }
    }
    assert!(allowed > 1000, "{allowed}");
}
