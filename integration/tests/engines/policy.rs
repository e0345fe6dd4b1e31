//! How a container gets its policy, and what holds under it.

use integration::engines::{Bundle, Cgroups, with_machine, with_machine_on};
use integration::hosts::SERVER;
use integration::{Run, eventually};
use serde_json::{Value, json};

use crate::promises::{self, ACTS, CONFINED, FREE};

pub const IDLE: &str = "exec sleep infinity";

pub fn reaches(bundle: &Bundle<'_>, host: &str) -> bool {
    bundle
        .exec(&format!("wget -qO- http://{host}"))
        .stdout
        .contains("hello")
}

pub fn hosts(names: &[&str]) -> Value {
    json!({"network": {"allowedDomains": names}})
}

#[test]
fn with_no_policy_a_container_has_its_files_but_no_network() {
    with_machine(&[], |machine| {
        let bundle = machine.bundle("one");
        assert_eq!(
            bundle.run(ACTS).ok(),
            "allowed-write denied-write denied-read protected-name end"
        );
        assert!(machine.internet.seen().lookups.is_empty());
        promises::prepare(machine);
        assert_eq!(bundle.run(ACTS).ok(), FREE);
    });
}

#[test]
fn a_presets_folders_are_file_rules() {
    with_machine(&[], |machine| {
        let mut bundle = machine.bundle("one");
        bundle.settings(json!({"presets": ["npm"]}));
        bundle.run("mkdir ~/.npm").ok();
        bundle.run("touch /other").fails();
    });
}

/// A pod's next member takes its names from that file.
#[test]
fn a_hosts_file_with_only_loopback_names_cannot_be_written_either() {
    with_machine(&[], |machine| {
        let mut bundle = machine.bundle("one");
        bundle.settings(json!({})).spec["hostname"] = json!("box");
        std::fs::write(bundle.root.join("etc/hosts"), "127.0.0.1 localhost box\n").unwrap();
        let add = |file: &str| format!("echo 203.0.113.99 allowed.test >> /etc/{file}");
        bundle.run(&add("other")).ok();
        bundle.run(&add("hosts")).fails();
    });
}

#[test]
fn exec_keeps_its_own_java_options_beside_the_key_store() {
    with_machine(&[], |machine| {
        let mut bundle = machine.bundle("one");
        bundle
            .settings(json!({"network": {"tlsTerminate": {}}}))
            .push("/process/env", json!("JAVA_TOOL_OPTIONS=-Xmx1g"))
            .start("sleep 600");
        for (flags, own) in [("", "-Xmx1g"), ("--env JAVA_TOOL_OPTIONS=-Xmx4g", "-Xmx4g")] {
            assert_eq!(
                bundle.exec_with(flags, "echo $JAVA_TOOL_OPTIONS").ok(),
                format!("{own} -Djavax.net.ssl.trustStore=/dev/srt/ca-bundle.jks")
            );
        }
        bundle.verb("delete --force").ok();
    });
}

#[test]
fn annotations_choose_among_the_profiles_and_only_narrow_them() {
    with_machine(&[], |machine| {
        machine.write(
            "/etc/srt-runtime/config.json",
            include_str!("../../../deploy/config.json"),
        );
        machine.add_profile(
            "offline",
            include_str!("../../../deploy/profiles/offline.json"),
        );
        machine.add_profile("test", promises::settings());
        let mut bundle = machine.bundle("one");
        let offline = "allowed-write denied-write denied-read end";
        assert_eq!(bundle.run(ACTS).ok(), offline);
        let wide = json!({"network": {"allowedDomains": ["*.test", SERVER]}, "filesystem": {"allowWrite": ["/"], "allowRead": ["/secrets"]}});
        assert_eq!(bundle.settings(wide).run(ACTS).ok(), offline);
        bundle.spec["annotations"]["io.srt.profile"] = json!("test");
        assert_eq!(bundle.run(ACTS).ok(), CONFINED);
        assert_eq!(
            bundle.settings(json!({"filesystem": {}})).run(ACTS).ok(),
            "end"
        );

        for (settings, named) in [
            (
                json!({"network": {"parentProxy": {"http": "http://proxy.test:3128"}}}),
                "parentProxy",
            ),
            (json!({"network": {"publish": [80]}}), "network.publish"),
            (json!({"network": {"allowedDomain": []}}), "allowedDomain"),
            (json!({"devices": ["/dev/kvm"]}), "devices"),
        ] {
            bundle.settings(settings).run("true").exits(1).says(named);
        }
        machine.write(
            "/etc/srt-runtime/config.json",
            r#"{"defaultProfil": "unconfined"}"#,
        );
        bundle
            .run("true")
            .exits(1)
            .says("/etc/srt-runtime/config.json")
            .says("defaultProfil");
        assert_eq!(machine.leftovers(), "");
    });
}

#[test]
fn root_inside_cannot_undo_the_policy() {
    with_machine(&[], |machine| {
        promises::prepare(machine);
        let mut bundle = machine.bundle("one");
        for set in ["bounding", "effective", "permitted"] {
            for name in [
                "CAP_NET_ADMIN",
                "CAP_SYS_CHROOT",
                "CAP_SYS_PTRACE",
                "CAP_DAC_READ_SEARCH",
            ] {
                bundle.push(&format!("/process/capabilities/{set}"), json!(name));
            }
        }
        bundle
            .push("/linux/namespaces", json!({"type": "network"}))
            .start(IDLE);
        let attempts = r#"exec 2>/dev/null
            ip link set lo down && echo link; chroot / true && echo chroot; mknod node c 1 3 && echo mknod
            unshare -U true && echo unshare; mount -t tmpfs tmpfs /tmp && echo mount
            for pid in $(pidof srt-guard); do cat /proc/$pid/environ >/dev/null && echo guard; done; echo end"#;
        let flags = "--cap CAP_SYS_ADMIN";
        assert_eq!(
            bundle.exec_with(flags, attempts).ok(),
            "link\nchroot\nmknod\nunshare\nmount\nend"
        );
        bundle.verb("delete --force").ok();
        bundle.settings(promises::settings()).start(IDLE);
        bundle.exec("pidof srt-guard").ok();
        assert_eq!(
            bundle
                .exec_with(flags, &attempts.replace("node c", "other c"))
                .ok(),
            "end"
        );
    });
}

#[test]
fn a_container_that_no_policy_could_hold_is_refused() {
    with_machine(&[], |machine| {
        let mut bundle = machine.bundle("one");
        bundle.run("true").ok();
        let plain = bundle.spec.clone();
        let mut refused = |change: &dyn Fn(&mut Bundle<'_>), cause| {
            bundle.spec = plain.clone();
            change(&mut bundle);
            bundle.run("true").exits(1).says(cause);
        };
        refused(
            &|bundle| _ = bundle.without_namespace("pid"),
            "pid namespace",
        );
        refused(
            &|bundle| {
                _ = bundle
                    .push(
                        "/linux/namespaces",
                        json!({"type": "pid", "path": "/proc/1/ns/pid"}),
                    )
                    .spec["linux"]["namespaces"]
                    .as_array_mut()
                    .unwrap()
                    .remove(0)
            },
            "pid namespace",
        );
        refused(
            &|bundle| _ = bundle.push("/process/capabilities/bounding", json!("CAP_SYS_ADMIN")),
            "privileged",
        );
        refused(
            &|bundle| {
                _ = bundle.push(
                    "/linux/resources/devices",
                    json!({"allow": true, "access": "rwm"}),
                )
            },
            "privileged",
        );
        refused(
            &|bundle| bundle.spec["linux"]["rootfsPropagation"] = json!("rshared"),
            "shared",
        );
        assert_eq!(machine.leftovers(), "");
    });
}

#[test]
fn the_guard_acts_as_each_caller_and_its_process_stays_out_of_the_way() {
    with_machine(&[], |machine| {
        let mut bundle = machine.bundle("one");
        bundle
            .settings(promises::settings())
            .start("echo $$; exec sleep infinity");
        eventually("the workload is the first process", || {
            bundle.output() == "1\n"
        });
        bundle
            .exec("mkdir -m 755 private && touch private/file")
            .ok();
        bundle.exec_with("--user 1000:2000", "touch mine").ok();
        assert_eq!(bundle.exec("stat -c %u:%g mine").ok(), "1000:2000");
        bundle
            .exec_with("--user 1000:2000", "touch private/other")
            .fails()
            .says("Permission denied");
        // One command's server outlives it, and the next can reach it and end it.
        bundle.exec("httpd -p 80 -h /etc").ok();
        bundle
            .exec("wget -Y off -qO- http://127.0.0.1/passwd | grep root && kill $(pidof httpd | xargs -n1 | sort -n | head -1)")
            .ok();
        assert_eq!(bundle.state()["status"], "running");
    });
}

#[test]
fn a_container_pauses_while_the_guard_holds_its_calls() {
    for cgroups in [Cgroups::All, Cgroups::Unified] {
        with_machine_on(cgroups, &[], |machine| {
            let mut bundle = machine.bundle("one");
            // Opening the FIFO waits in the guard for a reader.
            let script = "mkfifo pipe; echo through >pipe & while :; do echo >>count; done";
            bundle.settings(promises::settings()).start(script);
            let count = || {
                std::fs::metadata(bundle.root.join("workspace/count")).map_or(0, |file| file.len())
            };
            eventually("it is at work", || count() > 100);
            bundle.verb("pause").ok();
            let reached = count();
            assert_eq!(bundle.state()["status"], "paused");
            assert_eq!(count(), reached);
            bundle.verb("resume").ok();
            eventually("it goes on", || count() > reached);
            assert_eq!(bundle.exec("cat pipe").ok(), "through");
            bundle.verb("pause").ok();
            bundle.verb("delete --force").ok();
            machine.wait_until_clean();
        });
    }
}

#[test]
fn the_engines_hosts_file_is_read_at_start_and_not_again() {
    with_machine(&[], |machine| {
        let mut bundle = machine.bundle("one");
        machine.write("one/hosts", "");
        bundle
            .bind("hosts", "/etc/hosts")
            .settings(hosts(&["absent.test", "absent-too.test"]))
            .create(IDLE)
            .ok();
        machine.write("one/hosts", format!("{SERVER} absent.test\n"));
        bundle.verb("start").ok();
        bundle.exec("echo >>/etc/hosts").fails();
        machine.write(
            "one/hosts",
            format!("{SERVER} absent.test absent-too.test\n"),
        );
        assert!(reaches(&bundle, "absent.test") && !reaches(&bundle, "absent-too.test"));
    });
}

#[test]
fn an_image_needs_nothing_but_its_program_and_keeps_its_network_sysctls() {
    with_machine(&[], |machine| {
        let mut bundle = machine.bundle("one");
        machine
            .sh("cd one/rootfs; mv bin/busybox ..; rm -r ./*; mv ../busybox .")
            .ok();
        bundle.spec["process"]["args"] = json!(["/busybox", "wget", "-qO-", "http://allowed.test"]);
        assert_eq!(
            bundle.settings(promises::settings()).run("").ok(),
            "hello from allowed.test"
        );
        bundle.spec["linux"]["sysctl"] = json!({"net.ipv4.ip_unprivileged_port_start": "7"});
        bundle.spec["process"]["args"] = json!([
            "/busybox",
            "cat",
            "/proc/sys/net/ipv4/ip_unprivileged_port_start"
        ]);
        assert_eq!(
            bundle
                .push("/linux/namespaces", json!({"type": "network"}))
                .run("")
                .ok(),
            "7"
        );
    });
}

#[test]
fn an_update_changes_the_network_rules_within_the_profile() {
    with_machine(&[], |machine| {
        machine.add_profile("two", hosts(&["a.test", "b.test"]));
        let mut bundle = machine.bundle("one");
        bundle.spec["annotations"]["io.srt.profile"] = json!("two");
        bundle.settings(hosts(&["a.test"])).start(IDLE);
        let reached = || ["a.test", "b.test", "c.test"].map(|host| reaches(&bundle, host));
        assert_eq!(reached(), [true, false, false]);
        machine.write("new.json", hosts(&["b.test", "c.test"]).to_string());
        bundle.verb("update --settings new.json").ok();
        assert_eq!(reached(), [false, true, false]);
        machine.write("new.json", hosts(&["a.test", "http://"]).to_string());
        bundle
            .verb("update --settings new.json")
            .exits(1)
            .says("allowedDomains");
        assert_eq!(reached(), [false, true, false]);
        machine.write(
            "new.json",
            json!({"filesystem": {"allowWrite": ["/"]}}).to_string(),
        );
        bundle
            .verb("update --settings new.json")
            .exits(0)
            .says("cannot change")
            .says("filesystem");
        assert_eq!(reached(), [false; 3]);
    });
}

#[test]
fn a_grant_widens_a_container_within_the_profile() {
    with_machine(&[], |machine| {
        let files = |paths: &[&str]| json!({"allowWrite": paths});
        machine.add_profile("two", json!({"network": {"allowedDomains": ["a.test", "b.test"]}, "filesystem": files(&["/tmp", "/etc"])}));
        let mut bundle = machine.bundle("one");
        bundle.spec["annotations"]["io.srt.profile"] = json!("two");
        bundle
            .settings(
                json!({"network": {"allowedDomains": ["a.test"]}, "filesystem": files(&["/tmp"])}),
            )
            .start(IDLE);
        let can = || {
            [
                reaches(&bundle, "b.test"),
                bundle.exec("touch /etc/new").code == Some(0),
            ]
        };
        assert_eq!(can(), [false; 2]);
        for (verb, expected) in [("allow", true), ("revoke", false)] {
            for grant in ["connect b.test", "write /etc"] {
                machine.runtime(&format!("{verb} --name one {grant}")).ok();
            }
            assert_eq!(can(), [expected; 2]);
        }
        for grant in ["connect c.test", "write /bin"] {
            machine
                .runtime(&format!("allow --name one {grant}"))
                .exits(2)
                .says("profile");
        }
    });
}

#[test]
fn a_mounted_secret_is_masked_but_not_one_that_the_user_could_not_read() {
    with_machine(&[], |machine| {
        let mut bundle = machine.bundle("one");
        machine.sh("mkdir -p one/volume/..data; printf real-token-value >one/volume/..data/token; ln -s ..data/token one/volume/token").ok();
        let mut settings = hosts(&["allowed.test"]);
        settings["credentials"] = json!({"allowPlaintextInject": true, "files": [{"path": "/run/secret/token", "mode": "mask"}]});
        bundle.bind("volume", "/run/secret").settings(settings);
        bundle.spec["process"]["user"] = json!({"uid": 1000, "gid": 1000});
        let seen = bundle.run(r#"cat /run/secret/..data/token; wget -qO- --header "Authorization: $(cat /run/secret/token)" http://allowed.test"#);
        assert!(!seen.ok().contains("real-token-value"));
        assert_eq!(
            machine.internet.seen().requests[0].header("authorization"),
            "real-token-value"
        );
        machine.sh("chmod 600 one/volume/..data/token").ok();
        bundle
            .run("true")
            .exits(1)
            .says("/run/secret/token")
            .says("Permission denied");
    });
}

#[test]
fn the_settings_limits_hold_and_the_sidecar_counts_against_them() {
    with_machine(&[], |machine| {
        let mut bundle = machine.bundle("one");
        let hog = "dd if=/dev/zero of=/dev/null bs=128M count=1";
        bundle.run(hog).ok();
        bundle
            .settings(json!({"resources": {"memory": "64M"}}))
            .run(hog)
            .exits(137);
        bundle
            .settings(json!({"resources": {"timeout": "100ms"}}))
            .run(IDLE)
            .exits(137);
        bundle.settings(json!({})).start(IDLE);
        let cgroup = |process: &str| {
            machine
                .sh(&format!("cat /proc/{process}/cgroup"))
                .ok()
                .to_owned()
        };
        assert_eq!(
            cgroup("$(pgrep -nx srt-sidecar)"),
            cgroup(&bundle.state()["pid"].to_string())
        );
        let held = machine
            .command("sh -c")
            .arg("readlink /proc/$(pgrep -nx srt-sidecar)/fd/[012]")
            .run();
        assert_eq!(held.ok(), "/dev/null\n/dev/null\n/dev/null");
    });
}

#[test]
fn srt_inside_a_container_can_only_narrow() {
    with_machine(&[], |machine| {
        let mut bundle = machine.bundle("one");
        let mut outer = promises::settings();
        outer["network"]["allowedDomains"] = json!(["allowed.test", "second.test"]);
        bundle.bind("/usr", "/usr").settings(outer).start(IDLE);
        let inner = json!({"network": {"allowedDomains": ["allowed.test", "denied.test"]}, "filesystem": {"allowWrite": ["/workspace", "/tmp"], "denyWrite": ["/workspace/kept"]}});
        let nested = |script| {
            let mut command = machine.command(&format!(
                "srt-runtime exec one srt --quiet --settings-json {inner} /bin/sh -c"
            ));
            command.arg(format!("PATH=/bin; {script}")).run()
        };
        // Without a name server of its own, a nested sandbox is reached through its proxy.
        assert_eq!(
            nested(ACTS).ok().replace("plain-tcp ", ""),
            CONFINED.replace("plain-tcp ", "")
        );
        let narrowed = "wget -qO- http://second.test; touch kept && echo kept";
        assert_eq!(nested(narrowed).stdout, "");
        assert_eq!(bundle.exec(narrowed).ok(), "hello from second.test\nkept");
    });
}
