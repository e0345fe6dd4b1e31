//! The control socket as a client in another language, and a workload, meet it.

use integration::{Run, each_user};
use serde_json::json;

/// Sends its second argument to the socket of the sandbox that the first names, and prints the answers.
const CLIENT: &str = r#"
import os, socket, sys
root = "/run/srt-runtime" if os.getuid() == 0 else "/tmp/srt-runtime-%d" % os.getuid()
client = socket.socket(socket.AF_UNIX)
client.connect(root + "/.sandboxes/" + sys.argv[1])
try:
    client.sendall(eval(sys.argv[2]))
    client.shutdown(socket.SHUT_WR)
except OSError:
    pass
try:
    while data := client.recv(9999):
        sys.stdout.buffer.write(data)
except ConnectionResetError:
    pass
"#;
const HELLO: &str = r#"b'{"type":"hello","protocol":1}\n'"#;

#[test]
fn bad_messages_get_a_short_refusal_and_change_nothing() {
    each_user(|scene| {
        let sandbox = scene.detach(&[]);
        let send = |bytes: &str| {
            scene
                .command("python3")
                .args(["-c", CLIENT, &sandbox.name, bytes])
                .run()
                .ok()
                .to_owned()
        };
        assert!(
            send(&format!(r#"{HELLO} + b'{{"type":"describe"}}\n'"#))
                .contains(r#""type":"description""#)
        );
        for (bytes, answer) in [
            (HELLO.replace(":1", ":2"), "speaks control protocol 2"),
            (r#"b'{"type":"close"}\n'"#.to_owned(), "must be a hello"),
            (format!("{HELLO} + b'x' * (17 << 20)"), "at most 16 MiB"),
            (
                format!(r#"{HELLO} + b'{{"type":"' + b'x' * 99999 + b'"}}\n'"#),
                "unknown variant",
            ),
            (
                format!(r#"{HELLO} + b'{{"type":"spawn","command":["true"]}}\n'"#),
                "three descriptors",
            ),
            (
                format!(r#"{HELLO} + b'{{"type":"update","settings":{{"netwrok":{{}}}}}}\n'"#),
                r#""kind":"settings""#,
            ),
        ] {
            let said = send(&bytes);
            assert!(said.contains(answer) && said.len() < 600, "{bytes}: {said}");
        }
        sandbox.run("true").ok();
    });
}

#[test]
fn no_workload_reaches_a_control_socket() {
    each_user(|scene| {
        let sandbox = scene.detach(&[]);
        let request = format!(r#"{HELLO} + b'{{"type":"describe"}}\n'"#);
        let words = ["python3", "-c", CLIENT, &sandbox.name, &request];
        assert!(
            scene
                .command(words[0])
                .args(&words[1..])
                .run()
                .ok()
                .contains("description")
        );
        sandbox
            .srt()
            .args(words)
            .run()
            .fails()
            .says("Permission denied");
        scene.set(json!({"network": {"allowUnixSockets": ["/run", "/tmp"]}}));
        scene.srt().args(words).run().fails().says("control socket");
        scene.set(json!({"network": {"allowAllUnixSockets": true}}));
        assert!(
            scene
                .srt()
                .args(words)
                .run()
                .ok()
                .contains("a sandboxed process cannot control a sandbox")
        );
    });
}
