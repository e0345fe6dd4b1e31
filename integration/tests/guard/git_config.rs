//! git's configuration is found and read as git does, and no edit makes git discard anything.

use integration::{Run, Scene, each_user};
use serde_json::json;

use crate::git::REPOSITORY;

/// With `variables` exported, the host's git takes `own` for its hooks, and the sandbox keeps it.
#[track_caller]
fn guards_own(scene: &Scene, setup: &str, variables: &str) {
    scene.start_over(&format!("git init -q; {setup}"));
    let run = |script: &str| scene.outside(&format!("export A=1 {variables}; {script}"));
    let hooks = run("realpath -m \"$(git rev-parse --git-path hooks)\"");
    assert_eq!(hooks.ok(), scene.work.join("own").to_str().unwrap());
    run("srt -s ../settings.json mkdir other").ok();
    run("srt -s ../settings.json mkdir own")
        .fails()
        .says("git hooks");
    run("srt-runtime explain -s ../settings.json write own/pre-commit").exits(1);
}

#[test]
fn a_config_is_read_whatever_git_accepts_in_it() {
    each_user(|scene| {
        let hooks = "git config core.hooksPath own";
        for setup in [
            format!(
                "git config branch.{}.remote origin; {hooks}",
                "b".repeat(600)
            ),
            format!(
                "seq -f '[branch \"%g\"] description = {}' 12000 >> .git/config; {hooks}",
                "d".repeat(90)
            ),
        ] {
            guards_own(scene, &setup, "");
            scene.inside("git config user.name someone").ok();
            scene.inside("git config core.pager x").fails();
        }
        for text in [
            r"printf '# \0\n[core]\nhooksPath = own\0more\n'",
            r#"printf '[core "hookspath\0"]\nx = own\n'"#,
            r"printf '[a]\nb = '; head -c 5M /dev/zero | tr '\0' c; printf '\n[core]\nhooksPath = own\n'",
        ] {
            guards_own(scene, &format!("({text}) >> .git/config"), "");
        }
    });
}

#[test]
fn a_malformed_or_huge_config_never_counts_as_empty() {
    each_user(|scene| {
        for text in [
            r"[core]\nhooksPath = own\n=",
            r#"a = "\n[core]\nhooksPath = own"#,
            r"[core\nhooksPath = own",
        ] {
            let setup = format!("git init -q; printf '{text}' >> .git/config");
            scene.refuses(&setup, "mkdir own");
            scene.allows(&setup, "mkdir other");
        }
        scene.start_over("git init -q; truncate -s 65M .git/config");
        scene.inside("mkdir own").fails().says("64 MiB");
    });
}

#[test]
fn configs_are_found_where_git_finds_them() {
    each_user(|scene| {
        let file = |path: &str| {
            format!("mkdir -p $(dirname {path}); git config -f {path} core.hooksPath own")
        };
        for (path, variables) in [
            ("xdg/git/config", "XDG_CONFIG_HOME=$PWD/xdg"),
            ("global", "GIT_CONFIG_GLOBAL=$PWD/global"),
            (
                "system",
                "GIT_CONFIG_NOSYSTEM=0 GIT_CONFIG_SYSTEM=$PWD/system",
            ),
            (
                "more",
                "GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=Include.Path GIT_CONFIG_VALUE_0=$PWD/more",
            ),
        ] {
            guards_own(scene, &file(path), variables);
            let write = format!("{variables} srt -s ../settings.json sh -c 'echo >> {path}'");
            scene.outside(&write).fails().says("git config");
            scene.inside(&format!("echo >> {path}")).ok();
        }
        for parameters in [
            "'a.b'='it'\\''s' 'core.hooksPath'='own'",
            "'core.hookspath=own'",
        ] {
            guards_own(
                scene,
                "",
                &format!("GIT_CONFIG_PARAMETERS=\"{parameters}\""),
            );
        }
        for start in ["~root/..", "%(prefix)/../../../../../../../.."] {
            guards_own(
                scene,
                &format!("git config core.hooksPath '{start}'$PWD/own"),
                "",
            );
        }
        guards_own(
            scene,
            "git init -q --bare ~/dots; git -C ~/dots config core.hooksPath own",
            "GIT_DIR=$HOME/dots GIT_WORK_TREE=$PWD",
        );
        scene.refuses(
            "git config --global init.templateDir $PWD/template",
            "mkdir template",
        );
    });
}

#[test]
fn a_git_under_another_prefix_has_its_system_config_guarded() {
    each_user(|scene| {
        scene.start_over(
            "git init -q; mkdir -p env/bin env/etc; ln -s $(command -v git) env/bin
             git config -f env/etc/gitconfig core.hooksPath own",
        );
        for act in ["mkdir own", "echo >> env/etc/gitconfig"] {
            let path = format!("{}/env/bin:/usr/bin:/bin", scene.work.display());
            scene
                .srt()
                .env("PATH", path)
                .args(["sh", "-c", act])
                .run()
                .fails();
            scene.inside(act).ok();
        }
    });
}

#[test]
fn no_key_that_discards_work_can_be_planted() {
    each_user(|scene| {
        scene.refuses(
            "git init -q; git remote add origin ~/a; git remote add --mirror=push backup ~/b
             git config remote.origin.prune false; git config gc.auto 0",
            "git config remote.origin.mirror true
            git config remote.origin.push +refs/heads/main
            git config remote.origin.push :refs/heads/main
            git config remote.origin.push $(printf %040d 0):refs/heads/main
            git config remote.origin.fetch '+refs/heads/*:refs/heads/*'
            git config --add remote.origin.fetch 'refs/tags/*:refs/tags/*'
            git config --add remote.origin.prune true
            git config --unset remote.origin.prune
            git config fetch.pruneTags true
            git config --unset gc.auto
            git config core.logAllRefUpdates false
            git config core.sharedRepository 0666
            git config receive.denyCurrentBranch updateInstead
            git config submodule.recurse true
            git remote set-url backup ~/a
            git config remote.pushDefault backup
            git init -q n && git -C n remote add --mirror=push origin ~/a
            git init -q --bare n && git -C n remote add --mirror=push origin ~/a && git -C n config core.bare false",
        );
    });
}

#[test]
fn each_kind_of_clone_and_remote_still_works() {
    each_user(|scene| {
        scene.start_over(&format!(
            "(mkdir ~/app; cd ~/app; {REPOSITORY}; git tag v1); git clone -q ~/app .
             git remote add --mirror=push backup ~/b; git config remote.backup.prune false"
        ));
        let script = "set -ex
            git clone -q --mirror ~/app mirror; git -C mirror fetch -q; cp -r mirror copy; mv copy moved
            git clone -q --bare ~/app bare; git -C bare worktree add -q ../linked
            git clone -q --depth 1 -b v1 file://$HOME/app tag; git clone -q -c fetch.prune=true ~/app pruning
            git init -q --shared shared
            git remote add -t main other bare; git push -q -u other main; git remote rename other renamed
            git config remote.renamed.push HEAD:refs/for/main; git config gc.auto 0; git config commit.gpgSign false
            git remote remove renamed; git remote remove backup; git init -q";
        scene.inside(script).ok();
        assert_eq!(
            scene
                .outside("git -C mirror config remote.origin.mirror")
                .ok(),
            "true"
        );
        scene.set(json!({"filesystem": {"allowWrite": ["."], "allowGitConfig": true}}));
        scene.inside("git config remote.origin.mirror true").ok();
    });
}
