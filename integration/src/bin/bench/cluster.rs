//! 100 Pods on one node with the chart: starting one beside runc, a change of their policy, and the agent's memory.

use std::time::{Duration, Instant};

use integration::engines::{Cluster, with_machine};
use integration::{Run, eventually};
use serde_json::{Value, json};

use crate::row;

const PODS: usize = 100;
const STARTS: usize = 15;

fn set_policy(cluster: &Cluster<'_>, host: &str) {
    let settings = json!({"network": {"allowedDomains": [host]}, "filesystem": {"allowWrite": ["/workspace"]}});
    cluster.apply(json!({"apiVersion": "srt.io/v1", "kind": "SandboxPolicy", "metadata": {"name": "all"}, "spec": {"settings": settings}})).ok();
}

fn pod(name: &str, script: &str) -> Value {
    let container = json!({"name": "first", "command": ["sh", "-c", script], "volumeMounts": [{"name": "marks", "mountPath": "/workspace"}]});
    let volume =
        json!({"name": "marks", "hostPath": {"path": "/run/marks", "type": "DirectoryOrCreate"}});
    Cluster::pod(
        json!({"name": name}),
        json!({"containers": [container], "volumes": [volume], "automountServiceAccountToken": false}),
    )
}

/// How long `act` and then a wait for `count` marks take.
fn until_marked(cluster: &Cluster<'_>, count: usize, act: impl FnOnce()) -> Duration {
    cluster.0.sh("mkdir -p /run/marks; rm -f /run/marks/*").ok();
    let began = Instant::now();
    act();
    let wait =
        format!("until set -- /run/marks/*; [ -e $1 ] && [ $# -ge {count} ]; do sleep 0.02; done");
    cluster.0.command("timeout 900 sh -c").arg(wait).run().ok();
    began.elapsed()
}

pub fn run() {
    with_machine(Cluster::NEEDS, |machine| {
        let cluster = Cluster::start(machine, "");
        cluster.install_chart();
        set_policy(&cluster, "absent.test");
        let mut times = [Vec::new(), Vec::new()];
        for round in 0..2 * STARTS {
            let mut one = pod(
                &format!("start{round}"),
                "touch /workspace/$HOSTNAME; exec sleep infinity",
            );
            one["spec"]["runtimeClassName"] = [json!("srt"), Value::Null][round % 2].clone();
            times[round % 2].push(until_marked(&cluster, 1, || _ = cluster.apply(one).ok()));
        }
        cluster.kubectl("delete pods --all").ok();
        times.iter_mut().for_each(|times| times.sort());
        row(
            "From `kubectl apply` to a Pod's program",
            times[0][STARTS / 2],
            "runc",
            times[1][STARTS / 2],
        );

        // Each holds a connection that the change denies.
        set_policy(&cluster, "allowed.test");
        let script = "mkfifo /dev/shm/in; (echo; sleep infinity) >/dev/shm/in & nc allowed.test 7 </dev/shm/in | while read -r _; do touch /workspace/$HOSTNAME; done
            touch /workspace/$HOSTNAME; exec sleep infinity";
        let all = Vec::from_iter((0..PODS).map(|number| pod(&format!("held{number}"), script)));
        let started = until_marked(&cluster, PODS, || {
            _ = cluster
                .apply(json!({"apiVersion": "v1", "kind": "List", "items": all}))
                .ok()
        });
        eventually("all are ready", || {
            cluster
                .kubectl("wait --for condition=Ready pods --all --timeout 0")
                .code
                == Some(0)
        });
        let changed = until_marked(&cluster, PODS, || set_policy(&cluster, "absent.test"));
        println!(
            "| Starting {PODS} Pods | {started:.2?} | | | |\n| A policy's change, until each has lost a denied connection | {changed:.2?} | | | |"
        );
        let peak = machine.sh("awk '/^VmHWM/ {print $2}' /proc/$(pgrep -x srt-node-agent)/status");
        println!(
            "| The agent's peak memory | {:.1} MiB | | | |",
            peak.ok().parse::<f64>().unwrap() / 1024.0
        );
    });
}
