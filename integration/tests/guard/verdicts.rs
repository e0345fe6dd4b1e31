//! `explain` says what the guard does, on seeded random trees, settings and paths.

use integration::{Run, Scene, each_user};
use serde_json::{Value, json};

/// Folders that may hold a repository, and names to try in them.
const FOLDERS: [&str; 5] = [".", ".", "a", "a/b", "c/d/e"];
const NAMES: [&str; 20] = [
    "x",
    "x",
    "y/x",
    "own/pre-commit",
    "more",
    "check",
    "link",
    "link/x",
    "z.key",
    ".bashrc",
    ".vscode/tasks.json",
    ".husky/pre-commit",
    ".git/config",
    ".git/index",
    ".git/hooks/pre-push",
    ".git/hooks/a.sample",
    ".git/modules/logs/hooks/pre-push",
    "~/x",
    "~/more",
    "~/.gitconfig",
];
/// What the host has done in a folder. `@` is a random place.
const FEATURES: [&str; 12] = [
    "git init -q; git config core.hooksPath own",
    "git init -q; git config core.hooksPath @/y",
    "git init -q; git config core.hooksPath .husky/_; mkdir -p .husky/_",
    "git init -q; git config include.path @/more; echo '[core] hooksPath = own' > @/more",
    "git init -q; ln -s @/check .git/hooks/pre-push",
    "git config --global core.hooksPath own",
    "ln -s @/x .bashrc",
    "mkdir -p @/y; ln -s @/y .vscode",
    "mkdir .vscode; ln -s @/check .vscode/tasks.json",
    "mkdir -p @/y; ln -s @/y link",
    "touch @/x; ln -s @/x z.key",
    "mkdir -p y; touch x y/x z.key .bashrc more",
];

struct Dice(u64);

impl Dice {
    fn pick<'a>(&mut self, from: &[&'a str]) -> &'a str {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        from[usize::try_from(self.0 >> 33).unwrap() % from.len()]
    }

    fn tree(&mut self) -> String {
        let features = (0..6).map(|_| {
            let place = self.pick(&["$PWD", "$PWD", "$top", "$top/a", "$HOME"]);
            let feature = self.pick(&FEATURES).replace('@', place);
            format!("(cd {}; {feature}) || :\n", self.pick(&FOLDERS))
        });
        format!(
            "top=$PWD; mkdir -p a/b c/d/e; touch a/x a/b/x c/d/e/x ~/x\n{}",
            String::from_iter(features)
        )
    }

    fn settings(&mut self) -> Value {
        let mut list =
            |from: &[&str]| Vec::from_iter(self.pick(from).split_whitespace().map(str::to_owned));
        json!({"filesystem": {
            "allowWrite": list(&[".", ".", ". ~", "a c/d ~"]),
            "denyWrite": list(&["", "", "**/*.key", "a/y"]),
            "denyRead": list(&["", "~", "a/b", "c/d/e", "a"]),
            "allowRead": list(&["", "", "a/b"]),
            "unprotect": list(&["", "", "", ".git/hooks", ".git/config .vscode"]),
        }})
    }

    fn path(&mut self, scene: &Scene) -> String {
        let name = self.pick(&NAMES);
        match name.strip_prefix('~') {
            Some(rest) => format!("{}{rest}", scene.home.display()),
            None => format!("{}/{name}", self.pick(&FOLDERS)),
        }
    }
}

#[test]
fn explain_says_what_a_read_or_a_write_does_inside() {
    let write = r#"at=$(realpath -m "$0") && mkdir -p "${at%/*}" && echo '# x' >> "$0""#;
    let seed = std::cell::Cell::new(1);
    each_user(|scene| {
        let mut dice = Dice(seed.replace(2));
        let mut seen = [[0; 2]; 2];
        for _ in 0..14 {
            let (tree, settings) = (dice.tree(), dice.settings());
            scene.set(settings.clone()).start_over(&tree);
            for _ in 0..14 {
                let path = dice.path(scene);
                let acts = [("read", r#"cat "$0""#), ("write", write)];
                for ((verb, act), seen) in acts.into_iter().zip(&mut seen) {
                    let at = scene.work.join(&path);
                    let is_blocked = at.ancestors().skip(1).any(|above| above.is_file());
                    if at.is_dir() || is_blocked || (verb == "read" && !at.is_file()) {
                        continue;
                    }
                    let mut explain = scene.runtime();
                    let told = explain
                        .args(["explain", "-s", "../settings.json", verb, &path])
                        .run();
                    let done = scene.srt().args(["sh", "-c", act, &path]).run();
                    let is_allowed = told.code == Some(0);
                    assert!(
                        told.code <= Some(1)
                            && done.code < Some(125)
                            && is_allowed == (done.code == Some(0)),
                        "{tree}\n{settings}\n{told:#?}\n{done:#?}"
                    );
                    seen[usize::from(is_allowed)] += 1;
                }
            }
        }
        assert!(
            seen.as_flattened().iter().all(|count| *count > 1),
            "{seen:?}"
        );
    });
}
