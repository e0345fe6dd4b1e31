//! Masked files that the host rewrites while the sandbox runs.

use integration::{Talk, eventually};
use serde_json::json;

use crate::rig::rigged;

#[test]
fn a_refreshed_secret_stays_masked_and_is_the_one_injected() {
    rigged(|rig| {
        // One is in a write root, and one is not.
        for file in ["~/store", "store"] {
            let entry = json!({"path": file, "mode": "mask", "extract": "//me:([^@]+)@", "injectHosts": ["git.test"]});
            let network = json!({"allowedDomains": ["git.test"], "tlsTerminate": {}});
            rig.set(json!({"filesystem": {"allowWrite": ["."]}, "network": network, "credentials": {"files": [entry]}}));
            let approve = |host: &str, secret: &str| {
                format!(
                    "printf 'url=https://me:{secret}@{host}\\n' | git credential-store --file {file} store"
                )
            };
            rig.start_over(&approve("git.test", "real-0"));
            let mut shell = Talk::start(&mut rig.script("sh"));
            // As a program does that reads the file once.
            let first = shell
                .say(&format!("FIRST=$(cat {file}); echo $FIRST"))
                .hear();
            assert!(first.contains("srt_stand_in_"), "{first}");
            for (secret, change) in [
                ("real-1", approve("git.test", "real-1")),
                (
                    "real-2",
                    format!("echo https://me:real-2@git.test > {file}"),
                ),
                (
                    "real-3",
                    format!(
                        "mv {file} {file}~; sleep 0.1; echo https://me:real-3@git.test > {file}"
                    ),
                ),
                ("real-3", approve("other.test", "real-4")),
            ] {
                rig.outside(&change).ok();
                eventually("the new secret is injected", || {
                    shell
                        .say(r#"curl -so /dev/null -H "X-Key: $FIRST" https://git.test; echo"#)
                        .hear();
                    format!("{:?}", rig.net.take_seen().requests).contains(secret)
                });
                eventually("the file is masked", || {
                    let seen = shell
                        .say(&format!("echo $(cat {file} {file}~ 2>/dev/null)"))
                        .hear();
                    seen.contains(&first) && !seen.contains("real-")
                });
            }
            rig.outside(&format!("echo token real-5 > {file}")).ok();
            eventually("what cannot be masked is hidden", || {
                shell
                    .say(&format!("cat {file} 2>/dev/null || echo hidden"))
                    .hear()
                    == "hidden"
            });
        }
    });
}
