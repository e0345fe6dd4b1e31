//! git among hidden and masked files.

use integration::{Scene, User};
use serde_json::json;

use crate::workflow::Workflow;

const NAMED: &str = "git config --global user.name t; git config --global user.email t@t";

#[test]
fn hidden_and_masked_files_do_not_disturb_git_and_are_never_recorded() {
    let scene = &Scene::new(User::Ordinary);
    scene.outside(&format!("{NAMED}; git init -q; echo '*.log' > ~/ignore; git config --global core.excludesFile ~/ignore
        echo secret > tracked.key; echo 'token=0123456789abcdefgh' > masked; echo 1 > a; touch -d 2020-01-01 *; git add -A; git commit -qm one; echo secret > .env")).ok();
    scene.set(json!({
        "filesystem": {"allowWrite": ["."], "denyRead": [".env", "**/*.key"]},
        "credentials": {"files": [{"path": "masked", "mode": "mask", "extract": "token=(.*)", "injectHosts": []}]},
    }));
    scene.inside("cat tracked.key").fails();
    let work = "echo 2 > a; touch b c.log; git diff --name-only; git add -A; git commit -qam two; echo 3 > a; git stash -qu; git stash pop -q; git status --short";
    assert_eq!(scene.inside(&format!("set -e; {work}")).ok(), "a\n M a");
    assert_eq!(scene.outside("git show --format= --name-only; git diff --name-only HEAD~ stash@{0} 2>&-; cat masked").ok(), "a\nb\ntoken=0123456789abcdefgh");
}

#[test]
fn what_git_passes_over_stays_in_its_repository_and_shows_nothing_else() {
    let scene = &Scene::new(User::Ordinary);
    scene.outside("git init -q; echo 1 > a; echo 2 > b; touch -d 2020-01-01 a b; git add -A; git commit -qm one; echo token=0123456789 > masked
        ln -s /proc/self/cwd/masked link; git config core.excludesFile link").ok();
    scene.set(json!({
        "filesystem": {"allowWrite": ["."]},
        "credentials": {"files": [{"path": "masked", "mode": "mask", "injectHosts": []}]},
    }));
    assert_eq!(
        scene
            .inside(r#"grep . "$(git config core.excludesFile)""#)
            .ok(),
        "/masked"
    );
    assert_eq!(scene.inside("mv b a; git diff --name-only").ok(), "a\nb");
    let other = "git init -q other; cd other; echo own > masked; git add -A; git show :masked";
    assert_eq!(scene.inside(other).ok(), "own");
}

#[test]
fn branches_stashes_worktrees_and_clones_work() {
    Workflow::new("git").unstable(&["*/objects/pack/*", "*/logs/*"])
        .host(&format!("{NAMED}; git init -qb main ~/lib; cd ~/lib; ln -s a link; git add -A; git commit -qm lib"))
        .step("git init -qb main; echo 1 > a; git add -A; git commit -qm one; git switch -qc feat; echo 2 > b; git add b; git commit -qm two")
        .step("git switch -q main; echo 3 > a; git stash -q; git stash pop -q; git commit -qam three; git rebase -q main feat; git reset -q --hard main")
        .step("git worktree add -q wt main; git worktree remove wt; git clone -q --no-hardlinks ~/lib lib; test -L lib/link; git log --all --format=%s")
        .compare();
}
