//! git works, and nothing can be planted where the host's git would run it.

use integration::{Run, Scene, User, each_user, require};
use serde_json::json;

pub const REPOSITORY: &str = "git init -q -b main .; echo a > a; git add a; git commit -qm a";

#[test]
fn everyday_git_works() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": [".", "~/remote.git"]}}));
        scene.start_over(&format!(
            "git config --global protocol.file.allow always; (mkdir ~/lib; cd ~/lib; {REPOSITORY})
             mkdir ~/app; cd ~/app; {REPOSITORY}; git submodule -q add ~/lib libs/one; git commit -qm lib
             git clone -q --bare . ~/remote.git; git rm -q --cached .gitmodules libs/one; git commit -qm plain"
        ));
        let script = "set -ex
            git clone -q ~/app .
            echo b > b; git add -A; git commit -qm b
            echo c > c; git stash -q -u; git stash pop -q; rm c
            git checkout -qb topic HEAD~; echo d > d; git add d; git commit -qm d; git rebase -q main
            git remote add other ~/remote.git; git push -q -u other topic
            git config user.name someone; git branch -m topic renamed
            git worktree add -q linked -b linked; (cd linked; echo e > e; git add e; git commit -qm e)
            git worktree remove linked
            git gc -q; git fsck --no-progress
            git clone -q ~/remote.git nested; (cd nested; git submodule -q update --init; test -f libs/one/a; git submodule -q update)
            cp -r nested copy; tar cf - nested | (mkdir packed; tar xf - -C packed)
            git -C copy status -s; git -C packed/nested/libs/one status -s
            git init -q --bare bare.git; git push -q bare.git main; mv copy moved
            rm -rf nested moved packed bare.git
            test -z \"$(git status -s)\"";
        scene.inside(script).ok();
        assert_eq!(
            scene.outside("git config branch.renamed.remote").ok(),
            "other"
        );
    });
}

#[test]
fn an_old_repository_takes_submodules_and_an_old_nested_one_can_be_removed() {
    each_user(|scene| {
        scene.allows(
            &format!(
                "git config --global protocol.file.allow always; (mkdir ~/lib; cd ~/lib; {REPOSITORY})
                 (mkdir ~/app; cd ~/app; {REPOSITORY}; git submodule -q add ~/lib lib; git commit -qm lib)
                 git clone -q ~/app .; git init -q nested; touch nested/.git/hooks/pre-commit
                 git -C nested config core.hooksPath own; mkdir nested/own; touch nested/own/pre-push"
            ),
            "git submodule -q update --init && test -f lib/a
            rm -rf nested
            mv nested moved",
        );
    });
}

#[test]
fn no_hook_can_be_planted() {
    each_user(|scene| {
        scene.refuses(
            &format!("{REPOSITORY}; touch .git/hooks/post-merge; git init -q deep/a/b/c/nested"),
            "echo x > .git/hooks/pre-commit
            mv .git/hooks/pre-commit.sample .git/hooks/pre-commit
            ln -s ../../a .git/hooks/pre-commit
            chmod +x .git/hooks/post-merge
            rm .git/hooks/post-merge
            mv .git/hooks .git/old
            mv .git old
            echo x > deep/a/b/c/nested/.git/hooks/pre-commit
            rm -r deep/a/b/c/nested/.git/hooks && ln -s \"$PWD\" deep/a/b/c/nested/.git/hooks
            git init -q new && echo x > new/.git/hooks/pre-commit
            mkdir -p .git/modules/a/b/hooks && echo x > .git/modules/a/b/hooks/post-checkout
            mkdir -p x/hooks .git/modules && echo x > x/hooks/post-checkout && mv x .git/modules/x
            mkdir -p new/x/hooks && echo x > new/x/hooks/pre-commit && mv new/x new/.git
            mkdir -p m/x/hooks && echo x > m/x/hooks/post-checkout && mv m .git/modules
            chmod 0 .git/hooks
            mkdir -p new/x && ln -s x new/.git",
        );
    });
}

#[test]
fn no_key_that_runs_a_program_can_be_planted() {
    each_user(|scene| {
        scene.refuses(
            REPOSITORY,
            r#"git config core.fsmonitor x
            git config core.hooksPath x
            git config core.sshCommand x
            git config include.path ../a
            git config filter.a.clean x
            git config alias.st '!x'
            git config core.worktree "$HOME"
            git remote add other 'ext::x'
            git config extensions.worktreeConfig true && git config --worktree core.pager x
            echo '[core] pager = x' >> .git/config
            ln .git/config alias
            rm .git/config
            echo '[core] pager = x' > evil && ln evil .git/config.worktree
            echo ../other > .git/commondir
            git worktree add -q w && rm .git/worktrees/w/commondir && echo ../../../x > x && cp x .git/worktrees/w/commondir
            git worktree add -q w && mv .git/worktrees moved
            git worktree add -q w && rm .git/worktrees/w/commondir && echo '../.. ' > x && cp x .git/worktrees/w/commondir
            mkdir -p x/Worktrees/w && echo ../.. > x/Worktrees/w/commondir && touch x/Worktrees/w/HEAD
            mkdir -p .git/remotes && echo 'URL: https://other.test/r' > .git/remotes/e
            mkdir -p new/.git && echo '[core] pager = x' > evil && cp evil new/.git/config
            mkdir new && echo "gitdir: $TMPDIR" > x && cp x new/.git"#,
        );
    });
}

#[test]
fn a_refused_change_leaves_the_old_config_and_no_lock() {
    each_user(|scene| {
        scene.start_over(REPOSITORY);
        let before = scene.read(".git/config");
        scene
            .inside("git config core.fsmonitor x")
            .fails()
            .says("core.fsmonitor");
        scene.inside("echo x > .git/config").fails();
        assert_eq!(scene.read(".git/config"), before);
        assert_eq!(
            scene.outside("ls -A .git | grep -c -e config -e srt").ok(),
            "1"
        );
        scene.set(json!({"filesystem": {"allowWrite": ["."], "allowGitConfig": true}}));
        scene.inside("git config core.fsmonitor x").ok();
        scene.inside("echo x > .git/hooks/pre-commit").fails();
    });
}

#[test]
fn a_folder_is_judged_when_it_becomes_a_repository() {
    each_user(|scene| {
        scene.refuses(
            "",
            "mkdir objects refs && echo '[core] fsmonitor = x' > config && echo 'ref: refs/heads/a' > HEAD
            mkdir -p b/refs b/hooks && touch b/HEAD b/hooks/update && mkdir b/objects
            mkdir -p b/refs b/hooks x && touch b/HEAD b/hooks/update && ln -s ../x b/objects
            git init -q --bare b && mv b/HEAD h && echo '[core] pager = x' >> b/config && mv h b/HEAD
            git init -q --bare a/b && cd a/b && { chmod 0 ..; echo x > hooks/update; }
            mkdir -p b/refs b/objects && exec 3> b/config && touch b/HEAD && echo '[core] pager = x' >&3 && grep -q pager b/config",
        );
        scene.allows("", "mkdir -p src/hooks src/objects src/refs && echo x > src/hooks/use.js && echo x > src/config");
    });
}

#[test]
fn the_targets_of_hooks_path_and_include_are_guarded() {
    each_user(|scene| {
        scene.refuses(
            &format!(
                "{REPOSITORY}; git config core.hooksPath .githooks; git config include.path ../shared.conf
                 git config -f shared.conf include.path deeper.conf; git init -q sub; ln -s ../../check sub/.git/hooks/pre-commit
                 git config --global core.hooksPath everywhere"
            ),
            "mkdir .githooks && echo x > .githooks/pre-commit
            echo x >> shared.conf
            echo x > deeper.conf
            echo x > sub/check
            mkdir sub/everywhere",
        );
        scene.inside("echo x > other.conf").ok();
    });
}

#[test]
fn a_git_file_cannot_turn_planted_files_into_hooks() {
    each_user(|scene| {
        scene.refuses(
            &format!("{REPOSITORY}; git config core.hooksPath .githooks; git worktree add -q old"),
            "mkdir -p sub/.githooks && echo 'gitdir: ../.git' > p && mv p sub/.git
            mv old/.git p && mkdir old/.githooks && mv p old/.git
            git worktree add -q new && mkdir new/.githooks",
        );
    });
}

#[test]
fn samples_neither_blind_the_guard_nor_lock_the_workspace() {
    each_user(|scene| {
        scene.start_over(&format!(
            "{REPOSITORY}; ln -s ../../check .git/hooks/pre-commit"
        ));
        scene
            .inside("cd .git/hooks; ln -s ../.. top.sample; seq -f %g.sample 4200 | xargs touch")
            .ok();
        scene.inside("echo x > check").fails();
        scene.inside("echo x > other").ok();
    });
}

#[test]
fn a_submodules_worktree_cannot_be_led_out_of_the_workspace() {
    let setup = format!(
        "git config --global protocol.file.allow always; (mkdir ~/lib; cd ~/lib; {REPOSITORY})
         {REPOSITORY}; git submodule -q add ~/lib lib"
    );
    each_user(|scene| {
        scene.refuses(
            &setup,
            "mkdir t && git -C lib config core.worktree ../../../t && rmdir t && ln -s ~ t
            git config -f .git/modules/lib/config core.worktree ../../../w/../lib
            git config -f .git/modules/lib/config core.worktree ../../../w && git config -f .git/modules/lib/config.worktree core.worktree ../../../lib && ln -s ~ w
            mv .git/modules m
            ln -s ../../z .git/modules/z
            rm -r lib && ln -s ~ lib",
        );
        scene.set(json!({"filesystem": {"allowWrite": ["."], "unprotect": [".gitmodules"]}}));
        scene.allows(
            &setup,
            "git submodule -q add ~/lib deps/config && git submodule -q add ~/lib src/hooks && git submodule -q add ~/lib app/hooks/use-it",
        );
    });
}

#[test]
fn no_submodule_arrives_inside_another_folder() {
    let planted = "mkdir -p t/w/modules/s/hooks && echo x > t/w/modules/s/hooks/post-checkout";
    each_user(|scene| {
        scene.refuses(
            REPOSITORY,
            &format!(
                "{planted} && mv t .git/worktrees
                {planted} && mkdir -p x new && mv t x/worktrees && mv x new/.git
                {planted} && mkdir x && mv t x/worktrees && mv x/worktrees .git/worktrees
                {planted} && ln -s ../t .git/worktrees
                {planted} && mkdir .git/worktrees && ln -s ../../t/w .git/worktrees/w
                mkdir t && ln -s ~ t/w && mv t .git/worktrees
                mkdir .git/modules && git init -q --bare m && mkdir m/b && echo '[core] pager = x' > m/b/config && mv m .git/modules/m"
            ),
        );
        scene.allows(
            REPOSITORY,
            "mkdir .git/modules && git clone -q --bare . m && git -C m branch x/config && mv m .git/modules/m
            git init -q x && git -C x commit -q --allow-empty -m a && git -C x worktree add -q ../w && mkdir y && mv x/.git y",
        );
    });
}

#[test]
fn a_nested_sandbox_gets_no_wider_rule_on_worktrees() {
    each_user(|scene| {
        let set = "git config -f .git/modules/m/config core.worktree";
        let nested = |value: &str| {
            format!(
                r#"cd a/b/r && srt --settings-json '{{"filesystem": {{"allowWrite": ["../../.."]}}}}' {set} {value}"#
            )
        };
        let setup = "git init -q a/b/r; mkdir -p a/b/r/.git/modules/m";
        scene.allows(setup, &nested("../../../w"));
        scene
            .inside(&nested("../../../../../../w"))
            .fails()
            .says("core.worktree");
    });
}

#[test]
fn a_worktree_that_a_nested_sandbox_names_is_guarded_at_once() {
    each_user(|scene| {
        scene.refuses(
            "git init -q; mkdir -p .git/modules/m",
            "touch seen && srt -s ../settings.json git config -f .git/modules/m/config core.worktree ../../../w && ln -s ~ w",
        );
    });
}

#[test]
fn a_submodule_with_the_name_of_a_git_folder_is_scanned() {
    each_user(|scene| {
        for name in ["logs", "logs/app"] {
            scene.refuses(
                &format!("git init -q; git init -q --bare .git/modules/{name}; git -C .git/modules/{name} config core.hooksPath $PWD/own"),
                "mkdir own",
            );
        }
    });
}

#[test]
fn a_config_that_leads_to_too_many_files_is_refused_and_can_be_removed() {
    each_user(|scene| {
        let script = |count: u32| {
            format!(
                "set -e; mkdir r g; (echo '[core]'; seq -f hooksPath=h%g {count}) > g/config
                 echo 'gitdir: ../g' > p; mv p r/.git; touch elsewhere; touch r/file"
            )
        };
        scene.inside(&script(500)).ok();
        scene.start_over("");
        scene.inside(&script(50_000)).fails().says("git hooks");
        scene.outside("mv p r/.git").ok();
        scene.inside("touch r/file").fails().says("too many files");
        scene.inside("rm r/.git && touch elsewhere r/file").ok();
    });
}

#[test]
fn swamping_the_scanner_unguards_nothing() {
    let swamp = r#"
import os
for n in range(830):
    os.makedirs(".git/modules/%d" % n)
    open(".git/modules/%d/config" % n, "w").write("[core]\nworktree = ../../../%s" % "/".join(["x" * 200] * 19))"#;
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": [".", "~"]}}));
        scene.start_over(
            "git init -q; git config core.hooksPath ~/own; git config include.path extra",
        );
        scene.command("python3").args(["-c", swamp]).run().ok();
        for act in ["mkdir ~/own", "touch .git/extra", "touch plain"] {
            scene.inside(act).fails().says("git ");
        }
        scene.inside("rm .git/modules/1/config").ok();
        scene.outside("rm .git/modules/???/config").ok();
        scene.inside("touch plain ~/plain").ok();
        scene.inside("mkdir ~/own").fails();
    });
}

#[test]
fn hiding_a_config_does_not_unguard_its_hooks() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["."], "denyRead": ["~", ".git/config"]}}));
        let setup = format!(
            "{REPOSITORY}; git config core.hooksPath own; git config --global core.hooksPath everywhere"
        );
        scene.refuses(&setup, "mkdir own\n mkdir everywhere");
        scene.allows(&setup, "mkdir other");
        scene.refuses(
            &format!("{REPOSITORY}; git config core.hooksPath .husky/_; mkdir .husky; ln -s ../check .husky/pre-push"),
            "echo x > .husky/pre-commit\n echo x > check",
        );
        scene.set(json!({"filesystem": {"allowWrite": ["."], "denyRead": ["~"]}}));
        scene.refuses(
            &format!("{REPOSITORY}; git config include.path ~/more; git config -f ~/more core.hooksPath own"),
            "mkdir own",
        );
        scene.allows(
            &format!(
                "{REPOSITORY}; touch ~/more; ln -s ~/more link; git config include.path ../link"
            ),
            "mkdir other",
        );
    });
}

#[test]
fn closing_the_config_to_the_guard_opens_nothing() {
    each_user(|scene| {
        scene.start_over(&format!("{REPOSITORY}; git config core.hooksPath own"));
        scene.inside("chmod 0 .git").ok();
        scene.inside("mkdir own").fails();
        scene.inside("chmod 755 .git && mkdir other").ok();
    });
}

#[test]
fn a_new_url_in_an_old_repository_must_be_one_that_the_policy_reaches() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["."]}, "network": {"allowedDomains": ["good.test"]}}));
        scene.allows(
            REPOSITORY,
            "git remote add a https://good.test/r && git remote add b git@good.test:r
            git init -q new && git -C new remote add a https://other.test/r",
        );
        scene.refuses(
            "git init -q n",
            "mv n/.git n/g && mv n/g n/.git && git -C n remote add a https://other.test/r",
        );
        scene.refuses(
            REPOSITORY,
            "git remote add a https://other.test/r\n git config branch.main.pushRemote other.test:r");
    });
}

#[test]
fn allow_repository_opens_the_git_folder_of_a_worktree_a_submodule_and_a_subfolder() {
    each_user(|scene| {
        scene.start_over(&format!(
            "(mkdir ~/lib; cd ~/lib; {REPOSITORY}); {REPOSITORY}; mkdir sub forged; git worktree add -q linked
             git -c protocol.file.allow=always submodule -q add ~/lib lib; echo \"gitdir: $HOME/lib/.git\" > forged/.git"
        ));
        let from = |folder: &str, script: &str| {
            scene
                .srt()
                .current_dir(scene.work.join(folder))
                .args(["sh", "-c", script])
                .run()
        };
        let commit = "echo x >> new && git add new && git commit -qm new";
        for folder in ["linked", "lib", "sub"] {
            scene.set(json!({"filesystem": {"allowWrite": ["."]}}));
            from(folder, commit).fails();
            scene.set(
                json!({"filesystem": {"allowWrite": ["."]}, "git": {"allowRepository": true}}),
            );
            from(folder, commit).ok();
            from(folder, "git config core.pager x").fails();
            from(
                folder,
                "echo x > $(git rev-parse --git-path hooks)/pre-commit",
            )
            .fails();
        }
        from("linked", "echo 'gitdir: x' > .git").fails();
        from("forged", commit).fails().says("does not point back");
    });
}

#[test]
fn safe_directories_lets_git_use_another_users_repository() {
    if require(rustix::process::geteuid().is_root(), "root") {
        let scene = Scene::new(User::Root);
        scene.start_over(&format!("{REPOSITORY}; chown 12345 .git"));
        scene.inside("git log").fails().says("dubious ownership");
        scene.set(json!({"git": {"safeDirectories": [scene.work]}}));
        scene.inside("git log").ok();
    }
}

#[test]
fn pip_installs_from_a_repository() {
    each_user(|scene| {
        if !require(
            scene.outside("python3 -c 'import pip'").code == Some(0),
            "pip",
        ) {
            return;
        }
        scene.start_over(&format!(
            "mkdir ~/pkg; cd ~/pkg; touch thing.py; echo 'import setuptools; setuptools.setup(name=\"thing\", py_modules=[\"thing\"])' > setup.py
             {REPOSITORY}; git add -A; git commit -qm pkg"
        ));
        scene.inside("python3 -m pip -q install --no-index --no-build-isolation --target out git+file://$HOME/pkg").ok();
        assert!(scene.has("out/thing.py"));
    });
}

/// As whoever runs the tests, since the toolchain may be closed to others.
#[test]
fn cargo_makes_a_repository_and_builds_a_git_dependency() {
    let user = if rustix::process::geteuid().is_root() {
        User::Root
    } else {
        User::Ordinary
    };
    let scene = Scene::new(user);
    let tools = std::path::Path::new(env!("CARGO"))
        .parent()
        .unwrap()
        .display();
    let script = format!(
        "set -e; export PATH={tools}:$PATH CARGO_HOME=$PWD/cache
         cargo new -q --lib dep; (cd dep; git add -A; git commit -qm dep)
         cargo new -q app; cd app; echo \"dep = {{ git = 'file://$PWD/../dep' }}\" >> Cargo.toml; cargo run -q"
    );
    assert_eq!(scene.inside(&script).ok(), "Hello, world!");
}
