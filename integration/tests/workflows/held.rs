//! Tools that change protected files in the middle of their work. They complete, and the host is spared.

use integration::{Scene, Talk, each_user};
use serde_json::json;

use crate::workflow::Workflow;

/// Two branches that differ in protected files of each shape.
const BRANCHES: &str = "git init -qb main; mkdir .vscode; echo one > .vscode/settings.json; echo kept > .vscode/tasks.json
    echo one > .mcp.json; echo a > a; git add -A; git commit -qm one; git switch -qc feat
    echo two > .vscode/settings.json; echo two > .mcp.json; mkdir .idea; echo two > .idea/x; echo two > .ripgreprc
    git add -A; git commit -qm two; git switch -q main";
const STATE: &str = "git status --short; git log --format=%s; grep -r . .vscode .mcp.json | sort";

#[test]
fn git_switches_stashes_rebases_and_resets_across_protected_files() {
    let scene = Workflow::new("git-protected").holds_changes().unstable(&["*/logs/*"])
        .host(BRANCHES)
        .step(&format!("git switch -q feat; {STATE}"))
        .step(&format!("echo b > a; git stash -q; git switch -q main; git stash pop -q; git commit -qam three; {STATE}"))
        .step(&format!("git rebase -q main feat; {STATE}; git reset -q --hard main; {STATE}; git merge -q ORIG_HEAD; {STATE}"))
        .compare()
        .unwrap();
    assert_eq!(
        scene
            .outside("cat .vscode/settings.json .mcp.json; ls -A")
            .ok(),
        "one\none\n.git\n.mcp.json\n.vscode\na"
    );
}

#[test]
fn a_branch_without_the_hosts_protected_files_leaves_git_clean() {
    Workflow::new("git-without").holds_changes().unstable(&["*/logs/*"])
        .host(&format!("{BRANCHES}; git switch -q feat"))
        .step("git switch -q main; git status --short; echo b > a; git add -A; git commit -qm three; git show --format= --name-status")
        .step(&format!("git switch -q feat; {STATE}"))
        .compare();
}

#[test]
fn a_clone_into_the_workspace_and_its_worktrees_and_submodules_complete() {
    let scene = Workflow::new("git-clone").holds_changes().unstable(&["*/logs/*", "*/objects/pack/*"])
        .host(&format!("git config --global protocol.file.allow always; git init -qb main ~/lib; cd ~/lib; ln -s a link; git add -A; git commit -qm lib
            mkdir ~/app; cd ~/app; {BRANCHES}; git submodule -q add file://$HOME/lib lib; git commit -qm lib"))
        .step(&format!("git clone -q --no-hardlinks --recursive ~/app .; test -L lib/link; {STATE}"))
        .step("git worktree add -q wt feat; git clone -q --no-hardlinks . other; git -C wt status --short")
        .step("git worktree remove wt; rm -rf other; git status --short")
        .compare()
        .unwrap();
    assert!(!scene.has(".vscode") && !scene.has(".mcp.json"));
}

#[test]
fn git_lfs_pushes_its_content() {
    let scene = Workflow::new("git-lfs").needs("git-lfs").holds_changes()
// git-lfs sets its keys in any order.
.unstable(&["*/logs/*", "./.git/config"])
        .settings(json!({"filesystem": {"allowWrite": [".", "~/server.git"]}}))
        .host("git init -q --bare -b main ~/server.git")
        .step("git init -qb main; git remote add origin file://$HOME/server.git; git lfs install --local; git lfs track '*.bin'; seq 1000 > a.bin; git add -A; git commit -qm one")
        .step("git push -q -u origin main > /dev/null 2>&1; git lfs ls-files")
        .host("find ~/server.git/lfs/objects -type f -exec cksum {} +; git config branch.main.merge")
        .compare();
    if let Some(scene) = scene {
        assert!(!scene.has(".git/hooks/pre-push") && !scene.read(".git/config").contains("filter"));
    }
}

#[test]
fn hook_managers_install_and_their_hooks_run_inside_alone() {
    let husky = r#"echo '{"scripts": {"prepare": "husky"}}' > package.json; mkdir .husky; echo 'echo hook ran' > .husky/pre-commit"#;
    let pre_commit = "echo 'repos: [{repo: local, hooks: [{id: a, name: hook ran, entry: echo, language: system, always_run: true}]}]' > .pre-commit-config.yaml";
    for (name, setup, install) in [
        ("husky", husky, "npm install --no-audit --silent"),
        ("pre-commit", pre_commit, "pre-commit install"),
    ] {
        let scene = Workflow::new(name)
            .with_tools("npm/node_modules/.bin")
            .needs(name)
            .holds_changes()
            .settings(json!({"presets": ["npm", "pip"]}))
            .variable("npm_config_update_notifier", "false")
            .host(&format!("git init -qb main; {setup}"))
            .step(install)
            .step(&format!(
                "{install}; git add -A; git commit -qm one 2>&1 | grep 'hook ran'"
            ))
            .compare();
        if let Some(scene) = scene {
            assert_eq!(
                scene
                    .outside("git commit -q --allow-empty -m two 2>&1")
                    .ok(),
                ""
            );
        }
    }
}

#[test]
fn jj_makes_a_repository_and_commits() {
    Workflow::new("jj").with_tools("apart/bin").needs("jj").holds_changes().unstable(&["*/.jj", "*/.git"])
        .variable("JJ_USER", "t").variable("JJ_EMAIL", "t@example.test")
        .step("jj --quiet git init x; jj --quiet git init --colocate")
        .step("echo a > a; jj --quiet commit -m one; cd x; echo b > b; jj --quiet commit -m two; jj log --no-graph -T description; git -C .. log --format=%s")
        .compare();
}

fn held(scene: &Scene, words: &str) -> String {
    scene
        .outside(&format!("srt-runtime held {words}"))
        .ok()
        .to_owned()
}

#[test]
fn the_user_is_told_and_can_show_accept_and_discard() {
    each_user(|scene| {
        scene.outside(BRANCHES).ok();
        scene
            .inside("git switch -q feat")
            .exits(0)
            .says(".vscode/settings.json")
            .says("srt-runtime held");
        assert_eq!(
            listed(scene),
            ".idea/x added .mcp.json modified .ripgreprc added .vscode/settings.json modified"
        );
        assert!(held(scene, "show").contains("-one\n+two\n"));
        held(scene, "accept .vscode .idea");
        held(scene, "discard .mcp.json");
        assert_eq!(listed(scene), ".ripgreprc added");
        let look = "cat .vscode/settings.json .idea/x .mcp.json; ls .ripgreprc 2>&- || :";
        assert_eq!(scene.outside(look).ok(), "two\ntwo\none");
        assert_eq!(scene.inside(look).ok(), "two\ntwo\none\n.ripgreprc");
    });
}

#[test]
fn a_plain_command_is_still_refused_and_what_was_not_shown_is_not_accepted() {
    each_user(|scene| {
        scene.outside(BRANCHES).ok();
        scene.inside("git switch -q feat").ok();
        for act in [
            "touch .bashrc",
            "echo x > .mcp.json",
            "echo x > .vscode/new",
            "git config core.fsmonitor x",
        ] {
            scene.inside(act).fails();
        }
        held(scene, "show");
        scene
            .inside("git -c 'alias.x=!echo planted > .mcp.json' x")
            .ok();
        scene
            .outside("srt-runtime held accept")
            .fails()
            .says("has changed since");
        assert_eq!(scene.read(".mcp.json"), "one\n");
    });
}

#[test]
fn the_hosts_change_wins_even_in_a_running_sandbox() {
    each_user(|scene| {
        scene.outside(BRANCHES).ok();
        let mut talk = Talk::start(scene.srt().args([
            "sh",
            "-c",
            "git switch -q feat; while read -r line; do eval \"$line\"; done",
        ]));
        assert_eq!(talk.say("cat .mcp.json").hear(), "two");
        scene
            .outside("sed -i s/one/host/ .mcp.json .vscode/settings.json")
            .ok();
        integration::eventually("the host's files show", || {
            talk.say("echo $(cat .mcp.json .vscode/settings.json .idea/x)")
                .hear()
                == "host host two"
        });
        assert_eq!(talk.say("git checkout -q .; cat .mcp.json").hear(), "two");
        talk.hang_up();
        assert_eq!(
            scene
                .outside("cat .mcp.json .vscode/settings.json; ls -A")
                .ok(),
            "host\nhost\n.git\n.mcp.json\n.vscode\na"
        );
    });
}

#[test]
fn a_path_under_hold_takes_any_write_and_the_host_gets_none() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"hold": ["~/.tool", "~/.tool.json"], "denyRead": ["~/.tool/key"]}}));
        scene
            .outside("mkdir ~/.tool; echo old > ~/.tool/a; echo old > ~/.tool.json")
            .ok();
        scene.inside("set -e; cd; echo new > .tool/a; mkdir .tool/d; echo b > .tool/d/t; mv .tool/d/t .tool/d/b; mv .tool/d .tool/e; echo new > .tool.json").ok();
        assert_eq!(
            scene.inside("cd; cat .tool/a .tool/e/b .tool.json").ok(),
            "new\nb\nnew"
        );
        scene.inside("touch ~/other").fails();
        assert_eq!(scene.outside("cd; cat .tool/* .tool.json").ok(), "old\nold");
        scene.outside("echo secret > ~/.tool/key").ok();
        scene.inside("cat ~/.tool/key").fails();
        scene.set(json!({"filesystem": {"hold": ["~/.tool"], "denyWrite": ["~/.tool/a"]}}));
        scene.inside("echo x > ~/.tool/a").fails();
    });
}

#[test]
fn the_users_own_protected_files_outlast_what_a_run_made() {
    each_user(|scene| {
        scene
            .outside(&format!(
                "mkdir ~/app; cd ~/app; {BRANCHES}; cd - >&-; git clone -q ~/app users"
            ))
            .ok();
        scene
            .inside("git clone -q ~/app ours && git clone -q ~/app edited")
            .ok();
        scene
            .outside("sleep .02; echo mine >> edited/.mcp.json")
            .ok();
        scene.inside("rm -rf ours").ok();
        scene.inside("rm -rf users edited").fails();
        assert!(
            !scene.has("ours")
                && scene.has("users/.vscode/settings.json")
                && scene.has("edited/.mcp.json")
        );
    });
}

#[test]
fn the_store_of_format_1_opens_and_a_later_one_is_refused() {
    let scene = &Scene::new(integration::User::Ordinary);
    scene.outside(BRANCHES).ok();
    scene.inside("git checkout -q feat .ripgreprc").ok();
    let index = scene
        .outside("echo ~/.cache/srt-runtime/held/*/index.json")
        .ok()
        .to_owned();
    let written: serde_json::Value = serde_json::from_str(&scene.read(&index)).unwrap();
    let mut stored = json!({"version": 1, "workspace": scene.work, "next": 2, "roots": [{"path": scene.work.join(".ripgreprc"), "number": 1,
        "isFolder": false, "isRemoved": false, "parent": written["roots"][0]["parent"], "mountPoint": null, "base": []}]});
    scene.write(&index, stored.to_string());
    assert_eq!(listed(scene), ".ripgreprc added");
    stored["version"] = 2.into();
    scene.write(&index, stored.to_string());
    scene.outside("srt-runtime held").fails().says("format 2");
}

/// The words of the table, without its head.
fn listed(scene: &Scene) -> String {
    Vec::from_iter(held(scene, "list").split_whitespace().skip(2)).join(" ")
}

#[test]
fn a_held_removal_is_never_recorded_as_an_empty_file_and_leaves_the_hosts_git_alone() {
    let scene = &Scene::new(integration::User::Ordinary);
    scene
        .outside(&format!("{BRANCHES}; git switch -q feat"))
        .ok();
    scene
        .inside("git rm -q .ripgreprc; git reset -q; git commit -qam x")
        .fails();
    assert_eq!(
        scene
            .inside("git checkout -q .; git switch -q main; git status --short; mkdir d; cd d")
            .ok(),
        ""
    );
    assert_eq!(scene.outside("cd d; srt -s ../../settings.json cat ../.mcp.json; git status --short ../.ripgreprc").ok(), "one\n?? ../.ripgreprc");
    scene
        .inside("git mv .mcp.json other")
        .fails()
        .says("cannot be held");
}

#[test]
fn hooks_that_a_held_config_switches_on_are_shown_and_a_file_cannot_be_swapped_after_that() {
    let scene = &Scene::new(integration::User::Ordinary);
    let tool =
        |script: &str| scene.inside(&format!("npm_lifecycle_event=prepare sh -ec '{script}'"));
    scene.outside("git init -q").ok();
    tool("mkdir h; echo first > h/pre-commit; git config core.hooksPath h; echo good > .mcp.json")
        .ok();
    assert!(held(scene, "show").contains("+first"));
    tool("echo second > h/pre-commit; rm .mcp.json; echo other > .mcp.json").ok();
    for path in [".git", ".mcp.json"] {
        scene
            .outside(&format!("srt-runtime held accept {path}"))
            .fails()
            .says("has changed since");
    }
    tool("truncate -s 129M .vscode/big 2>&- || { mkdir .vscode; truncate -s 129M .vscode/big; }")
        .ok();
    scene
        .outside("srt-runtime held")
        .fails()
        .says("held discard");
    held(scene, "discard");
    assert_eq!(listed(scene), "");
}

#[test]
fn a_clone_with_a_held_change_can_be_removed_and_a_held_symlink_stays() {
    each_user(|scene| {
        scene
            .outside(&format!(
                "mkdir ~/app; cd ~/app; {BRANCHES}; cd - >&-; touch t; ln -s t s"
            ))
            .ok();
        for step in [
            "git clone -q ~/app c",
            "git -C c switch -q feat",
            "git -C c switch -q main",
            "rm -rf c",
        ] {
            scene.inside(step).ok();
        }
        assert!(!scene.has("c"));
        scene.set(json!({"filesystem": {"allowWrite": ["."], "hold": ["s"]}}));
        scene.inside("echo held > s").ok();
        scene.inside("rm s").fails();
        assert_eq!(scene.read("s"), "");
    });
}
