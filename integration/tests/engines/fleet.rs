//! The chart on a real cluster, from `helm install` to `helm uninstall`. A cluster takes long to
//! start, so one test goes through an operator's whole day.

use integration::engines::{Cluster, IMAGE, with_machine};
use integration::hosts::{MACHINE, SERVER};
use integration::{Run, eventually};
use serde_json::{Value, json};

use crate::promises::{self, ACTS, CONFINED};

const AGENT: &str = "-n kube-system daemonset/srt-node-agent";

fn policy(kind: &str, namespace: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "srt.io/v1", "kind": kind, "metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

fn set_ceiling(cluster: &Cluster<'_>, audited: &[&str]) {
    let hosts = ["allowed.test", "absent.test", "*.svc.cluster.local"];
    let settings = json!({"network": {"allowedDomains": hosts}, "filesystem": {"allowWrite": ["/workspace", "/root"], "unprotect": [".git/hooks"]}});
    cluster
        .apply(policy(
            "ClusterSandboxPolicy",
            "",
            "ceiling",
            json!({"settings": settings, "auditNamespaces": audited}),
        ))
        .ok();
}

fn set_policy(cluster: &Cluster<'_>, settings: Value) {
    let spec = json!({"podSelector": {"matchLabels": {"app": "agent"}}, "settings": settings});
    cluster
        .apply(policy("SandboxPolicy", "default", "agents", spec))
        .ok();
}

fn with_hosts(hosts: &[&str]) -> Value {
    let mut settings = promises::settings();
    settings["network"]["allowedDomains"] = json!(hosts);
    settings
}

fn reaches(cluster: &Cluster<'_>, target: &str, host: &str) -> bool {
    cluster
        .exec(target, &format!("wget -qO- http://{host}"))
        .stdout
        .starts_with("hello")
}

fn field(cluster: &Cluster<'_>, object: &str, path: &str) -> String {
    cluster
        .kubectl(&format!("get {object} -o jsonpath={{{path}}}"))
        .ok()
        .to_owned()
}

fn wait_for_event(cluster: &Cluster<'_>, pod: &str, text: &str) {
    eventually(&format!("{pod} has the event {text:?}"), || {
        cluster
            .kubectl(&format!("describe pod {pod}"))
            .stdout
            .contains(text)
    });
}

fn idle(metadata: Value) -> Value {
    Cluster::pod(metadata, json!({"containers": [{"name": "first"}]}))
}

#[test]
fn an_operator_installs_the_chart_rolls_out_policies_and_takes_it_all_away() {
    with_machine(Cluster::NEEDS, |machine| {
        for name in ["absent.test", "web.default.svc.cluster.local"] {
            machine.internet.point(name, &[SERVER.into()]);
        }
        let cluster = Cluster::start(machine, "");
        let original = machine.sh("cat /etc/containerd/config.toml").stdout;
        cluster.install_chart();
        set_ceiling(&cluster, &["trial"]);
        set_policy(
            &cluster,
            with_hosts(&["allowed.test", "denied.test", "*.svc.cluster.local"]),
        );

        ordinary_pods_work(&cluster);
        refusals_are_seen(&cluster);
        a_change_reaches_the_whole_pod(&cluster);
        a_faulty_policy_widens_nothing(&cluster);
        audit_mode_reports_and_keeps_the_ceiling(&cluster);
        the_agent_has_few_rights_and_minds_only_its_node(&cluster);
        pods_keep_their_rules_through_an_upgrade_and_an_outage(&cluster);

        cluster
            .kubectl("delete pods -A --field-selector metadata.namespace!=kube-system")
            .ok();
        cluster.helm("uninstall srt --wait").ok();
        assert_eq!(
            machine.sh("cat /etc/containerd/config.toml").stdout,
            original
        );
        assert_eq!(machine.sh("find /var/lib/srt /etc/containerd/conf.d /etc/srt-runtime /run/srt-node ! -type d").ok(), "");
        assert_eq!(
            field(&cluster, "node/node", ".metadata.labels.srt\\.io/ready"),
            ""
        );
        machine.wait_until_clean();
    });
}

fn ordinary_pods_work(cluster: &Cluster<'_>) {
    let serve = "httpd -p 127.0.0.1:8001 -h /etc; httpd -p $OWN:8002 -h /etc; exec httpd -f -p 8000 -h /etc";
    let web = json!({
        "name": "web", "command": ["sh", "-c", serve], "ports": [{"containerPort": 8002}],
        "env": [{"name": "OWN", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
        "readinessProbe": {"httpGet": {"port": 8000, "path": "/passwd"}, "periodSeconds": 1},
    });
    let first = json!({"name": "first", "command": ["sh", "-c", "httpd -p 8003 -h /etc; until [ -e /workspace/end ]; do sleep 0.2; done"]});
    let spec = json!({"initContainers": [{"name": "early", "command": ["sh", "-c", ACTS]}], "containers": [first, web]});
    cluster
        .apply(Cluster::pod(
            json!({"name": "agent", "labels": {"app": "agent"}}),
            spec,
        ))
        .ok();
    cluster.apply(idle(json!({"name": "unselected"}))).ok();
    let narrower =
        json!({"network": {"allowedDomains": ["absent.test", "denied.test"]}}).to_string();
    cluster
        .apply(idle(
            json!({"name": "annotated", "annotations": {"io.srt.settings": narrower}}),
        ))
        .ok();
    ["agent", "unselected", "annotated"]
        .into_iter()
        .for_each(|pod| cluster.wait_for(pod));

    assert_eq!(cluster.kubectl("logs agent -c early").ok().trim(), CONFINED);
    assert_eq!(cluster.exec("agent -c first", ACTS).ok(), CONFINED);
    assert!(reaches(cluster, "agent -c first", "web"));
    let hosts = |pod| {
        ["allowed.test", "absent.test", "denied.test"].map(|host| reaches(cluster, pod, host))
    };
    assert_eq!(hosts("agent -c web"), [true, false, false]);
    assert_eq!(hosts("unselected"), [true, true, false]);
    assert_eq!(hosts("annotated"), [false, true, false]);

    let fetch = |address: &str| {
        cluster
            .0
            .sh(&format!("busybox wget -qO- http://{address}/passwd"))
            .stdout
            .starts_with("root:")
    };
    let address = field(cluster, "pod/agent", ".status.podIP");
    assert_eq!(
        [8000, 8002, 8003].map(|port| fetch(&format!("{address}:{port}"))),
        [true, true, false]
    );
    cluster.0.daemon(
        "forward",
        &mut cluster.0.command("kubectl port-forward agent 9001:8001"),
    );
    eventually("the forwarded port answers", || fetch("127.0.0.1:9001"));

    cluster
        .0
        .command(&format!(
            "kubectl debug agent --profile baseline --image {IMAGE} -c late -- sh -c"
        ))
        .arg(ACTS)
        .run()
        .ok();
    eventually("the ephemeral container has tried each act", || {
        cluster.kubectl("logs agent -c late").stdout.contains("end")
    });
    assert_eq!(cluster.kubectl("logs agent -c late").ok().trim(), CONFINED);
}

fn refusals_are_seen(cluster: &Cluster<'_>) {
    wait_for_event(
        cluster,
        "annotated",
        "first: network-outbound allowed.test:80",
    );
    wait_for_event(cluster, "annotated", "only the operator can allow it");
    cluster
        .exec(
            "unselected",
            "for n in $(seq 60); do wget -q http://host$n.test; done; true",
        )
        .ok();
    eventually("each is in the agent's log", || {
        cluster
            .kubectl(&format!("logs {AGENT} -c agent"))
            .stdout
            .contains("host60.test")
    });
    let events = cluster.kubectl(
        "get events -o name --field-selector involvedObject.name=unselected,reason=SandboxRefused",
    );
    assert!(
        (1..=12).contains(&events.ok().lines().count()),
        "{events:?}"
    );

    let log = cluster.kubectl(&format!("logs {AGENT} -c agent"));
    let mut lines = log
        .ok()
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let write = lines
        .find(|event| event["target"] == "/workspace/.bashrc")
        .unwrap();
    assert_eq!(
        [&write["namespace"], &write["pod"], &write["containerName"]],
        ["default", "agent", "early"]
    );
    let address = field(cluster, "pods -n kube-system", ".items[0].status.podIP");
    let metrics = cluster
        .0
        .sh(&format!("busybox wget -qO- http://{address}:9464/metrics"));
    metrics.prints("srt_pods 3").prints(
        r#"srt_refusals_total{namespace="default",operation="network-outbound",mode="enforce"}"#,
    );
}

fn a_change_reaches_the_whole_pod(cluster: &Cluster<'_>) {
    let restarts = || {
        field(
            cluster,
            "pod/agent",
            ".status.containerStatuses[*].restartCount",
        )
    };
    set_policy(cluster, with_hosts(&["absent.test"]));
    eventually("the new host is allowed", || {
        reaches(cluster, "agent -c web", "absent.test")
    });
    assert!(!reaches(cluster, "agent -c first", "allowed.test"));
    assert_eq!(restarts(), "0 0");

    cluster.exec("agent -c first", "touch /workspace/end").ok();
    eventually("the container runs again", || {
        restarts() == "1 0" && reaches(cluster, "agent -c first", "absent.test")
    });
    assert!(!reaches(cluster, "agent -c first", "allowed.test"));
    cluster
        .exec(
            "agent -c first",
            "wget -Y off -qO- http://127.0.0.1:8001/passwd",
        )
        .prints("root:");

    // A file rule cannot change in a running container.
    cluster.exec("agent -c web", "cat /etc/passwd").ok();
    let mut settings = with_hosts(&["absent.test"]);
    settings["filesystem"]["denyRead"] = json!(["/etc/passwd"]);
    set_policy(cluster, settings);
    eventually("the file rule holds", || {
        cluster
            .exec("agent -c web", "cat /secrets/key /etc/passwd; true")
            .stdout
            == "secret\n"
    });
    cluster.kubectl("delete pod agent").ok();
}

fn a_faulty_policy_widens_nothing(cluster: &Cluster<'_>) {
    cluster.kubectl("label pod unselected app=spare").ok();
    let set = |settings| {
        cluster.apply(policy(
            "SandboxPolicy",
            "default",
            "spare",
            json!({"podSelector": {"matchLabels": {"app": "spare"}}, "settings": settings}),
        ))
    };
    set(json!({"network": {"allowedDomains": ["allowed.test"]}, "filesystem": {"allowWrite": ["/workspace", "/root"]}})).ok();
    eventually("it applies", || {
        !reaches(cluster, "unselected", "absent.test")
            && reaches(cluster, "unselected", "allowed.test")
    });
    set(json!({"network": {"allowedDomains": "*"}}))
        .fails()
        .says("spec.settings.network.allowedDomains");
    set(json!({"network": {"allowedDomains": ["*"], "denyedDomains": ["absent.test"]}})).ok();
    eventually("its status names the key", || {
        field(cluster, "sandboxpolicy/spare", ".status.error").contains("denyedDomains")
    });
    assert_eq!(
        field(cluster, "sandboxpolicy/agents", ".status.valid"),
        "true"
    );
    cluster
        .apply(idle(json!({"name": "new", "labels": {"app": "spare"}})))
        .ok();
    wait_for_event(cluster, "new", "denyedDomains");
    assert_eq!(field(cluster, "pod/new", ".status.phase"), "Pending");
    // The change of its file rules may be restarting it.
    eventually("the last valid policy holds", || {
        assert!(!reaches(cluster, "unselected", "absent.test"));
        reaches(cluster, "unselected", "allowed.test")
    });
    assert!(!reaches(cluster, "unselected", "absent.test"));
    // Nor does a fault keep a narrower ceiling from the Pod.
    cluster
        .apply(policy(
            "ClusterSandboxPolicy",
            "",
            "shut",
            json!({"settings": {"network": {"allowedDomains": ["absent.test"]}}}),
        ))
        .ok();
    eventually("the ceiling applies", || {
        !reaches(cluster, "unselected", "allowed.test")
    });
    let mut aliased = idle(json!({"name": "aliased"}));
    aliased["spec"]["hostAliases"] = json!([{"ip": SERVER, "hostnames": ["allowed.test"]}]);
    cluster.apply(aliased).ok();
    wait_for_event(cluster, "aliased", "hostAliases");
    cluster.kubectl("delete clustersandboxpolicy/shut pod/aliased pod/new pod/unselected sandboxpolicy/spare")
        .ok();
}

fn audit_mode_reports_and_keeps_the_ceiling(cluster: &Cluster<'_>) {
    cluster.apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "trial", "labels": {"srt.io/sandbox": "required"}}})).ok();
    cluster
        .kubectl("wait -n trial --for create serviceaccount/default")
        .ok();
    cluster
        .kubectl(&format!("run -n trial plain --image {IMAGE}"))
        .fails()
        .says("set runtimeClassName: srt");
    cluster
        .apply(policy(
            "SandboxPolicy",
            "trial",
            "all",
            json!({"settings": promises::settings()}),
        ))
        .ok();
    cluster
        .apply(idle(json!({"namespace": "trial", "name": "tried"})))
        .ok();
    cluster.wait_for("tried -n trial");
    assert_eq!(
        ["absent.test", "denied.test"].map(|host| reaches(cluster, "tried -n trial", host)),
        [true, false]
    );
    cluster
        .exec(
            "tried -n trial",
            "touch /root/notes && ! touch /tmp/notes && ! cat /secrets/key && mkdir -p /workspace/.git/hooks && touch /workspace/.git/hooks/pre-commit",
        )
        .ok();
    for text in [
        "SandboxWouldRefuse",
        "pre-commit",
        "/tmp/notes by /bin/busybox (ceiling",
    ] {
        wait_for_event(cluster, "tried -n trial", text);
    }
    let learn = format!(
        "kubectl logs {AGENT} -c agent | jq -Rc 'fromjson? | select(.audit)' >audited.jsonl; srt-runtime learn audited.jsonl"
    );
    eventually("learn has both", || {
        let learned = cluster.0.sh(&learn).stdout;
        learned.contains("absent.test") && learned.contains("/root")
    });

    cluster.apply(policy("SandboxPolicy", "default", "own-audit", json!({"auditNamespaces": ["default"], "podSelector": {"matchLabels": {"app": "none"}}}))).ok();
    eventually("a namespace cannot turn it on", || {
        field(cluster, "sandboxpolicy/own-audit", ".status.valid") == "false"
    });
    cluster.kubectl("delete sandboxpolicy/own-audit").ok();
    set_ceiling(cluster, &[]);
    eventually("the policy is enforced", || {
        reaches(cluster, "tried -n trial", "allowed.test")
            && !reaches(cluster, "tried -n trial", "absent.test")
    });
}

/// Pods of other nodes are made with no kubelet behind them.
fn the_agent_has_few_rights_and_minds_only_its_node(cluster: &Cluster<'_>) {
    let agent = "--as system:serviceaccount:kube-system:srt-node-agent";
    cluster
        .kubectl(&format!("auth can-i {agent} list pods"))
        .ok();
    for act in ["get secrets", "create pods", "update sandboxpolicies"] {
        cluster
            .kubectl(&format!("auth can-i {agent} {act}"))
            .fails();
    }
    let label = |token: &str, label: &str| {
        cluster.0.sh(&format!(
            r#"curl -s --cacert /run/ca -A kubectl -X PATCH -H "Authorization: Bearer $(kubectl -n kube-system create token srt-node-agent {token})" \
            -H 'Content-Type: application/merge-patch+json' -d '{{"metadata": {{"labels": {{"{label}": "true"}}}}}}' https://{MACHINE}/api/v1/nodes/node"#
        ))
    };
    let own = "--bound-object-kind Node --bound-object-name node";
    label(own, "srt.io/ready").prints(r#""kind":"Node""#);
    label(own, "other").prints("only the label");
    label("", "srt.io/ready").prints("only its own node");

    let requests = || {
        cluster.0.sh("jq -r 'select(.stage == \"RequestReceived\" and .userAgent[:7] != \"kubectl\") | .requestURI' audit.log").stdout
    };
    let before = requests()
        .lines()
        .filter(|line| !line.contains("/events"))
        .count();
    let far = Vec::from_iter((0..200).map(|number| {
        let mut pod = idle(json!({"name": format!("far{number}"), "labels": {"app": "far"}}));
        (
            pod["spec"]["nodeName"],
            pod["spec"]["terminationGracePeriodSeconds"],
        ) = (json!(format!("node{}", number / 4)), json!(0));
        pod
    }));
    cluster
        .apply(json!({"apiVersion": "v1", "kind": "List", "items": far}))
        .ok();
    let all = requests();
    // The last policy's status may be written meanwhile, which takes a few.
    let after = all.lines().filter(|line| !line.contains("/events")).count();
    assert!(after < before + 20, "{all}");
    let of_pods = Vec::from_iter(all.lines().filter(|line| line.contains("/pods")));
    assert!(
        !of_pods.is_empty()
            && of_pods
                .iter()
                .all(|line| line.contains("spec.nodeName%3Dnode")),
        "{all}"
    );
    assert_eq!(
        cluster.0.sh("ls /run/srt-node/shared/*.json | wc -l").ok(),
        "2"
    );
    cluster
        .kubectl("delete --raw /api/v1/namespaces/default/pods?labelSelector=app%3Dfar")
        .ok();
}

fn pods_keep_their_rules_through_an_upgrade_and_an_outage(cluster: &Cluster<'_>) {
    let id = || {
        field(
            cluster,
            "pod/annotated",
            ".status.containerStatuses[0].containerID",
        )
    };
    let before = id();
    let keeps_its_rules = || {
        let fetch = |host| {
            let line = format!(
                "{} --root /run/containerd/runc/k8s.io exec {} wget -qO- http://{host}",
                Cluster::RUNTIME,
                before.trim_start_matches("containerd://")
            );
            cluster.0.sh(&line).stdout.starts_with("hello")
        };
        assert_eq!(["absent.test", "allowed.test"].map(fetch), [true, false]);
    };
    cluster
        .helm("upgrade srt ./chart --reuse-values --set nodeSelector.absent=label")
        .ok();
    cluster
        .kubectl("wait -n kube-system --for delete pods --all")
        .ok();
    keeps_its_rules();
    cluster.apply(idle(json!({"name": "early"}))).ok();
    wait_for_event(cluster, "early", "policy has not reached this node");
    assert_eq!(field(cluster, "pod/early", ".status.phase"), "Pending");

    // So that the next agent finds another release there.
    cluster
        .0
        .sh(&format!(
            "cp {0} {0}.old; echo >>{0}.old; mv {0}.old {0}",
            Cluster::RUNTIME
        ))
        .ok();
    cluster
        .helm("upgrade srt ./chart --values values.json --wait")
        .ok();
    cluster.wait_for("early");
    assert_eq!(id(), before);

    cluster.0.sh("kill -KILL $(cat /run/apiserver.pid)").ok();
    keeps_its_rules();
    cluster.start_api_server();
    cluster.wait_for_api_server();
}
