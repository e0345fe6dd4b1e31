//! Ways in which images have got out of other runtimes, tried on a private copy of ours.

use integration::{Run, eventually};
use serde_json::json;

use crate::unconfined;

/// CVE-2019-5736
#[test]
fn a_container_cannot_overwrite_the_runtimes_binary() {
    unconfined(|machine| {
        let mut bundle = machine.bundle("one");
        // The runtime's own program runs inside, and waits at a FIFO for a reader of its log.
        machine.sh("mkfifo one/rootfs/workspace/log").ok();
        bundle.spec["process"]["args"] =
            json!(["/proc/self/exe", "--log", "log", "create", "inner"]);
        bundle.bind("/usr", "/usr").start("");
        let pid = bundle.state()["pid"].clone();
        let held =
            format!("exec 3</proc/{pid}/exe; cmp /proc/self/fd/3 /usr/local/bin/srt-runtime");
        eventually("our binary runs inside", || {
            machine
                .sh(&format!("grep -q inner /proc/{pid}/cmdline"))
                .code
                == Some(0)
        });
        // What a process inside could hold, tried here with more rights and once nothing runs it.
        let attempt = format!(
            "{held}; /usr/local/bin/srt-runtime delete --force one; echo >>/proc/self/fd/3"
        );
        machine.sh(&attempt).fails().says("Read-only file system");
        machine
            .sh("exec 3</usr/local/bin/srt-runtime; echo >>/proc/self/fd/3")
            .ok();
    });
}

/// CVE-2024-21626
#[test]
fn no_descriptor_leads_the_working_directory_out_of_the_container() {
    unconfined(|machine| {
        let mut bundle = machine.bundle("one");
        machine
            .sh("mkdir host; mkdir one/rootfs/opt; touch host/mark")
            .ok();
        bundle.push("/mounts", json!({"destination": "/opt", "type": "tmpfs", "source": "tmpfs", "options": ["tmpcopyup"]}));
        bundle.start("sleep infinity");
        // The caller leaks a folder as 7, and the runtime has others of its own open.
        let leaking = |words: &str| {
            machine
                .command("sh -c")
                .arg(format!("exec srt-runtime {words} 3<host 7<host"))
                .run()
        };
        assert_eq!(leaking("exec one ls /proc/self/fd").ok(), "0\n1\n2\n3");
        assert_eq!(
            leaking("exec --preserve-fds 1 one ls /proc/self/fd/3/").ok(),
            "mark"
        );
        leaking("exec --preserve-fds 1 --cwd /proc/self/fd/3 one ls")
            .exits(255)
            .says("outside the container");
        for number in 3..16 {
            let cwd = format!("/proc/self/fd/{number}");
            leaking(&format!("exec --cwd {cwd} one ls"))
                .exits(255)
                .says("chdir");
            bundle.spec["process"]["cwd"] = json!(format!("{cwd}/made"));
            bundle.save("ls");
            leaking("run --bundle one two").exits(1).says("chdir");
        }
        assert_eq!(machine.sh("ls host").ok(), "mark");
    });
}

/// CVE-2025-31133
#[test]
fn a_swapped_dev_null_is_never_mounted_over_a_masked_path() {
    unconfined(|machine| {
        let mut bundle = machine.bundle("one");
        bundle.push("/linux/maskedPaths", json!("/secrets/key"));
        assert_eq!(bundle.run("cat /secrets/key; echo masked").ok(), "masked");
        // A hook stands in for another container that shares /dev, and wins the race.
        let null = bundle.root.join("dev/null");
        for swap in [
            "/bin/ln -s /proc/sys/kernel/domainname",
            "/bin/ln -s /secrets/key",
            "/bin/touch",
        ] {
            let script = format!("/bin/rm {0} && {swap} {0}", null.display());
            bundle.spec["hooks"] =
                json!({"createContainer": [{"path": "/bin/sh", "args": ["sh", "-c", script]}]});
            bundle
                .run("echo ran")
                .exits(1)
                .says("not a character device");
        }
    });
}

#[test]
fn an_images_links_lead_nothing_out_of_it() {
    unconfined(|machine| {
        let mut bundle = machine.bundle("one");
        let host = machine.folder.join("host");
        machine
            .sh(&format!(
                "mkdir host; ln -s {0} one/rootfs/out; ln -s ../../host one/rootfs/up",
                host.display()
            ))
            .ok();
        bundle
            .bind("config.json", "/out/file")
            .bind("config.json", "/up/file");
        bundle.spec["process"]["cwd"] = json!("/out/folder");
        bundle.run("test -s /out/file -a -s /up/file").ok();
        for (name, cause) in [("proc", "ordinary directory"), ("dev", "symbolic link")] {
            machine
                .sh(&format!(
                    "rmdir one/rootfs/{name}; ln -s {} one/rootfs/{name}",
                    host.display()
                ))
                .ok();
            bundle.run("true").exits(1).says(cause);
        }
        assert_eq!(machine.sh("ls -A host").ok(), "");
    });
}
