//! A real podman, as root and rootless. `SRT_TEST_PATH` can put another release first.

use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use integration::engines::{IMAGE, Machine, with_machine};
use integration::{Outcome, Run, eventually};
use serde_json::json;

use crate::promises::{self, ACTS, CONFINED, FREE};

const PROFILE: &str = "--annotation io.srt.profile=test";

pub struct Podman<'a> {
    machine: &'a Machine<'a>,
    rootless: bool,
}

impl Podman<'_> {
    pub fn command(&self, arguments: &str) -> Command {
        let line = format!("podman --runtime srt {}", arguments.replace("IMAGE", IMAGE));
        let mut command = if self.rootless {
            self.machine.as_tester(&line)
        } else {
            self.machine.command(&line)
        };
        command.env("CONTAINERS_CONF", "/etc/containers/containers.conf");
        command
    }

    pub fn run(&self, arguments: &str) -> Outcome {
        self.command(arguments).run()
    }

    pub fn script(&self, arguments: &str, script: &str) -> Outcome {
        self.command(arguments).args(["sh", "-c", script]).run()
    }
}

pub fn with_podman(rootless: bool, test: impl FnOnce(&Machine<'_>, &Podman<'_>) + Send) {
    with_machine(&["podman", "slirp4netns", "newuidmap"], |machine| {
        promises::prepare(machine);
        let program = machine.sh("command -v podman");
        let prefix = program.ok().trim_end_matches("/bin/podman");
        // The machine has no systemd, and its root may not raise limits.
        let host = format!(
            r#"[containers]
            default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
            [network]
            default_rootless_network_cmd = "slirp4netns"
            [engine]
            cgroup_manager = "cgroupfs"
            events_logger = "none"
            infra_image = "{IMAGE}"
            conmon_path = ["{prefix}/bin/conmon"]
            helper_binaries_dir = ["{prefix}/lib/podman", "{prefix}/libexec/podman", "/usr/libexec/podman", "/usr/bin"]
            "#
        );
        machine.write(
            "/etc/containers/containers.conf",
            host + include_str!("../../../deploy/containers.conf"),
        );
        machine.write(
            "/etc/containers/policy.json",
            r#"{"default": [{"type": "insecureAcceptAnything"}]}"#,
        );
        let podman = Podman { machine, rootless };
        podman
            .command("load --input")
            .arg(machine.image())
            .run()
            .ok();
        test(machine, &podman);
        podman.run("pod rm --all --force --time 0").ok();
        podman.run("rm --all --force --time 0").ok();
        machine.wait_until_clean();
    });
}

fn policy_holds(machine: &Machine<'_>, podman: &Podman<'_>) {
    assert_eq!(podman.script("run --rm IMAGE", ACTS).ok(), FREE);
    // In the last case podman connects the network only after `create`.
    let own_users = if podman.rootless {
        "--userns keep-id"
    } else {
        "--uidmap 0:500000:65536"
    };
    for flags in ["", "--network host --user 1000", own_users] {
        assert_eq!(
            podman
                .script(&format!("run --rm {PROFILE} {flags} IMAGE"), ACTS)
                .ok(),
            CONFINED,
            "{flags}"
        );
    }

    let mut settings = promises::settings();
    settings["network"]["publish"] = json!([8000]);
    let encoded = BASE64_STANDARD.encode(settings.to_string());
    let flags = format!(
        "--name web --read-only --tmpfs /workspace -p 8080:8000 --annotation io.srt.settings={encoded}"
    );
    podman
        .run(&format!(
            "run --detach {flags} IMAGE httpd -f -p 8000 -h /etc"
        ))
        .ok();
    for flags in ["", "--privileged", "--user 1000"] {
        podman.run("exec web rm -f /workspace/file").ok();
        assert_eq!(
            podman.script(&format!("exec {flags} web"), ACTS).ok(),
            CONFINED,
            "{flags}"
        );
    }
    assert_eq!(podman.run("exec --tty web tty").ok().trim(), "/dev/pts/0");
    assert_eq!(
        podman
            .script(&format!("run --rm --tty {PROFILE} IMAGE"), "tty >/dev/tty")
            .ok()
            .trim(),
        "/dev/pts/0"
    );
    let fetch = || {
        machine
            .sh("busybox wget -qO- http://127.0.0.1:8080/passwd")
            .stdout
    };
    eventually("the published port answers", || {
        fetch().starts_with("root:")
    });

    podman
        .script(
            "run --rm --network none --annotation io.srt.profile=test IMAGE",
            "exit 7",
        )
        .exits(7);
    podman
        .run(&format!("run --rm {PROFILE} --network none IMAGE absent"))
        .exits(127);
    podman
        .run(&format!(
            "run --rm {PROFILE} --network none --privileged IMAGE true"
        ))
        .says("privileged");
    podman
        .run(&format!(
            "run --rm {PROFILE} --network none --pid host IMAGE true"
        ))
        .says("pid namespace");
}

#[test]
fn the_policy_holds_as_root() {
    with_podman(false, policy_holds);
}

#[test]
fn the_policy_holds_rootless() {
    with_podman(true, |machine, podman| {
        policy_holds(machine, podman);
        machine.write("/home/tester/.config/srt-runtime/profiles/own.json", "{}");
        podman
            .run("run --rm --network none --annotation io.srt.profile=own IMAGE true")
            .ok();
    });
}

#[test]
fn each_member_of_a_pod_keeps_its_own_policy() {
    with_podman(false, |_, podman| {
        podman.run("pod create --name pod --infra-image IMAGE").ok();
        podman.run("run --detach --pod pod --name free IMAGE").ok();
        podman
            .run(&format!(
                "run --detach --pod pod --name held {PROFILE} IMAGE"
            ))
            .ok();
        assert_eq!(podman.script("exec free", ACTS).ok(), FREE);
        assert_eq!(podman.script("exec held", ACTS).ok(), CONFINED);
    });
}

#[test]
fn members_of_a_pod_share_localhost_and_its_declared_port_is_open() {
    for rootless in [false, true] {
        with_podman(rootless, |machine, podman| {
            let fetch = |port: u16| {
                machine
                    .sh(&format!(
                        "timeout 2 busybox wget -qO- http://127.0.0.1:{port}/passwd"
                    ))
                    .stdout
                    .starts_with("root:")
            };
            let local = "wget -Y off -qO- http://127.0.0.1:8000/passwd";
            podman
                .run("pod create --name pod --infra-image IMAGE -p 8080:8000")
                .ok();
            podman
                .run(&format!(
                    "run --detach --pod pod {PROFILE} IMAGE httpd -f -p 8000 -h /etc"
                ))
                .ok();
            eventually("the pod's port answers", || fetch(8080));
            podman
                .script(&format!("run --rm --pod pod {PROFILE} IMAGE"), local)
                .prints("root:");

            let containers = json!([
                {"name": "web", "image": IMAGE, "command": ["httpd", "-f", "-p", "8000", "-h", "/etc"], "ports": [{"containerPort": 8000, "hostPort": 8081}]},
                {"name": "other", "image": IMAGE},
            ]);
            let metadata = json!({"name": "played", "annotations": {"io.srt.profile": "test"}});
            machine.write("pod.json", json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": containers}}).to_string());
            podman.run("play kube pod.json").ok();
            eventually("the played pod's port answers", || fetch(8081));
            podman.script("exec played-other", local).prints("root:");
            assert_eq!(podman.script("exec played-other", ACTS).ok(), CONFINED);

            machine.add_profile("shut", json!({"network": {"declaredPorts": false}}));
            for (profile, port) in [("shut", 8082), ("test", 8083)] {
                podman.run(&format!("run --detach --annotation io.srt.profile={profile} -p {port}:8000 IMAGE httpd -f -p 8000 -h /etc")).ok();
            }
            eventually("the container's port answers", || fetch(8083));
            assert!(!fetch(8082));
        });
    }
}

#[test]
fn the_shipped_configuration_serves_a_rootless_user_and_a_build() {
    with_podman(true, |machine, podman| {
        machine.write(
            "/etc/srt-runtime/config.json",
            include_str!("../../../deploy/config.json"),
        );
        machine.add_profile(
            "offline",
            include_str!("../../../deploy/profiles/offline.json"),
        );
        machine.add_profile("agent", include_str!("../../../deploy/profiles/agent.json"));
        podman
            .script(
                "run --rm --annotation io.srt.profile=agent IMAGE",
                "echo >~/.profile-of-a-tool",
            )
            .ok();

        machine.write("build/Containerfile", format!("FROM {IMAGE}\nRUN wget -qO /workspace/page http://allowed.test && ! wget -q http://denied.test\n"));
        let build = |flags: &str| podman.run(&format!("build --no-cache {flags} build"));
        build("").fails();
        machine.write(
            "/etc/srt-runtime/build.json",
            r#"{"defaultProfile": "test"}"#,
        );
        build("--runtime-flag config=/etc/srt-runtime/build.json").ok();
    });
}

#[test]
fn srt_runs_weaker_under_podmans_own_seccomp_profile() {
    with_podman(false, |_, podman| {
        // The profile allows user namespaces, but the masked paths forbid a fresh /proc.
        assert_eq!(
            promises::under_weaker_srt(podman.command("run --rm")).ok(),
            CONFINED
        );
    });
}
