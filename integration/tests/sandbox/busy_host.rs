//! Rules that stay true while the host changes the files that they name.

use std::process::Command;

use integration::{Run, Scene, Talk, descendants, each_user, eventually, require};
use rustix::process::{Signal, kill_process};
use serde_json::json;

/// A shell in a sandbox, which runs one line at a time.
struct Shell(Talk);

impl Shell {
    fn start(mut sandbox: Command) -> Self {
        let mut shell = Self(Talk::start(&mut sandbox));
        assert_eq!(shell.ask("echo ready"), "ready");
        shell
    }

    fn inside(scene: &Scene) -> Self {
        let mut srt = scene.srt();
        srt.args(["--quiet", "sh"]);
        Self::start(srt)
    }

    /// What `script` prints, as one line.
    fn ask(&mut self, script: &str) -> String {
        self.0
            .say(&format!("echo $({{ {script}; }} 2>/dev/null)"))
            .hear()
    }

    fn can(&mut self, act: &str) -> bool {
        self.ask(&format!("{act} && echo done")).ends_with("done")
    }

    /// Waits until no file of `paths` shows a secret, though the host has one in each.
    #[track_caller]
    fn loses_sight_of(&mut self, scene: &Scene, paths: &str) {
        scene
            .outside(&format!(
                "for path in {paths}; do grep -q secret $path || exit 1; done"
            ))
            .ok();
        eventually(&format!("{paths} is hidden"), || {
            !self.ask(&format!("cat {paths}")).contains("secret")
        });
    }

    #[track_caller]
    fn sees(&mut self, script: &str, text: &str) {
        eventually(&format!("{script} prints {text}"), || {
            self.ask(script) == text
        });
    }
}

/// Ways to give the file `$F` new content.
const SAVES: [&str; 6] = [
    "sed -i s/1/2/ $F",
    "vim -u NONE -c 'set writebackup backupcopy=no' -c '%s/1/2/e' -c wq $F >/dev/null",
    "git credential-store --file $F store <<END\nprotocol=https\nhost=a.test\nusername=me\npassword=secret\nEND",
    "rm $F; echo secret > $F",
    "echo secret > ../elsewhere; ln -sf $PWD/../elsewhere $F",
    "D=$(dirname $F); [ $D = . -o $D = ~ ] || { rm -r $D; mkdir $D; }; echo secret > $F",
];

#[test]
fn a_hidden_file_stays_hidden_however_the_host_saves_it() {
    each_user(|scene| {
        if !require(scene.outside("command -v vim").code == Some(0), "vim") {
            return;
        }
        let files = "./.env ./a/b/key.pem ./a/named ~/.netrc ~/.config/tool/token";
        let hidden = [
            ".env",
            "**/*.pem",
            "a/named",
            "~/.netrc",
            "~/.config/tool/token",
        ];
        scene.set(json!({"filesystem": {"allowWrite": ["."], "denyRead": hidden}}));
        for save in SAVES {
            scene.start_over(&format!(
                "mkdir -p a/b ~/.config/tool; echo secret 1 | tee open {files}"
            ));
            let mut shell = Shell::inside(scene);
            for file in files.split(' ') {
                scene.outside(&format!("F={file}; {save}")).ok();
                shell.loses_sight_of(scene, file);
            }
            scene
                .outside(&format!(
                    "F=./open; rm -f ../elsewhere; echo secret > $F; {}",
                    SAVES[0]
                ))
                .ok();
            shell.sees("cat open", "secret");
        }
    });
}

#[test]
fn what_the_host_makes_moves_or_remakes_later_is_hidden() {
    each_user(|scene| {
        let hidden = [
            "~/.aws",
            "~/deep/down/key",
            "**/.env",
            "secrets",
            "~/keys/*.pem",
        ];
        scene.set(json!({"filesystem": {"allowWrite": ["."], "denyRead": hidden}}));
        let mut shell = Shell::inside(scene);
        let files = "~/.aws/key ~/deep/down/key new/sub/.env secrets/key ~/keys/a.pem";
        let make = format!("for F in {files}; do mkdir -p $(dirname $F); echo secret > $F; done");
        for round in ["first", "second"] {
            scene
                .outside(&format!(
                    "{make}; echo {round} | tee ~/deep/down/open ~/keys/open > new/sub/open"
                ))
                .ok();
            shell.loses_sight_of(scene, files);
            shell.sees(
                "cat ~/deep/down/open ~/keys/open new/sub/open",
                &[round; 3].join(" "),
            );
            scene.outside("rm -r ~/.aws ~/deep new secrets ~/keys").ok();
        }
        scene
            .outside(&format!(
                "{make}; mkdir -p ../ready/in; echo secret > ../ready/in/.env; mv ../ready ."
            ))
            .ok();
        shell.loses_sight_of(scene, &format!("{files} ready/in/.env"));
        scene
            .outside(
                "mv ~/.aws ~/.aws.old; mv ~/deep ~/deep.old; mv secrets kept; echo open > ~/last",
            )
            .ok();
        shell.sees("cat ~/last", "open");
        assert_eq!(
            shell.ask("cat ~/.aws.old/key ~/deep.old/down/key kept/key"),
            ""
        );
    });
}

#[test]
fn an_editors_copies_of_a_hidden_file_are_hidden_too() {
    each_user(|scene| {
        scene.set(
            json!({"filesystem": {"allowWrite": ["."], "denyRead": ["key", "**/.env", "~/token"]}}),
        );
        let copies = "key~ .key.swp a/.env.swp a/#.env# ~/token.lock ~/token.tmp.1";
        let make = format!("mkdir -p a; echo secret | tee {copies} key.pub");
        scene.refuses(
            &make,
            &copies
                .split(' ')
                .map(|copy| format!("cat {copy}\n"))
                .collect::<String>(),
        );
        scene.start_over("");
        let mut shell = Shell::inside(scene);
        scene.outside(&make).ok();
        shell.loses_sight_of(scene, copies);
        shell.sees("cat key.pub", "secret");
    });
}

/// Reads every file beneath the folder, and through each folder that it has ever opened, until told to stop.
const SPIN: &str = r#"
import os, sys
held, seen = [], set()
print("ready", flush=True)
while not os.path.exists("stop"):
    for folder, _, names in os.walk(sys.argv[1]):
        try:
            held = held[-8:] + [os.open(folder, os.O_PATH)]
        except OSError:
            pass
        for at in held:
            for name in names + ["key", "token"]:
                try:
                    with open(os.open(name, os.O_RDONLY, dir_fd=at)) as file:
                        seen.add(file.read()[:6])
                except OSError:
                    pass
print(*sorted(seen & {"secret", "public"}))
"#;

#[test]
fn outside_the_write_roots_a_reader_that_spins_never_sees_a_secret() {
    each_user(|scene| {
        let churn = "for i in $(seq 100); do
            sed -i s/x/y/ ~/key ~/token; rm -r ~/.aws ~/.config; mkdir -p ~/.aws ~/.config/tool
            echo secret | tee ~/.aws/key ~/.config/tool/token >/dev/null
        done; touch stop";
        let mask =
            json!({"files": [{"path": "~/token", "mode": "mask", "injectHosts": ["a.test"]}]});
        let network = json!({"allowedDomains": ["a.test"], "tlsTerminate": {}});
        let strict = json!({
            "filesystem": {"allowWrite": ["."], "denyRead": ["~/key", "~/.aws", "~/.config/tool/token"]},
            "credentials": mask, "network": network,
        });
        for (settings, seen) in [(strict, "public"), (json!({}), "public secret")] {
            scene.set(settings).start_over(
                "mkdir ~/.aws ~/.config; echo secret | tee ~/key ~/token; echo public > ~/open",
            );
            let mut reader = Talk::start(
                scene
                    .srt()
                    .args(["--quiet", "python3", "-c", SPIN])
                    .arg(&scene.home),
            );
            assert_eq!(reader.hear(), "ready");
            scene.outside(churn).ok();
            assert_eq!(reader.hear(), seen);
        }
    });
}

#[test]
fn what_lies_beside_a_hidden_file_follows_the_host() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["~/out"], "denyRead": ["~/key"]}}));
        scene.start_over("cd; mkdir out folder; echo 1 | tee key file folder/in gone; ln -s file link; mkfifo pipe; git init -q");
        let mut shell = Shell::inside(scene);
        let look = "cd; cat file link folder/in new cache.tmp; ls -AF | grep -v key; git -C folder rev-parse --show-prefix";
        for change in [
            "true",
            "cd; sed -i s/1/2/ file; echo 3 > new; rm gone; echo 4 > cache.tmp",
            "cd; rm -r folder link; mkdir folder gone; echo 5 > folder/in; ln -s new link",
            "cd; rm -r gone new; mkdir new; mv file gone",
        ] {
            scene.outside(change).ok();
            shell.sees(look, scene.outside(&format!("echo $({look})")).ok());
        }
        assert_eq!(
            shell.ask("touch ~/x ~/folder/x ~/new/x || echo refused"),
            "refused"
        );
        scene.outside("rm -r ~/out; mkdir ~/out").ok();
        shell.sees("echo made > ~/out/x && cat ~/out/x", "made");
    });
}

#[test]
fn a_write_root_that_the_host_remakes_stays_writable() {
    each_user(|scene| {
        scene
            .set(json!({"filesystem": {"allowWrite": ["build"]}}))
            .mkdir("build");
        let mut shell = Shell::inside(scene);
        scene.outside("rm -r build; mkdir build").ok();
        shell.sees("echo made > build/x; touch y; ls y; cat build/x", "made");
    });
}

#[test]
fn files_are_hidden_when_the_user_has_no_inotify_left() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["."], "denyRead": ["**/.env", "~/key"]}}));
        for (limit, left) in [("instances", 0), ("watches", 2)] {
            scene.start_over("mkdir -p a/b");
            // The limit is one of a user namespace of the test's own.
            let script = format!(
                "echo {left} > /proc/sys/user/max_inotify_{limit} && exec srt -q -s ../settings.json sh"
            );
            let mut limited = scene.command("unshare");
            limited.args(["--map-root-user", "sh", "-c", &script]);
            let mut shell = Shell::start(limited);
            scene
                .outside("echo secret | tee a/b/.env ~/key ~/open")
                .ok();
            shell.loses_sight_of(scene, "a/b/.env ~/key");
            shell.sees("cat ~/open", "secret");
        }
    });
}

#[test]
fn a_watcher_that_falls_behind_catches_up_and_one_that_dies_ends_the_sandbox() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["."], "denyRead": ["**/.env", "~/key"]}}));
        let mut shell = Shell::inside(scene);
        let is_watcher = |pid: &_| {
            std::fs::read_to_string(format!("/proc/{pid}/comm"))
                .is_ok_and(|name| name == "sandbox-watcher\n")
        };
        scene.outside("echo open > ~/first").ok();
        shell.sees("cat ~/first", "open");
        let watcher = descendants(shell.0.pid())
            .into_iter()
            .find(is_watcher)
            .unwrap();
        kill_process(watcher, Signal::STOP).unwrap();
        let flood = "seq $(($(cat /proc/sys/fs/inotify/max_queued_events) + 99)) | xargs touch";
        scene
            .outside(&format!("{flood}; mkdir a; echo secret | tee a/.env ~/key"))
            .ok();
        assert_eq!(shell.ask("cat ~/key"), "");
        kill_process(watcher, Signal::CONT).unwrap();
        shell.loses_sight_of(scene, "a/.env ~/key");
        kill_process(watcher, Signal::KILL).unwrap();
        assert_eq!(shell.0.end(), Some(125));
    });
}

#[test]
fn a_bundle_follows_the_host_too() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["."], "denyRead": [".env", "~/key"]}}));
        scene.start_over("echo secret 1 | tee .env ~/key ~/open");
        scene
            .runtime()
            .args(["bundle", "-s", "../settings.json", "-o", "../box", "sh"])
            .run()
            .ok();
        let mut run = scene.runtime();
        run.arg("--root")
            .arg(scene.base.join("state"))
            .args(["run", "../box"]);
        let mut shell = Shell::start(run);
        scene.outside("sed -i s/1/2/ .env ~/key ~/open").ok();
        shell.sees("cat ~/open", "secret 2");
        shell.loses_sight_of(scene, ".env ~/key");
        shell.0.hang_up();
    });
}

#[test]
fn a_denial_follows_a_symlink_that_the_host_makes_later() {
    each_user(|scene| {
        for (open, value) in [("allowWrite", json!(["."])), ("default", json!("allow"))] {
            scene.set(json!({"filesystem": {
                open: value, "denyWrite": ["locked", "keys/**/*.pem"], "denyRead": ["key"],
            }}));
            scene.start_over(
                "mkdir -p a b k/in; touch real other k/in/x.pem; echo secret > a/value",
            );
            let mut shell = Shell::inside(scene);
            assert!(shell.can("truncate -s1 real k/in/x.pem"));
            let links = "ln -s real locked; ln -s a/value key; ln -s k keys";
            scene.outside(links).ok();
            for act in ["truncate -s1 real", "mv a c", "rm k/in/x.pem", "mv k/in in"] {
                assert!(!shell.can(act), "{act}");
            }
            assert!(shell.can("truncate -s1 other k/in/x.txt && mv b c"));
            shell.loses_sight_of(scene, "a/value");
            scene.outside("ln -sfn other locked").ok();
            assert!(!shell.can("truncate -s1 other"));
        }
    });
}

#[test]
fn what_a_pattern_hides_through_a_later_symlink_cannot_be_carried_off() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["."], "denyRead": ["**/.env"]}}));
        scene.start_over("mkdir app a; echo secret > a/value");
        let mut shell = Shell::inside(scene);
        assert!(shell.can("mv a b && mv b a"));
        scene.outside("ln -s ../a/value app/.env").ok();
        assert!(!shell.can("mv a b"));
        shell.loses_sight_of(scene, "a/value");
    });
}

#[test]
fn without_namespaces_what_the_host_makes_later_is_refused() {
    each_user(|scene| {
        scene.set(json!({
            "filesystem": {"allowWrite": ["."], "denyRead": ["**/.env", "~/key"]},
            "enableWeakerNestedSandbox": true,
        }));
        scene.start_over("mkdir a");
        let mut bare = scene.command("probe");
        bare.args("under no-namespaces srt -q -s ../settings.json sh".split(' '));
        let mut shell = Shell::start(bare);
        scene.outside("echo secret | tee a/.env ~/key a/open").ok();
        assert_eq!(shell.ask("cat a/.env ~/key"), "");
        assert_eq!(shell.ask("cat a/open"), "secret");
        // openat2, with RESOLVE_NO_SYMLINKS.
        let open = |path| format!("probe call 437 -100 {path} words:0,0,4 24");
        assert!(!shell.can(&open("a/.env")));
        // Before Landlock's ABI 3 the call is refused whatever it names.
        assert_eq!(shell.can(&open("a/open")), srt_sys::landlock::abi() >= 3);
    });
}
