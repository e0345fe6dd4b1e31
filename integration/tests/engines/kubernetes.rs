//! A real kubelet on a one-node cluster that was set up by hand, with the files of `deploy/`.

use integration::engines::{Cluster, with_machine};
use integration::eventually;
use integration::hosts::{GIT_TOKEN, SERVER};
use serde_json::{Value, json};

use crate::promises::{self, ACTS, CONFINED, FREE};

fn create_pod(cluster: &Cluster<'_>, name: &str, annotations: Value, spec: Value) {
    cluster
        .apply(Cluster::pod(
            json!({"name": name, "annotations": annotations}),
            spec,
        ))
        .ok();
}

#[test]
fn the_policy_holds_in_pods_and_one_pushes_with_a_secret_that_it_never_holds() {
    with_machine(Cluster::NEEDS, |machine| {
        promises::prepare(machine);
        machine.add_profile("agent", include_str!("../../../deploy/profiles/agent.json"));
        // The machine has no systemd.
        let runtime = include_str!("../../../deploy/containerd.toml").replace("= true", "= false");
        let cluster = Cluster::start(
            machine,
            &format!("containerd.default_runtime_name = 'srt'\n{runtime}"),
        );
        cluster
            .apply(include_str!("../../../deploy/runtimeclass.yaml"))
            .ok();

        let first = json!({"name": "first", "command": ["sh", "-c", format!("{ACTS}\nexec sleep infinity")]});
        let profile = json!({"io.srt.profile": "test"});
        create_pod(&cluster, "free", json!({}), json!({"containers": [first]}));
        create_pod(
            &cluster,
            "host",
            profile.clone(),
            json!({"containers": [first], "hostNetwork": true}),
        );
        create_pod(
            &cluster,
            "privileged",
            profile,
            json!({"containers": [{"name": "first", "securityContext": {"privileged": true}}]}),
        );
        let mut settings = promises::settings();
        settings["network"]["publish"] = json!([8000]);
        settings["network"]["allowedDomains"] = json!(["allowed.test", "absent.test"]);
        let web = json!({
            "name": "web", "command": ["httpd", "-f", "-p", "8000", "-h", "/etc"],
            "readinessProbe": {"httpGet": {"port": 8000, "path": "/passwd"}, "periodSeconds": 1},
        });
        create_pod(
            &cluster,
            "pair",
            json!({"io.srt.settings": settings.to_string()}),
            json!({"containers": [first, web], "hostAliases": [{"ip": SERVER, "hostnames": ["absent.test"]}]}),
        );
        create_example_pod(&cluster);
        create_pod_with_secret_volume(&cluster);

        for (pod, wanted) in [("free", FREE), ("host", CONFINED), ("pair", CONFINED)] {
            cluster.wait_for(pod);
            let log = || cluster.kubectl(&format!("logs {pod} -c first")).stdout;
            eventually("it has tried each act", || log().contains("end"));
            assert_eq!(log().trim(), wanted, "{pod}");
            assert_eq!(
                cluster.exec(&format!("{pod} -c first"), ACTS).ok(),
                wanted,
                "{pod}"
            );
        }
        cluster
            .exec(
                "pair -c first",
                "wget -Y off -qO- http://127.0.0.1:8000/passwd | grep root",
            )
            .ok();
        let aliased = cluster.exec("pair -c first", "wget -qO- http://absent.test");
        assert_eq!(aliased.ok(), "hello from absent.test");
        eventually("the privileged Pod is refused", || {
            cluster
                .kubectl("get events")
                .stdout
                .contains("is privileged")
        });
        push_from_example_pod(&cluster);
        refresh_secret_volume(&cluster);

        cluster.kubectl("delete pods --all --grace-period 1").ok();
        machine.wait_until_clean();
    });
}

/// Its program reads every file of the volume without a pause, and prints each secret that it finds.
fn create_pod_with_secret_volume(cluster: &Cluster<'_>) {
    let keys = "--from-literal token=real-1 --from-literal key=real-key --from-literal open=1";
    cluster
        .kubectl(&format!("create secret generic volume {keys}"))
        .ok();
    let settings = json!({
        "network": {"allowedDomains": ["allowed.test"]},
        "credentials": {"allowPlaintextInject": true, "files": [
            {"path": "/secret/token", "mode": "mask", "injectHosts": ["allowed.test"]},
            {"path": "/secret/key", "mode": "deny"},
        ]},
    });
    let spin = "until [ -e /go ]; do sleep 0.1; done
        while [ -e /go ]; do for f in /secret/* /secret/..*/*; do read -r v < $f; case $v in real*) echo $f; esac; v=; done; done 2>/dev/null
        exec sleep infinity";
    let reader = json!({"name": "reader", "command": ["sh", "-c", spin], "volumeMounts": [{"name": "secret", "mountPath": "/secret"}]});
    let volume = json!({"name": "secret", "secret": {"secretName": "volume"}});
    create_pod(
        cluster,
        "volume",
        json!({"io.srt.settings": settings.to_string()}),
        json!({"containers": [reader], "volumes": [volume]}),
    );
}

fn refresh_secret_volume(cluster: &Cluster<'_>) {
    cluster.wait_for("volume");
    let placeholder = cluster
        .exec("volume", "touch /go; cat /secret/token")
        .ok()
        .to_owned();
    assert!(placeholder.starts_with("srt_stand_in_"), "{placeholder}");
    let patch = json!({"stringData": {"token": "real-2", "open": "2"}});
    cluster
        .kubectl(&format!("patch secret volume -p {patch}"))
        .ok();
    let mut rounds = 0..;
    eventually("the volume is refreshed", || {
        // The kubelet looks at a Pod's volumes when the Pod changes.
        cluster
            .kubectl(&format!(
                "annotate --overwrite pod volume round={}",
                rounds.next().unwrap()
            ))
            .ok();
        cluster.exec("volume", "cat /secret/open").stdout == "2"
    });
    assert_eq!(
        cluster.exec("volume", "rm /go; cat /secret/token").ok(),
        placeholder
    );
    cluster.exec("volume", "cat /secret/key").fails();
    assert_eq!(cluster.kubectl("logs volume").ok(), "");
    cluster
        .exec(
            "volume",
            r#"wget -qO- --header "X-Key: $(cat /secret/token)" http://allowed.test"#,
        )
        .ok();
    assert!(format!("{:?}", cluster.0.internet.seen().requests).contains("real-2"));
}

/// The example, with the host's git added.
fn create_example_pod(cluster: &Cluster<'_>) {
    cluster
        .kubectl(&format!(
            "create secret generic github --from-literal token={GIT_TOKEN}"
        ))
        .ok();
    cluster
        .0
        .write("pod.yaml", include_str!("../../../deploy/pod.yaml"));
    let patch = json!({"spec": {
        "volumes": [{"name": "usr", "hostPath": {"path": "/usr"}}],
        "containers": [{"name": "agent", "volumeMounts": [{"name": "usr", "mountPath": "/usr", "readOnly": true}]}],
    }});
    cluster
        .apply(
            cluster
                .kubectl(&format!("patch --local -f pod.yaml -o json -p {patch}"))
                .ok(),
        )
        .ok();
}

fn push_from_example_pod(cluster: &Cluster<'_>) {
    let internet = cluster.0.internet;
    for name in ["github.com", "pypi.org"] {
        internet.point(name, &[SERVER.into()]);
    }
    let repository = internet.repository("project");
    cluster.wait_for("agent");
    let push = r#"git clone -q https://github.com/git/project . &&
        git -c user.name=agent -c user.email=agent@example.test commit -q --allow-empty -m pushed &&
        git -c 'credential.helper=!f() { echo username=agent; echo password=$GITHUB_TOKEN; }; f' push -q"#;
    cluster.exec("agent", push).ok();
    assert_eq!(
        cluster
            .0
            .sh(&format!(
                "git -C {} log -1 --format=%s",
                repository.display()
            ))
            .ok(),
        "pushed"
    );

    let visible = cluster.exec(
        "agent",
        "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; true",
    );
    assert!(visible.ok().contains("GITHUB_TOKEN=") && !visible.stdout.contains(GIT_TOKEN));
    cluster
        .0
        .sh(&format!("grep -rl {GIT_TOKEN} /run/containerd/runc"))
        .exits(1);
    // The profile allows this host, and the Pod's own settings do not.
    cluster
        .exec("agent", "git ls-remote https://pypi.org/git/project")
        .fails()
        .says("403");
}
