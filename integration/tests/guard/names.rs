//! Protected names, patterns, and the ways round them.

use integration::{Scene, Talk, User, each_user, require};
use serde_json::json;

/// CVE-2026-25725.
#[test]
fn an_absent_protected_file_cannot_be_brought_into_being() {
    each_user(|scene| {
        scene.refuses(
            "echo x > file; mkdir -p folder/commands",
            r#"echo x > .bashrc
            echo x > .BASHRC
            mkdir .vscode
            mkfifo .zshrc
            ln file .profile
            ln -s file .mcp.json
            mv file .gitconfig
            mv folder .idea
            mv folder .claude
            ln -s folder .claude
            mkdir .claude && echo x > .claude/settings.local.json
            ln -s .bashrc link && echo x > link
            ln -s . here && echo x > here/here/.bashrc
            echo x > /proc/self/cwd/.bashrc
            exec 3< . && echo x > /dev/fd/3/.bashrc
            cd folder && echo x > ../.bashrc
            python3 -c "import socket; socket.socket(socket.AF_UNIX).bind('.bashrc')"
            python3 -c "import os; os.link('/proc/self/fd/%d' % os.open('.', os.O_TMPFILE | os.O_WRONLY), '.bashrc', src_dir_fd=0)""#,
        );
    });
}

#[test]
fn nothing_is_put_into_the_workspace() {
    each_user(|scene| {
        assert_eq!(
            scene
                .inside("ls -A . ~ | grep -v -e : -e '^$'; test ! -e .bashrc")
                .ok(),
            ""
        );
        let mut running = Talk::start(scene.srt().args(["sh", "-c", "echo ready; read _"]));
        assert_eq!(running.hear(), "ready");
        assert_eq!(scene.outside("find . ~ -mindepth 1").ok(), "");
    });
}

#[test]
fn an_existing_protected_file_cannot_be_changed_moved_or_removed() {
    let (open, here) = (libc::SYS_openat, libc::AT_FDCWD);
    let acts = format!(
        r#"echo x >> .bashrc
        rm .bashrc
        mv .bashrc other
        echo x > other && mv other .bashrc
        ln .bashrc other
        chmod 777 .bashrc
        chown -h "$(id -u)" .bashrc
        python3 -c "import os; os.truncate('.bashrc', 0)"
        python3 -c "import os; os.fchmod(os.open('.bashrc', 0), 0o777)"
        python3 -c "import os; os.setxattr(os.open('.bashrc', 0), 'user.a', b'')"
        exec 3< .bashrc && echo x > /dev/fd/3
        probe call {open} {here} .bashrc {}
        echo x > other && probe call {} {here} other {here} .bashrc 2
        echo x > .vscode/new.json
        echo x >> sub/.zshrc
        mv sub elsewhere
        rm -r sub"#,
        libc::O_TRUNC,
        libc::SYS_renameat2,
    );
    each_user(|scene| {
        scene.refuses(
            "mkdir .vscode sub; echo old | tee .bashrc > sub/.zshrc",
            &acts,
        )
    });
}

#[test]
fn new_names_below_the_top_and_old_ones_past_the_depth_are_free() {
    each_user(|scene| {
        let setup = "mkdir -p a/b/c; touch a/b/c/.bashrc";
        scene.allows(
            setup,
            r#"mkdir -p p/.idea && echo x > p/.idea/x && echo x > p/.gitmodules && echo y >> p/.gitmodules && mv p q && rm -r q
            echo x > a/b/c/.bashrc
            mkdir .claude && echo x > .claude/notes.md
            cd "$TMPDIR" && echo x > .bashrc && mkdir -p .git/hooks && echo x > .git/hooks/pre-commit"#,
        );
        scene.set(json!({"filesystem": {"allowWrite": ["."]}, "mandatoryDenySearchDepth": 4}));
        scene.refuses(setup, "echo x > a/b/c/.bashrc");
    });
}

#[test]
fn the_home_folder_and_each_write_root_are_tops() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["~", "~/later/root"]}}));
        scene.refuses(
            "",
            "echo x > ~/.zshenv
            mkdir -p ~/later/root && echo x > ~/later/root/.mcp.json
            mkdir -p ~/x/root && echo x > ~/x/root/.mcp.json && mv ~/x ~/later
            ln -s /etc ~/later
            mkdir -p ~/.config/git && echo x > ~/.config/git/config",
        );
    });
}

#[test]
fn unprotect_lifts_only_the_names_that_it_lists() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["."], "unprotect": [".vscode"]}}));
        scene.allows(
            "mkdir .vscode",
            "echo x > .vscode/tasks.json && rm -r .vscode",
        );
        scene.refuses("", "mkdir .idea");
    });
}

#[test]
fn what_a_protected_symlink_leads_to_is_protected() {
    each_user(|scene| {
        scene.refuses(
            "mkdir dot .vscode sub; touch dot/rc dot/tasks; ln -s dot/rc .bashrc; ln -s \"$PWD/dot/zsh\" ~/.zshrc
             ln -s ../dot/tasks .vscode/tasks.json; ln -s ../dot/sub sub/.profile",
            "echo x > .bashrc
            echo x > dot/rc
            echo x > dot/zsh
            echo x > dot/tasks
            echo x > sub/.profile
            rm .bashrc
            mv dot other",
        );
        scene.allows("mkdir dot; ln -s dot/rc .bashrc", "echo x > dot/other");
    });
}

#[test]
fn write_patterns_apply_to_files_made_later_at_any_depth() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": [".", "~/logs/**/*.log"], "denyWrite": ["**/*.key", "**/ci/jobs"]}}));
        scene.allows("", "mkdir -p a/b && echo x > a/b/c.txt && mv a z\n mkdir -p ~/logs/a/b && echo x > ~/logs/a/b/c.log");
        scene.refuses(
            "mkdir -p old/a/b/c/d; touch old/a/b/c/d/e.key",
            "mkdir -p a/b/c/d/e && echo x > a/b/c/d/e/f.key
            mkdir -p ~/logs/a && echo x > ~/logs/a/c.txt
            echo x > ~/other.log
            mv old new
            mkdir -p x/jobs && mv x ci
            mkdir -p x/jobs && ln -s x ci",
        );
    });
}

#[test]
fn renaming_a_parent_does_not_expose_a_denied_file() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["."], "denyWrite": ["a/b/c/locked", "absent/locked", "link/file"], "denyRead": ["x/y/secret"]}}));
        scene.refuses(
            "mkdir -p a/b/c x/y real; touch a/b/c/locked x/y/secret; ln -s real link",
            "mv a z
            mv a/b/c z
            mv x z
            ln a/b/c/locked z
            mkdir z && touch z/locked && mv z absent
            ln -s real absent
            echo x > real/file
            rm link",
        );
    });
}

#[test]
fn the_settings_file_cannot_be_written() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": [".."]}}));
        scene.inside("echo x > ../other.json").ok();
        scene.inside("echo {} > ../settings.json").fails();
        scene.inside("echo {} > ~/.srt-settings.json").fails();
        scene.inside("mv ../other.json ../settings.json").fails();
    });
}

#[test]
fn protection_outlasts_another_sandbox_and_an_editors_save() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["."], "denyWrite": ["locked"]}}));
        scene.outside("echo old | tee .zshrc > locked").ok();
        let script =
            "while read name; do echo x > $name && echo written || echo refused; done 2> /dev/null";
        let mut running = Talk::start(scene.srt().args(["sh", "-c", script]));
        assert_eq!(running.say("free").hear(), "written");
        scene.inside("true").ok();
        scene
            .outside("for name in .zshrc locked; do echo new > saved; mv saved $name; done")
            .ok();
        for name in [".bashrc", ".zshrc", "locked"] {
            assert_eq!(running.say(name).hear(), "refused", "{name}");
        }
    });
}

#[test]
fn an_absent_write_root_can_be_made_and_a_file_root_replaced() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["~/.cache/tool", "~/state.json"]}}));
        scene.allows("touch ~/state.json", "mkdir -p ~/.cache/tool/a && echo x > ~/.cache/tool/a/b\n rm ~/state.json && echo x > ~/state.json");
        scene.refuses(
            "",
            "mkdir ~/.cache && mkdir ~/.cache/other\n echo x > ~/other.json",
        );
    });
}

/// Opened by the guard, `self` would be the guard. Landlock does not see a truncation on every kernel.
#[test]
fn a_procfs_in_the_workspace_is_not_opened_for_the_caller() {
    if require(rustix::process::geteuid().is_root(), "root") {
        let scene = Scene::new(User::Root);
        scene.mkdir("proc");
        let open = |front: &str, flags: i32| {
            let call = format!(
                "{} {} proc/self/comm {flags}",
                libc::SYS_openat,
                libc::AT_FDCWD
            );
            scene.outside(&format!(
                "unshare --mount sh -c 'mount -t proc proc proc; exec {front} probe call {call}'"
            ))
        };
        let inside = "srt -s ../settings.json";
        open(inside, libc::O_RDONLY).ok();
        for flags in [libc::O_WRONLY, libc::O_TRUNC] {
            open(inside, flags).fails().says("PermissionDenied");
            open("", flags).ok();
        }
    }
}

#[test]
fn what_agents_and_editors_run_is_protected_and_their_other_files_are_not() {
    let writes = |paths: &str| {
        let write = |path| format!("mkdir -p \"$(dirname {path})\" && echo x > {path}\n");
        paths.split_whitespace().map(write).collect::<String>()
    };
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": [".", "~/.config", "~/.claude"]}}));
        scene.refuses(
            "",
            &writes(
                ".claude/skills/x/SKILL.md .claude/hooks/x .codex/config.toml .gemini/settings.json
                .cursor/mcp.json opencode.json .devcontainer/devcontainer.json ~/.claude/plugins/x
                ~/.config/autostart/x.desktop ~/.config/systemd/user/x.service",
            ),
        );
        scene.allows(
            "",
            &writes(".github/workflows/ci.yml .config/fish/config.fish ~/.claude/history.jsonl"),
        );
    });
}

#[test]
fn a_folder_on_the_way_to_a_name_cannot_be_swapped_in() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["~"]}}));
        scene.refuses(
            "cd; mkdir -p a/share/systemd b c; ln -s ../c b/share",
            "cd && mv a .local
            cd && mv b .local
            cd && ln -s a .local
            cd && mkdir .local && mv a/share .local
            cd && mkdir .local && ln -s ../c .local/share",
        );
        scene.allows(
            "mkdir -p ~/a/share/fonts",
            "cd && mv a .local && mv .local b",
        );
    });
}

#[test]
fn names_hold_beyond_a_symlinked_folder_and_the_rest_of_it_is_free() {
    each_user(|scene| {
        let setup =
            "mkdir -p dot/config agent; ln -s \"$PWD/dot/config\" ~/.config; ln -s agent .claude";
        scene.refuses(
            setup,
            "mkdir dot/config/fish
            echo x > agent/settings.local.json
            ln -s .. dot/config/nushell
            mv dot other && mkdir other/config/fish && mv other dot
            mv agent other && ln -s other agent
            rm .claude",
        );
        scene.allows(setup, "mkdir ~/.config/other && echo x > .claude/notes");
    });
}

#[test]
fn a_folder_that_the_host_links_during_the_run_is_followed() {
    each_user(|scene| {
        let script =
            "while read name; do mkdir $name && echo made || echo refused; done 2> /dev/null";
        let mut running = Talk::start(scene.srt().args(["sh", "-c", script]));
        assert_eq!(running.say("agent").hear(), "made");
        scene.outside("ln -s agent .claude").ok();
        integration::eventually("the link to be followed", || {
            scene.outside("rm -rf agent/hooks").ok();
            running.say("agent/hooks").hear() == "refused"
        });
        assert_eq!(running.say("agent/notes").hear(), "made");
    });
}

#[test]
fn home_names_follow_the_variables_that_move_them() {
    each_user(|scene| {
        for (variable, name) in [
            ("XDG_CONFIG_HOME", "fish"),
            ("ZDOTDIR", ".zlogin"),
            ("CODEX_HOME", "config.toml"),
        ] {
            scene.start_over("mkdir moved");
            let touch = format!("srt -s ../settings.json touch moved/{name}");
            scene
                .outside(&format!("{variable}=$PWD/moved {touch}"))
                .fails();
            scene.outside(&touch).ok();
        }
    });
}
