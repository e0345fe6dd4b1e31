//! What a nested repository, a `.git` file or a submodule leads to is guarded, and at once.

use integration::{Talk, each_user};
use serde_json::json;

use crate::git::REPOSITORY;

#[test]
fn a_nested_repositorys_targets_are_guarded_before_it_is_touched() {
    each_user(|scene| {
        let setup = "git init -q a/b; git -C a/b config core.hooksPath ../../own
            git -C a/b config include.path ../../../more; ln -s ../../../../check a/b/.git/hooks/pre-push
            git init -q --bare c/d; git -C c/d config core.hooksPath $PWD/served; ln -s ../editor c/.vscode";
        scene.refuses(
            setup,
            "mkdir own\n touch more\n touch check\n mkdir served\n mkdir editor",
        );
        scene.allows(setup, "mkdir other");
        let deep = "git init -q a/b/c/d; git -C a/b/c/d config core.hooksPath $PWD/own";
        scene.set(json!({"filesystem": {"allowWrite": ["."]}, "mandatoryDenySearchDepth": 5}));
        scene.refuses(deep, "mkdir own");
    });
}

#[test]
fn a_nested_repositorys_hidden_config_is_followed() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["."], "denyRead": ["~", "**/.git/config", "e/.git"]}}));
        let setup = "git init -q a/b/c/d; git -C a/b/c/d config include.path ~/link; ln -s more ~/link
            git config -f ~/more core.hooksPath own; git init -q e; git -C e config core.hooksPath own";
        scene.refuses(setup, "mkdir a/b/c/d/own\n mkdir e/own\n cat e/.git/config\n cat /proc/1/fd/*$HOME/more || cat ~/more");
        scene.allows(setup, "mkdir a/b/c/d/other e/other");
    });
}

#[test]
fn a_change_by_the_host_holds_from_the_next_call() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["."], "denyRead": ["~"]}}));
        scene.start_over(
            "git init -q; git config include.path ../more; touch more; mkdir -p a/b/c/d",
        );
        let script = "while read -r path; do mkdir $path 2>&- && rmdir $path; echo $?; done";
        let mut talk = Talk::start(scene.srt().args(["sh", "-c", script]));
        for (change, path) in [
            ("git config core.hooksPath one", "one"),
            ("echo '[core] hooksPath = two' >> more", "two"),
            ("ln -s ../../three .git/hooks/pre-commit", "three"),
            ("git config --global core.hooksPath $PWD/four", "four"),
            (
                "git init -q x/y; git -C x/y config core.hooksPath ../../five",
                "five",
            ),
            (
                "cd a/b/c/d; git init -q; git config core.hooksPath six",
                "a/b/c/d/six",
            ),
            ("ln -s seven .vscode", "seven"),
            (
                "mv x/y x/z; git -C x/z config core.hooksPath ../../eight",
                "eight",
            ),
        ] {
            assert_eq!(talk.say(path).hear(), "0", "before {change}");
            scene.outside(change).ok();
            assert_eq!(talk.say(path).hear(), "1", "after {change}");
        }
        scene.outside("git config --unset core.hooksPath").ok();
        assert_eq!(talk.say("one").hear(), "0");
        talk.hang_up();
    });
}

#[test]
fn a_git_file_cannot_be_led_elsewhere_later() {
    each_user(|scene| {
        let setup = "git init -q old; git -C old config core.hooksPath own";
        let plant = |folder: &str, target: &str| {
            format!("mkdir -p {folder}/own && echo 'gitdir: {target}' > p && mv p {folder}/.git")
        };
        let (near, deep) = (
            plant("s", "../g/.git"),
            plant("a/b/c/s", "../../../../g/.git"),
        );
        let acts = [
            format!("{near} && ln -s old g"),
            format!("{deep} && ln -s old g"),
            format!("{near} && ln -s /proc/1/root/dev/srt/tmp g"),
            format!("{near} && mv old g"),
            format!("{near} && mkdir t && ln -s ../old/.git t/.git && mv t g"),
            format!("{deep} && mv a z && ln -s old g"),
            format!("{} && ln -s old/.git t", plant("s", "../t/../.git")),
            format!("{} && mv a/b/c/s s", plant("a/b/c/s", "../old/.git")),
            format!(
                "{} && ln -s ../old t/g && mv t/s s",
                plant("t/s", "../old/.git")
            ),
            plant("s", "../old/.git/worktrees/later"),
            plant("s", "/proc/self/cwd/../../..'$PWD'/g"),
        ];
        scene.refuses(setup, &acts.join("\n"));
        scene.allows(
            setup,
            &format!("{near} && rm s/.git && ln -s old g\n {near} && mv s t"),
        );
        scene.refuses(&format!("{setup}; {near}"), "ln -s old g");
    });
}

#[test]
fn nothing_can_wait_for_a_submodule_whatever_its_name() {
    each_user(|scene| {
        for name in ["logs", "a/objects/b", "lfs/a"] {
            scene.refuses(
                &format!("git init -q; mkdir -p .git/modules/{name}/hooks"),
                &format!(
                    "echo x > .git/modules/{name}/hooks/post-checkout
                     echo '[core] pager = x' > .git/modules/{name}/config"
                ),
            );
        }
        scene.refuses(
            "git init -q; git init -q --bare .git/modules/a",
            "cd .git/modules/a && mkdir -p logs/hooks && echo x > logs/hooks/post-checkout && rm HEAD
            cd .git/modules/a && echo '[core] pager = x' > refs/config && mv objects gone
            cd .git/modules/a && ln -s ../../../x logs && rm HEAD
            cd .git/modules/a && exec 3> refs/config && rm HEAD && echo '[core] pager = x' >&3 && grep -q pager refs/config
            ln -s testing .git/modules/tables0
            ln -s ../../../x .git/modules/a/t123456",
        );
    });
}

#[test]
fn a_submodule_keeps_its_symlinks_and_may_have_any_name() {
    each_user(|scene| {
        scene.start_over(&format!(
            "git config --global protocol.file.allow always
             (mkdir ~/lib; cd ~/lib; ln -s a link; {REPOSITORY}; git add link; git commit -qm link)
             mkdir ~/app; cd ~/app; {REPOSITORY}
             for name in lib logs deps/objects; do git submodule -q add ~/lib $name; done; git commit -qm lib"
        ));
        let script = "set -ex; git clone -q --recursive ~/app app; cd app
            for name in lib logs deps/objects; do test -L $name/link; done
            test -z \"$(git -C lib config core.symlinks; git status -s)\"
            git -C lib branch x/config; git -C lib branch hooks/pre-commit
            cd ..; mv app moved; git -C moved/lib status -s; rm -rf moved";
        scene.inside(script).ok();
    });
}
