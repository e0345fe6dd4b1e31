//! `allow` and `revoke`.

use integration::{Outcome, Run, Scene, Talk, each_user, eventually};
use serde_json::json;

/// A shell in a plain run of `srt`, which is older than every grant.
pub struct Shell(pub Talk);

impl Shell {
    pub fn start(scene: &Scene, flags: &[&str]) -> Self {
        let mut shell = Self(Talk::start(
            scene.srt().args(flags).args(["--quiet", "bash"]),
        ));
        assert!(shell.can("true"));
        shell
    }

    pub fn begin(&mut self, act: &str) {
        self.0
            .say(&format!("{{ {act}; }} >/dev/null 2>&1; echo $?"));
    }

    pub fn succeeded(&mut self) -> bool {
        self.0.hear().parse::<u8>().unwrap() == 0
    }

    pub fn can(&mut self, act: &str) -> bool {
        self.begin(act);
        self.succeeded()
    }
}

fn tool(scene: &Scene, line: &str) -> Outcome {
    scene.outside(&format!("srt-runtime {line}"))
}

#[test]
fn a_write_grant_holds_for_running_processes_and_lifts_nothing_beneath_it() {
    each_user(|scene| {
        scene
            .outside("mkdir -p ~/other/frozen ~/.ssh; echo dummy > ~/other/key; touch ~/other/old")
            .ok();
        scene.set(json!({"filesystem": {"allowWrite": ["."], "denyRead": ["~/other/key", "~/.ssh"], "denyWrite": ["~/other/frozen"]}}));
        let mut shell = Shell::start(scene, &["--violations", "../log"]);
        assert!(!shell.can("touch ~/other/a") && !shell.can("test -w ~/other"));
        tool(scene, "allow write ~/other").ok();
        assert!(shell.can(
            "test -w ~/other && echo 1 > ~/other/a && mkdir ~/other/b && mv ~/other/old ~/other/b"
        ));
        assert_eq!(scene.read("../home/other/a"), "1\n");
        for act in [
            "cat ~/other/key",
            "touch ~/other/frozen/a",
            "touch ~/other/.bashrc",
            "touch ~/a",
            "touch .bashrc",
        ] {
            assert!(!shell.can(act), "{act}");
        }
        for path in ["~/other/frozen", "~/other/.bashrc", ".bashrc"] {
            tool(scene, &format!("allow write {path}")).ok();
        }
        assert!(
            shell.can("touch ~/other/frozen/a ~/other/.bashrc .bashrc")
                && !shell.can("touch .zshrc")
        );
        tool(scene, "allow write ../settings.json")
            .exits(2)
            .says("settings file");

        assert!(shell.can("exec 7>> ~/other/a"));
        tool(scene, "revoke write ~/other").ok();
        assert!(
            !shell.can("touch ~/other/c")
                && !shell.can("test -w ~/other")
                && !shell.can("cat ~/other/key")
        );
        assert!(shell.can("echo open >&7") && shell.can("touch own"));
        shell.0.hang_up();
        let log = scene.read("../log");
        assert!(
            log.contains(r#""operation":"grant""#) && log.contains(r#""operation":"revoke""#),
            "{log}"
        );
    });
}

#[test]
fn the_working_directory_can_be_opened_and_closed_under_a_process() {
    each_user(|scene| {
        scene.set(json!({}));
        let mut shell = Shell::start(scene, &[]);
        assert!(!shell.can("touch a"));
        tool(scene, "allow write .").ok();
        assert!(shell.can("test -w . && touch a"));
        tool(scene, "revoke write .").ok();
        assert!(!shell.can("test -w .") && !shell.can("touch b"));
    });
}

#[test]
fn a_grant_above_the_workspace_keeps_its_secrets_hidden() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["."], "denyRead": ["**/.env", "~/.aws"]}}));
        scene
            .outside("echo dummy > .env; mkdir ~/.aws; echo dummy > ~/.aws/key")
            .ok();
        let mut shell = Shell::start(scene, &[]);
        tool(scene, "allow write ..").ok();
        assert!(shell.can("touch ~/a ../b $PWD/c d"));
        assert!(!shell.can("cat .env || cat $PWD/.env || cat ~/.aws/key"));
        scene.outside("sed -i s/dummy/new/ .env").ok();
        eventually("the saved file is hidden in both views", || {
            !shell.can("cat .env || cat $PWD/.env")
        });
    });
}

#[test]
fn a_read_grant_shows_that_path_alone_until_it_is_revoked() {
    each_user(|scene| {
        scene.outside("mkdir -p ~/docs/open; echo 1 | tee ~/docs/open/a ~/docs/open/key ~/docs/b .env plain").ok();
        scene.set(json!({"filesystem": {"allowWrite": ["."], "denyRead": ["~/docs", "~/docs/open/key", ".env"]}}));
        let mut shell = Shell::start(scene, &[]);
        for (path, file) in [
            ("~/docs/open", "~/docs/open/a"),
            (".env", ".env"),
            ("~/docs", "~/docs/b"),
        ] {
            assert!(!shell.can(&format!("cat {file}")), "{file}");
            tool(scene, &format!("allow read {path}")).ok();
            assert!(
                shell.can(&format!("cat {file}")) && !shell.can("cat ~/docs/open/key"),
                "{file}"
            );
        }
        for (path, file) in [
            ("~/docs", "~/docs/open/a"),
            (".env", ".env"),
            ("plain", "plain"),
        ] {
            tool(scene, &format!("revoke read {path}")).ok();
            assert!(!shell.can(&format!("cat {file}")), "{file}");
        }
    });
}

#[test]
fn a_planted_symlink_leads_no_grant_astray() {
    each_user(|scene| {
        let mut shell = Shell::start(scene, &[]);
        assert!(shell.can("ln -s ~ out"));
        tool(scene, "allow write out").exits(2).says("planted");
        assert!(!shell.can("touch out/a"));
    });
}

#[test]
fn hosts_and_ports_are_granted_and_a_revocation_closes_connections() {
    each_user(|scene| {
        let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let port = server.local_addr().unwrap().port();
        std::thread::spawn(move || {
            for stream in server.incoming().flatten() {
                std::thread::spawn(move || std::io::copy(&mut &stream, &mut &stream));
            }
        });
        let mut shell = Shell::start(scene, &[]);
        let (open, echo) = (
            format!("exec 7<> /dev/tcp/127.0.0.1/{port}"),
            "(echo hi >&7) && read -t 20 line <&7",
        );
        assert!(!shell.can(&open));
        tool(scene, &format!("allow connect localhost:{port}")).ok();
        assert!(shell.can(&open) && shell.can(echo));
        tool(scene, &format!("revoke connect localhost:{port}")).ok();
        eventually("the connection closes", || !shell.can(echo));
        assert!(!shell.can(&open));
        tool(scene, "allow connect 'a b'").exits(2).says("a b");

        let outside = std::net::TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .port();
        let reaches = || scene.outside(&format!("curl -fs localhost:{outside}")).code == Some(0);
        assert!(shell.can("python3 -m http.server 3000 & true") && !reaches());
        tool(scene, &format!("allow publish {outside}:3000")).ok();
        eventually("the server is reached", reaches);
        tool(scene, &format!("revoke publish {outside}:3000")).ok();
        eventually("the port closes", || !reaches());
    });
}

#[test]
fn save_keeps_the_files_comments_and_an_ambiguous_choice_lists_the_candidates() {
    each_user(|scene| {
        tool(scene, "allow connect a.test")
            .exits(2)
            .says("no sandbox");
        scene.write(
            &scene.settings,
            "{\n  // mine\n  \"filesystem\": {\"allowWrite\": [\".\"]}\n}\n",
        );
        let _shell = Shell::start(scene, &[]);
        scene.outside("mkdir sub ~/other; cd sub; srt-runtime allow --save write ~/other; srt-runtime allow --save connect a.test").ok();
        let saved = scene.read(&scene.settings);
        assert!(
            ["// mine", "~/other", "a.test"]
                .iter()
                .all(|text| saved.contains(text)),
            "{saved}"
        );
        scene.inside("touch ~/other/a").ok();
        let second = scene.detach(&[]);
        tool(scene, "allow connect b.test")
            .exits(2)
            .says("several")
            .says(&second.name)
            .says("bash");
        scene
            .runtime()
            .args(["allow", "--name", &second.name, "connect", "b.test"])
            .run()
            .ok();
    });
}
