//! What the author of a Pod or an image may choose never widens the operator's profile.

use integration::engines::with_machine;
use integration::hosts::SERVER;
use serde_json::json;

use crate::policy::{IDLE, hosts, reaches};

#[test]
fn a_link_in_a_volume_cannot_put_a_mount_over_proc() {
    with_machine(&[], |machine| {
        let mut bundle = machine.bundle("one");
        machine
            .sh("cd one; mkdir -p a/real b/1/fd; ln -s 1 b/self")
            .ok();
        bundle.bind("a", "/a").bind("b", "/a/x");
        for target in ["/a/real", "/proc", "/proc/driver", "/proc/1/task"] {
            machine.sh(&format!("ln -sfn {target} one/a/x")).ok();
            let outcome = bundle.run("true");
            if target == "/a/real" {
                outcome.ok();
            } else {
                outcome.exits(1).says("/proc");
            }
        }
    });
}

#[test]
fn an_images_link_does_not_widen_a_write_rule() {
    with_machine(&[], |machine| {
        let mut bundle = machine.bundle("one");
        bundle.settings(json!({"filesystem": {"allowWrite": ["/data"]}}));
        machine.sh("mkdir -p one/rootfs/data/etc").ok();
        bundle.run("touch /data/etc/file").ok();
        machine
            .sh("rm -r one/rootfs/data; ln -s / one/rootfs/data")
            .ok();
        bundle.run("touch /data/etc/file").fails().says("left out");
    });
}

#[test]
fn another_spelling_does_not_unmask_a_file() {
    with_machine(&[], |machine| {
        let masking = |file| json!({"network": {"allowedDomains": ["a.test"]}, "credentials": {"allowPlaintextInject": true, "files": [file]}});
        machine.write("one/rootfs/token", "real-token-value");
        let mut bundle = machine.bundle("one");
        bundle.settings(masking(
            json!({"path": "/workspace/../token", "mode": "mask", "extract": "(nomatch)", "onExtractNoMatch": "warn"}),
        ));
        assert_eq!(bundle.run("cat /token").ok(), "real-token-value");
        machine.add_profile("masked", masking(json!({"path": "/token", "mode": "mask"})));
        bundle.spec["annotations"]["io.srt.profile"] = json!("masked");
        assert!(!bundle.run("cat /token").ok().contains("real-token-value"));
    });
}

#[test]
fn an_update_does_not_lift_the_policys_limits() {
    with_machine(&[], |machine| {
        let mut bundle = machine.bundle("one");
        bundle
            .settings(json!({"resources": {"memory": "64M"}}))
            .start(IDLE);
        for (asked, bytes) in [("1G", 64 << 20), ("48M", 48 << 20)] {
            bundle.verb(&format!("update --memory {asked}")).ok();
            assert!(
                bundle
                    .verb("events --stats")
                    .ok()
                    .contains(&format!(r#""limit":{bytes}"#))
            );
        }
    });
}

#[test]
fn the_sidecar_is_not_root_and_binds_no_port_that_the_container_could_not() {
    with_machine(&[], |machine| {
        let mut bundle = machine.bundle("one");
        bundle
            .settings(json!({"network": {"publish": ["443:8000"]}}))
            .start(IDLE);
        let status =
            machine.sh("grep -E '^(Uid|CapPrm)' /proc/$(pgrep -x srt-sidecar)/status | cut -f 2");
        assert_eq!(status.ok(), "65534\n0000000000000020");
        bundle.verb("delete --force").ok();
        bundle.spec["process"]["user"]["uid"] = json!(1000);
        bundle.run("true").exits(1).says("443");
    });
}

#[test]
fn the_node_can_keep_a_container_from_choosing_where_a_name_leads() {
    with_machine(&[], |machine| {
        let mut bundle = machine.bundle("one");
        machine.write("one/hosts", format!("{SERVER} absent.test\n"));
        bundle
            .bind("hosts", "/etc/hosts")
            .settings(json!({"network": {"allowedDomains": ["absent.test", "a.test"]}}));
        let script = "wget -qO- http://absent.test; wget -qO- http://a.test";
        assert_eq!(
            bundle.run(script).ok(),
            "hello from absent.test\nhello from a.test"
        );
        machine.configure(json!({"resolvConf": "/etc/resolv.conf"}));
        assert_eq!(bundle.run(script).ok(), "hello from a.test");
    });
}

#[test]
fn an_images_own_files_and_variables_do_not_steer_the_policy() {
    with_machine(&[], |machine| {
        let mut bundle = machine.bundle("one");
        bundle.spec["mounts"].as_array_mut().unwrap().pop();
        machine.write("one/rootfs/etc/hosts", "203.0.113.99 absent.test\n");
        machine.write("one/rootfs/etc/resolv.conf", "nameserver 203.0.113.99\n");
        machine
            .sh(&format!(
                "mkdir host; ln -s {}/host one/rootfs/out",
                machine.folder.display()
            ))
            .ok();
        bundle.push("/process/env", json!("http_proxy=http://proxy.test:3128"));
        let settings = json!({"network": {"allowedDomains": ["absent.test", "allowed.test"]}, "filesystem": {"allowWrite": ["/out"]}});
        bundle.settings(settings).start(IDLE);
        assert!(reaches(&bundle, "allowed.test") && !reaches(&bundle, "absent.test"));
        assert!(machine.internet.seen().proxied.is_empty());
        bundle.exec("touch /out/file").fails();
        assert_eq!(machine.sh("ls -A host").ok(), "");
    });
}

#[test]
fn real_servers_are_verified_by_the_hosts_trust_and_never_by_the_images() {
    with_machine(&["curl"], |machine| {
        let mut bundle = machine.bundle("one");
        let ca = machine.internet.ca.display();
        machine
            .sh(&format!(
                "install -D {ca} one/rootfs/etc/ssl/certs/ca-certificates.crt"
            ))
            .ok();
        let mut settings = hosts(&["allowed.test"]);
        settings["network"]["tlsTerminate"] = json!({});
        bundle
            .bind("/usr", "/usr")
            .settings(settings)
            .run("curl -fsS https://allowed.test")
            .fails()
            .says("502");
        let trusting = machine.sh(&format!("SSL_CERT_FILE={ca} srt-runtime run ./one"));
        assert_eq!(trusting.ok(), "hello from allowed.test");
    });
}
