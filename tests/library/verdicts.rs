//! `may_read` and `may_write` say what a command then finds.

use serde_json::json;

use crate::{builder, own_scene};

const TREE: &str =
    "git init -q; git config core.hooksPath .husky/_; git config include.path ../more
    mkdir -p .husky/_ a/b dotfiles; git init -q a; git -C a config core.hooksPath ../own; mkdir own
    touch .husky/pre-commit more x z.key a/b/x a/b/value dotfiles/rc own/pre-push
    ln -s dotfiles/rc .bashrc; ln -s a/b/value .env; ln -s a/b link";
const PATHS: &str = "x z.key more .husky/pre-commit own/pre-push dotfiles/rc .bashrc .env a/b/value \
    link/x a/.git/config .git/HEAD ../settings.json";

#[test]
fn each_answer_is_what_a_command_finds() {
    let (scene, mut seen) = (own_scene(), [[0; 2]; 2]);
    for files in [
        json!({"allowWrite": ["."]}),
        json!({"allowWrite": ["."], "denyRead": ["**/.env"], "denyWrite": ["**/*.key"]}),
        json!({"allowWrite": ["."], "denyRead": ["a"], "allowRead": ["a/b/x"], "unprotect": [".git/hooks"]}),
        json!({"allowWrite": ["a"], "denyRead": ["link"]}),
    ] {
        scene.start_over(TREE);
        let settings = json!({"filesystem": files});
        let sandbox = builder(&scene, settings).build().unwrap();
        for path in PATHS.split_whitespace() {
            let questions = [
                (sandbox.may_read(path), r#"cat "$0""#),
                (sandbox.may_write(path), r#"echo >> "$0""#),
            ];
            for ((told, act), seen) in questions.into_iter().zip(&mut seen) {
                let done = sandbox
                    .command("sh")
                    .args(["-c", act, path])
                    .output()
                    .unwrap();
                assert_eq!(
                    told.allowed,
                    done.status.success(),
                    "{files}: {act} {path}: {told:?}"
                );
                seen[usize::from(told.allowed)] += 1;
            }
        }
    }
    assert!(
        seen.as_flattened().iter().all(|count| *count > 2),
        "{seen:?}"
    );
}
