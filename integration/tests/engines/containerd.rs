//! A real containerd, by itself and under Docker.

use integration::engines::{IMAGE, with_machine};
use integration::{Run, eventually};

use crate::promises::{self, ACTS, CONFINED, FREE};

/// One plug-in would write to /opt.
const WITHOUT_KUBERNETES: &str =
    r#"disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]"#;

#[test]
fn the_policy_holds_under_ctr() {
    with_machine(&["containerd", "ctr"], |machine| {
        promises::prepare(machine);
        machine.start_containerd(WITHOUT_KUBERNETES);
        let ctr = |arguments: &str| machine.command(&format!("ctr {arguments}"));
        let run = |flags: &str, id: &str| {
            ctr(&format!(
                "run --runc-binary srt-runtime --net-host {flags} {IMAGE} {id}"
            ))
        };
        ctr("image import").arg(machine.image()).run().ok();

        let settings = format!("--annotation io.srt.settings={}", promises::settings());
        assert_eq!(
            run("--rm", "free").args(["sh", "-c", ACTS]).run().ok(),
            FREE
        );
        assert_eq!(
            run(&format!("--rm {settings}"), "held")
                .args(["sh", "-c", ACTS])
                .run()
                .ok(),
            CONFINED
        );
        run("--rm --annotation io.srt.profile=absent", "unknown")
            .run()
            .fails()
            .says("unknown profile");
        run(&format!("--rm --privileged {settings}"), "privileged")
            .run()
            .fails()
            .says("privileged");

        run(&format!("--detach {settings}"), "long").run().ok();
        assert_eq!(
            ctr("task exec --exec-id acts long sh -c")
                .arg(ACTS)
                .run()
                .ok(),
            CONFINED
        );
        ctr("task exec --exec-id status long sh -c")
            .arg("exit 5")
            .run()
            .exits(5);
        for verb in ["ps", "metrics", "pause", "resume", "kill --all"] {
            ctr(&format!("task {verb} long")).run().ok();
        }
        eventually("it stops", || {
            ctr("task list").run().stdout.contains("STOPPED")
        });
        ctr("task delete long").run();
        machine.wait_until_clean();
    });
}

#[test]
#[ignore = "needs Docker 24 or later on SRT_TEST_PATH, which Debian 12 does not have"]
fn the_policy_holds_under_docker() {
    with_machine(&["containerd", "dockerd", "docker"], |machine| {
        promises::prepare(machine);
        machine.shield_sysctls();
        machine.start_containerd(WITHOUT_KUBERNETES);
        machine.write(
            "/etc/docker/daemon.json",
            include_str!("../../../deploy/docker.json"),
        );
        machine.daemon(
            "dockerd",
            &mut machine.command("dockerd --containerd /run/containerd/containerd.sock"),
        );
        let docker = |arguments: &str| machine.command(&format!("docker {arguments}"));
        let run = |flags: &str| docker(&format!("run --runtime srt {flags} {IMAGE}"));
        eventually("Docker answers", || docker("info").run().code == Some(0));
        docker("load --input").arg(machine.image()).run().ok();

        assert_eq!(run("--rm").args(["sh", "-c", ACTS]).run().ok(), FREE);
        for network in ["bridge", "host"] {
            let flags = format!("--rm --network {network} --annotation io.srt.profile=test");
            assert_eq!(
                run(&flags).args(["sh", "-c", ACTS]).run().ok(),
                CONFINED,
                "{network}"
            );
        }
        // Docker's profile forbids user namespaces, so only programs that use the proxy get out.
        assert_eq!(
            promises::under_weaker_srt(docker("run --rm --runtime srt")).ok(),
            "allowed-host allowed-write end"
        );
        run("--detach --init --name long --annotation io.srt.profile=test")
            .run()
            .ok();
        assert_eq!(docker("exec long sh -c").arg(ACTS).run().ok(), CONFINED);
        for verb in [
            "top",
            "update --memory 64m --memory-swap 64m",
            "pause",
            "unpause",
            "restart",
            "stop",
            "rm",
        ] {
            docker(&format!("{verb} long")).run().ok();
        }
        machine.wait_until_clean();
    });
}
