//! A real kubelet on a one-node cluster, with the files of `deploy/`.

use integration::engines::{IMAGE, Machine, with_machine};
use integration::hosts::{GIT_TOKEN, MACHINE, SERVER};
use integration::{Outcome, Run, eventually};
use serde_json::{Value, json};

use crate::containerd;
use crate::promises::{self, ACTS, CONFINED, FREE};

struct Cluster<'a>(&'a Machine<'a>);

impl<'a> Cluster<'a> {
    fn start(machine: &'a Machine<'a>) -> Self {
        containerd::shield_sysctls(machine);
        let network = json!({"cniVersion": "0.4.0", "name": "pods", "plugins": [{
            "type": "bridge", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "10.77.0.0/24"},
        }]});
        machine
            .sh("rm -rf /etc/cni; [ -s /etc/machine-id ] || openssl rand -hex 16 >/etc/machine-id")
            .ok();
        machine.write("/etc/cni/net.d/pods.conflist", network.to_string());
        let host = format!(
            r#"disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{IMAGE}"
            restrict_oom_score_adj = true
            cni.bin_dir = "/usr/lib/cni"
            containerd.default_runtime_name = "srt"
            "#
        );
        containerd::start(
            machine,
            &(host + include_str!("../../../deploy/containerd.toml")),
        );

        // One certificate is the CA, each server and each client.
        let names = format!("-subj /O=system:masters/CN=admin -addext subjectAltName=IP:{MACHINE}");
        machine
            .sh(&format!(
                "openssl req -x509 -newkey rsa:2048 -nodes -keyout /run/key -out /run/crt {names}"
            ))
            .ok();
        let access = json!({
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": format!("https://{MACHINE}:6443"), "certificate-authority": "/run/crt"}}],
            "users": [{"name": "test", "user": {"client-certificate": "/run/crt", "client-key": "/run/key"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        });
        machine.write("/home/.kube/config", access.to_string());
        machine.daemon(
            "etcd",
            &mut machine.command("etcd --data-dir /var/lib/etcd"),
        );
        let server = format!(
            "kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address {MACHINE} --allow-privileged
            --tls-cert-file /run/crt --tls-private-key-file /run/key --client-ca-file /run/crt
            --kubelet-client-certificate /run/crt --kubelet-client-key /run/key --kubelet-preferred-address-types InternalIP
            --service-account-issuer test --service-account-key-file /run/key --service-account-signing-key-file /run/key
            --service-cluster-ip-range 10.78.0.0/24 --authorization-mode RBAC --disable-admission-plugins ServiceAccount"
        );
        machine.daemon("apiserver", &mut machine.command(&server));
        machine
            .command("ctr -n k8s.io image import")
            .arg(machine.image())
            .run()
            .ok();
        let cluster = Self(machine);
        eventually("the API server is ready", || {
            ["get --raw /readyz", "get namespace default"]
                .iter()
                .all(|question| cluster.kubectl(question).code == Some(0))
        });

        // The machine's root may neither lower its OOM score nor raise its limits.
        let number = |script| machine.sh(script).ok().parse::<i64>().unwrap();
        let kubelet = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
            "authentication": {"x509": {"clientCAFile": "/run/crt"}},
            "tlsCertFile": "/run/crt", "tlsPrivateKeyFile": "/run/key",
            "failSwapOn": false, "failCgroupV1": false, "enforceNodeAllocatable": [], "makeIPTablesUtilChains": false,
            "volumePluginDir": "/run/volume-plugins", "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "1Mi"},
            "oomScoreAdj": number("cat /proc/self/oom_score_adj"), "maxOpenFiles": number("ulimit -Hn"),
        });
        machine.write("kubelet.json", kubelet.to_string());
        let kubelet = format!(
            "kubelet --config kubelet.json --kubeconfig /home/.kube/config --node-ip {MACHINE}"
        );
        machine.daemon("kubelet", &mut machine.command(&kubelet));
        cluster.create(include_str!("../../../deploy/runtimeclass.yaml"));
        cluster
    }

    fn kubectl(&self, arguments: &str) -> Outcome {
        self.0.command(&format!("kubectl {arguments}")).run()
    }

    fn create(&self, manifest: &str) {
        self.0.write("manifest", manifest);
        self.kubectl("create -f manifest").ok();
    }

    /// Each container is given by what sets it apart from an idle one.
    fn create_pod(&self, name: &str, annotations: Value, mut spec: Value) {
        for container in spec["containers"].as_array_mut().unwrap() {
            container["image"] = json!(IMAGE);
        }
        // There is no scheduler.
        (spec["nodeName"], spec["runtimeClassName"]) = (json!("node"), json!("srt"));
        let metadata = json!({"name": name, "annotations": annotations});
        self.create(
            &json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
                .to_string(),
        );
    }

    fn wait_for(&self, pod: &str) {
        let ready = self.kubectl(&format!(
            "wait --for condition=Ready --timeout 120s pod/{pod}"
        ));
        assert_eq!(ready.code, Some(0), "{}", self.kubectl("get events").stdout);
    }

    fn exec(&self, target: &str, script: &str) -> Outcome {
        self.0
            .command(&format!("kubectl exec {target} -- sh -c"))
            .arg(script)
            .run()
    }
}

#[test]
fn the_policy_holds_in_pods_and_one_pushes_with_a_secret_that_it_never_holds() {
    with_machine(
        &[
            "containerd",
            "etcd",
            "kube-apiserver",
            "kubelet",
            "kubectl",
            "openssl",
            "git",
        ],
        |machine| {
            promises::prepare(machine);
            machine.add_profile("agent", include_str!("../../../deploy/profiles/agent.json"));
            let cluster = Cluster::start(machine);

            let first = json!({"name": "first", "command": ["sh", "-c", format!("{ACTS}\nexec sleep infinity")]});
            let profile = json!({"io.srt.profile": "test"});
            cluster.create_pod("free", json!({}), json!({"containers": [first]}));
            cluster.create_pod(
                "host",
                profile.clone(),
                json!({"containers": [first], "hostNetwork": true}),
            );
            cluster.create_pod(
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
            cluster.create_pod(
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
        },
    );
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
    cluster.create_pod(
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

/// The example, with a node and the host's git added.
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
        "nodeName": "node",
        "volumes": [{"name": "usr", "hostPath": {"path": "/usr"}}],
        "containers": [{"name": "agent", "volumeMounts": [{"name": "usr", "mountPath": "/usr", "readOnly": true}]}],
    }});
    cluster.create(
        cluster
            .kubectl(&format!("patch --local -f pod.yaml -o json -p {patch}"))
            .ok(),
    );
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
