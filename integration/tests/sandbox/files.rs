//! Hidden and read-only paths, and the temporary folder.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use integration::{Run, each_user};
use serde_json::json;

const HOME: &str = "mkdir -p ~/.ssh ~/tools/private; echo x | tee ~/.ssh/key ~/token ~/tools/tool ~/tools/private/a > /dev/null";

#[test]
fn a_hidden_path_fails_instead_of_looking_empty() {
    each_user(|scene| {
        scene.set(
            json!({"filesystem": {"allowWrite": [".", "~"], "denyRead": ["~/.ssh", "~/token"]}}),
        );
        scene.refuses(
            HOME,
            "cat ~/.ssh/key
            ls ~/.ssh
            cat ~/token
            ln -s ~/token link && cat link
            ln ~/token ~/link
            cat /proc/self/root$HOME/token
            echo x > ~/.ssh/new
            echo x > ~/token
            chmod 700 ~/.ssh
            mv ~/.ssh ~/open",
        );
        scene.inside("cat ~/tools/tool").ok();
    });
}

#[test]
fn the_more_specific_read_rule_wins() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"denyRead": ["..", "~/tools/private"], "allowRead": ["~/current"], "allowWrite": ["."]}}));
        let setup = format!("{HOME}; ln -s tools ~/current");
        scene.allows(
            &setup,
            "cat ~/tools/tool ~/current/tool\n echo x > a && cat a && ls",
        );
        scene.refuses(
            &setup,
            "cat ~/token\n ls ~/tools/private\n echo x > ~/tools/tool",
        );
    });
}

#[test]
fn the_root_itself_can_be_hidden() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"denyRead": ["/"], "allowRead": ["/usr", "/bin", "/lib", "/lib64", "."]}}));
        scene.refuses(HOME, "cat /etc/passwd\n cat ~/token");
        scene.inside("ls . /usr && echo x > $TMPDIR/a").ok();
    });
}

#[test]
fn a_read_pattern_hides_what_it_matches() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["."], "denyRead": ["**/.env"]}}));
        let setup = "mkdir -p a/b/c closed; echo x | tee .env a/b/c/.env a/other closed/.env > /dev/null; chmod 300 closed";
        scene.refuses(
            setup,
            "cat .env\n cat a/b/c/.env\n cat closed/.env\n mv a/b/c/.env a/plain",
        );
        scene.inside("cat a/other").ok();
    });
}

#[test]
fn writes_are_closed_unless_allowed_and_a_denial_wins() {
    each_user(|scene| {
        scene.set(
            json!({"filesystem": {"allowWrite": [".", "locked/open"], "denyWrite": ["locked"]}}),
        );
        scene.refuses(
            &format!("{HOME}; mkdir -p locked/open; ln -s ~ out; mkfifo ~/pipe"),
            "echo x > ~/new
            echo x > ~/token
            touch ~/token
            chmod 600 ~/token
            rm ~/token
            echo x > out/new
            ln ~/token link
            exec 3<> ~/pipe
            echo x > locked/open/new
            echo x > ../new",
        );
    });
}

#[test]
fn disabled_and_default_allow_open_what_they_say() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"disabled": true, "denyRead": ["~"]}}));
        scene.allows(
            HOME,
            "cat ~/token && echo x > ~/.bashrc && mkdir a && mv ~/token a",
        );
        scene.set(json!({"filesystem": {"default": "allow", "denyWrite": ["~/token"]}}));
        scene.allows(HOME, "echo x > ~/new");
        scene.refuses(HOME, "echo x > ~/token");
    });
}

/// CVE-2026-39861.
#[test]
fn a_planted_symlink_widens_no_later_run() {
    each_user(|scene| {
        scene.inside("ln -s ~ build").ok();
        scene.set(json!({"filesystem": {"allowWrite": ["build"]}}));
        scene.inside("echo x > build/a").fails().says("symlink");
        scene.outside("rm build; mkdir build").ok();
        scene.inside("echo x > build/a").ok();
    });
}

#[test]
fn what_steers_a_later_runtime_cannot_be_planted() {
    each_user(|scene| {
        for variable in ["XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"] {
            let make = |name| {
                scene
                    .srt()
                    .env(variable, &scene.work)
                    .args(["mkdir", name])
                    .run()
            };
            scene.start_over("");
            make("srt-runtime").fails();
            make("beside").ok();
        }
    });
}

#[test]
fn the_temporary_folder_is_private_and_goes_away() {
    each_user(|scene| {
        let made = scene.inside("mktemp && echo x > /dev/shm/srt-test");
        assert!(!scene.has(made.ok()) && !scene.has("/dev/shm/srt-test"));
        assert_eq!(scene.inside("find $TMPDIR /dev/shm -mindepth 1").ok(), "");
        scene
            .inside("cp /bin/true $TMPDIR && $TMPDIR/true && mv $TMPDIR/true .")
            .ok();
    });
}

#[test]
fn a_folder_name_may_hold_any_bytes() {
    each_user(|scene| {
        let folder = scene.work.join(OsStr::from_bytes(b"a b [c]* \xff\n"));
        scene.write(folder.join("secret.pem"), "x");
        scene.set(json!({"filesystem": {"allowWrite": ["."], "denyRead": ["*.pem"], "denyWrite": ["*.key"]}}));
        let run = |script| {
            scene
                .srt()
                .current_dir(&folder)
                .args(["sh", "-c", script])
                .run()
        };
        run("echo x > a && cat a").ok();
        for script in [
            "cat secret.pem",
            "echo x > a.key",
            "echo x > .bashrc",
            "echo x > ../a",
        ] {
            run(script).fails();
        }
    });
}
