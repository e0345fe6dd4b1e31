//! Bundles whose root is the host's: a sandbox that lasts, with no root and no cgroup.

use std::process::Stdio;

use integration::engines::{Machine, with_machine};
use integration::{Outcome, Run};
use serde_json::{Value, json};

use crate::promises;

/// One user, at work in `~/work`.
struct Desk<'a> {
    machine: &'a Machine<'a>,
    root: bool,
}

impl Desk<'_> {
    fn command(&self, script: &str) -> std::process::Command {
        let mut command = if self.root {
            // As after a login, root has a supplementary group.
            self.machine.command("setpriv --groups 0 sh -ec")
        } else {
            self.machine.as_tester("sh -ec")
        };
        command.arg(format!("mkdir -p ~/work; cd ~/work; {script}"));
        command
    }

    fn sh(&self, script: &str) -> Outcome {
        self.command(script).run()
    }

    /// Writes the bundle `~/box`.
    fn bundle(&self, settings: Value, script: &str) {
        let mut command = self.command(r#"printf %s "$0" >~/settings; srt-runtime bundle -s ~/settings -o ~/box -- sh -c "$1""#);
        command.args([&settings.to_string(), script]).run().ok();
    }

    fn detach(&self) {
        let mut command = self.command("srt-runtime run --detach ~/box 2>~/errors");
        let status = command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .status()
            .unwrap();
        assert!(status.success(), "{:?}", self.sh("cat ~/errors"));
    }

    fn exec(&self, script: &str) -> Outcome {
        self.command(r#"srt-runtime exec box sh -c "$0""#)
            .arg(script)
            .run()
    }
}

fn each_desk(test: impl Fn(&Desk<'_>) + Send + Sync) {
    with_machine(&["curl"], |machine| {
        for root in [false, true] {
            eprintln!("as root: {root}");
            test(&Desk { machine, root });
            machine.wait_until_clean();
        }
    });
}

fn settings() -> Value {
    json!({"network": promises::settings()["network"], "filesystem": {"allowWrite": ["."], "denyRead": ["~/secret"]}})
}

const ACTS: &str = "exec 2>/dev/null
    curl -fs http://allowed.test; curl -fs http://denied.test; curl -fs --noproxy '*' http://203.0.113.10
    touch file && echo inside; touch ~/outside && echo outside; cat ~/secret; echo end";
const CONFINED: &str = "hello from allowed.test\ninside\nend";

#[test]
fn a_bundle_runs_under_its_settings_as_they_apply_today() {
    each_desk(|desk| {
        desk.bundle(settings(), &format!("{ACTS}; id -u; exit 7"));
        // The bundle has no mount for it, since it did not exist then.
        desk.sh("echo secret >~/secret").ok();
        assert_eq!(desk.sh(ACTS).ok().lines().count(), 7);
        let wanted = format!("{CONFINED}\n{}\n", desk.sh("id -u").ok());
        assert_eq!(desk.sh("srt-runtime run ~/box").exits(7).stdout, wanted);
        desk.bundle(json!({"resources": {"timeout": "100ms"}}), "sleep infinity");
        desk.sh("srt-runtime run ~/box").exits(124);
    });
}

#[test]
fn a_bundle_in_the_foreground_behaves_like_srt() {
    each_desk(|desk| {
        desk.bundle(settings(), "touch ~/outside");
        desk.sh("srt-runtime run ~/box")
            .exits(1)
            .says("the sandbox refused")
            .says("/outside");
        for (program, status) in [("absent", 127), ("/etc/passwd", 126)] {
            desk.sh(&format!(
                "srt-runtime bundle -s ~/settings -o ~/box {program}; srt-runtime run ~/box"
            ))
            .exits(status);
        }
        desk.sh("srt-runtime run ~/box </")
            .exits(125)
            .says("folder");
        desk.sh("srt-runtime run ~/absent")
            .exits(125)
            .says("absent");

        // Each run waits until the other has started.
        desk.bundle(settings(), "mktemp -p . run.XXXX >/dev/null; until [ $(ls run.* | wc -l) = 2 ]; do sleep 0.01; done");
        desk.sh("srt-runtime run ~/box & srt-runtime run ~/box; wait $!")
            .ok();

        desk.bundle(settings(), "trap 'echo interrupted; exit 3' INT; echo controlling >/dev/tty; sleep infinity & touch ready; wait");
        let typed = desk.sh(r"{ timeout 100 sh -c 'until [ -e ready ]; do sleep 0.01; done'; printf '\003'; } | script -qec 'exec srt-runtime run ~/box' /dev/null");
        assert!(
            typed.exits(3).stdout.contains("controlling") && typed.stdout.contains("interrupted"),
            "{typed:?}"
        );

        // The output ends only when no process holds it.
        let killed = "rm ready; srt-runtime run ~/box & until [ -e ready ]; do sleep 0.01; done; kill -KILL $!";
        desk.sh(killed).ok();
        desk.sh("srt-runtime delete --force $(srt-runtime list --quiet)")
            .ok();
    });
}

#[test]
fn a_server_survives_between_commands_in_a_detached_sandbox() {
    each_desk(|desk| {
        desk.sh("echo secret >~/secret").ok();
        let mut settings = settings();
        settings["network"]["publish"] = json!(["8080:8000"]);
        desk.bundle(settings, "exec sleep infinity");
        desk.detach();
        assert_eq!(desk.exec(ACTS).ok(), CONFINED);
        desk.exec("echo served >index.html; busybox httpd -p 8000")
            .ok();
        assert_eq!(desk.exec("curl -fs http://localhost:8000").ok(), "served");
        assert_eq!(desk.sh("curl -fs http://localhost:8080").ok(), "served");
        assert_eq!(desk.sh("srt-runtime exec --tty box tty").ok(), "/dev/pts/0");
        desk.sh("srt-runtime exec box true </")
            .exits(255)
            .says("folder");
        assert!(desk.sh("srt-runtime ps box").ok().contains("httpd"));

        desk.sh(r#"echo '{"network": {"allowedDomains": ["denied.test"]}}' >~/new; srt-runtime update --settings ~/new box"#).ok();
        assert_eq!(desk.exec(ACTS).ok(), "hello from denied.test\ninside\nend");
        desk.sh("srt-runtime kill box").ok();
        assert!(
            desk.sh("srt-runtime events box")
                .ok()
                .contains(r#""target":"denied.test:80""#)
        );
        desk.sh("srt-runtime delete box").ok();
    });
}

#[test]
fn a_sandbox_cannot_reach_the_state_that_says_how_it_is_entered() {
    each_desk(|desk| {
        let state = if desk.root {
            "/run/srt-runtime"
        } else {
            "/run/user/4242/srt-runtime"
        };
        desk.bundle(
            json!({"filesystem": {"allowWrite": ["/run", "~"]}}),
            "exec sleep infinity",
        );
        desk.detach();
        desk.sh(&format!("cat {state}/box/policy.json")).ok();
        desk.exec(&format!("touch {state}-beside")).ok();
        for act in [
            format!("cat {state}/box/policy.json"),
            format!("mv {state} {state}-old"),
            "echo >>~/box/config.json".into(),
            "mkdir -p ~/.config/srt-runtime".into(),
        ] {
            desk.exec(&act).fails();
        }
        desk.sh("srt-runtime delete --force box").ok();
    });
}

#[test]
fn a_masked_variable_comes_from_whoever_runs_the_bundle_and_is_stored_nowhere() {
    each_desk(|desk| {
        let mut settings = settings();
        settings["credentials"] =
            json!({"allowPlaintextInject": true, "envVars": [{"name": "TOKEN", "mode": "mask"}]});
        desk.bundle(settings, "exec sleep infinity");
        desk.sh("TOKEN=real-token-value srt-runtime run --detach ~/box </dev/null >/dev/null 2>&1")
            .ok();
        let seen = desk.exec(r#"curl -fs -H "Authorization: $TOKEN" http://allowed.test; cat /proc/[0-9]*/environ; true"#);
        assert!(!seen.ok().contains("real-token-value"));
        assert_eq!(
            desk.machine.internet.take_seen().requests[0].header("authorization"),
            "real-token-value"
        );
        desk.machine
            .sh("grep -rs real-token-value /run /home")
            .exits(1);
        desk.sh("srt-runtime delete --force box").ok();
    });
}

#[test]
fn limits_hold_for_root_and_refuse_the_start_of_a_user_who_has_no_cgroup() {
    each_desk(|desk| {
        let hog = "dd if=/dev/zero of=/dev/null bs=128M count=1";
        let forks = "for i in 1 2 3 4 5 6 7 8 9 10 11 12; do sleep 600 >&- 2>&- & done";
        for (limits, script, key) in [
            (json!({"memory": "64M"}), hog, "resources.memory"),
            (json!({"pids": 4}), forks, "resources.pids"),
        ] {
            desk.sh(&format!("srt --settings-json {{}} sh -c '{script}'"))
                .ok();
            let settings = json!({"resources": limits});
            desk.bundle(settings.clone(), script);
            let local = format!("srt --settings-json '{settings}' sh -c '{script}'");
            let (local, bundled) = (desk.sh(&local), desk.sh("srt-runtime run ~/box"));
            if !desk.root {
                local.exits(125).says(key);
                bundled.exits(125).says(key);
            } else if script == hog {
                local.exits(137).says(key);
                bundled.exits(137).says(key);
            } else {
                local.fails().says("fork");
                bundled.fails().says("fork");
            }
        }
        if desk.root {
            let show = r#"cat /sys/fs/cgroup/*/srt-[0-9a-f]*/cpu.cfs_quota_us /sys/fs/cgroup/srt-[0-9a-f]*/cpu.max 2>&- | cut -d" " -f1"#;
            assert_eq!(
                desk.sh(&format!(
                    r#"srt --settings-json '{{"resources": {{"cpus": 0.5}}}}' sh -c '{show}'"#
                ))
                .ok(),
                "50000"
            );
        }
    });
}

#[test]
fn doctor_says_what_works_and_how_to_get_the_rest() {
    each_desk(|desk| {
        let check = |outcome: &Outcome, name: &str| {
            let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
            let found = report["checks"]
                .as_array()
                .unwrap()
                .iter()
                .find(|check| check["name"] == name);
            (report["sandbox"].clone(), found.unwrap().clone())
        };
        let report = desk.sh("srt-runtime doctor --json");
        for name in [
            "user namespaces",
            "Landlock",
            "seccomp notification",
            "write rules",
            "read rules",
            "protected names",
            "private network",
        ] {
            let (level, check) = check(report.exits(0), name);
            assert_eq!(
                (level, &check["ok"]),
                (json!("full"), &json!(true)),
                "{check}"
            );
        }
        assert_eq!(check(&report, "memory limit").1["ok"], desk.root);
        assert!(
            desk.sh("srt-runtime doctor")
                .ok()
                .ends_with("A sandbox can run here.")
        );

        // The limit is that of the user namespace made here.
        let report = desk.sh("unshare -Ur sh -c 'echo 0 >/proc/sys/user/max_user_namespaces; srt-runtime doctor --json'");
        let (level, namespaces) = check(report.exits(0), "user namespaces");
        assert_eq!(
            (level, &check(&report, "private network").1["ok"]),
            (json!("weaker"), &json!(false))
        );
        assert!(
            namespaces["fix"]
                .as_str()
                .unwrap()
                .contains("user.max_user_namespaces")
        );

        let alone = desk.sh("cp /usr/local/bin/srt-runtime .; PATH=/absent ./srt-runtime doctor");
        assert!(
            alone
                .exits(1)
                .stdout
                .ends_with("No sandbox can run here.\n")
        );
    });
}

#[test]
fn a_hidden_path_stays_hidden_when_its_type_has_changed_since_the_plan() {
    let (file, folder) = (
        "echo key > ~/secret",
        "mkdir ~/secret; echo key > ~/secret/a",
    );
    let read = "grep -rhs key ~/secret || echo hidden";
    each_desk(|desk| {
        for (before, after) in [(file, folder), (folder, file)] {
            desk.sh(&format!("rm -rf ~/secret ~/box; {before}")).ok();
            desk.bundle(settings(), read);
            desk.sh(&format!("rm -r ~/secret; {after}")).ok();
            assert_eq!(desk.sh("srt-runtime run ~/box").ok(), "hidden");
            assert_eq!(desk.sh(read).ok(), "key");
        }
    });
}
