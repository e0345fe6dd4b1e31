//! A one-node Kubernetes cluster on a machine: etcd, the control plane, containerd and a kubelet.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::{IMAGE, Machine};
use crate::hosts::{MACHINE, SERVER};
use crate::{Outcome, Run, binary, eventually};

/// The first address of the Services' range. Nothing forwards it, so the API server has it itself.
const API_SERVICE: &str = "10.78.0.1";

/// A cluster whose only node is named `node`.
pub struct Cluster<'a>(pub &'a Machine<'a>);

impl<'a> Cluster<'a> {
    /// The programs that it runs.
    pub const NEEDS: &'static [&'static str] = &[
        "containerd",
        "curl",
        "etcd",
        "git",
        "helm",
        "jq",
        "kube-apiserver",
        "kube-controller-manager",
        "kube-scheduler",
        "kubectl",
        "kubelet",
        "openssl",
        "runc",
    ];
    /// Where the chart puts the runtime.
    pub const RUNTIME: &'static str = "/var/lib/srt/bin/srt-runtime";

    /// `more` goes into the CRI plug-in's table of containerd's configuration.
    pub fn start(machine: &'a Machine<'a>, more: &str) -> Self {
        machine.shield_sysctls();
        let network = json!({"cniVersion": "0.4.0", "name": "pods", "plugins": [{
            "type": "bridge", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "10.77.0.0/24"},
        }]});
        machine
            .sh("rm -rf /etc/cni; [ -s /etc/machine-id ] || openssl rand -hex 16 >/etc/machine-id")
            .ok();
        machine.write("/etc/cni/net.d/pods.conflist", network.to_string());
        machine.start_containerd(&format!(
            r#"disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{IMAGE}"
            restrict_oom_score_adj = true
            cni.bin_dir = "/usr/lib/cni"
            {more}"#
        ));
        let cluster = Self(machine);
        cluster.make_certificates();
        machine.daemon(
            "etcd",
            &mut machine.command("etcd --data-dir /var/lib/etcd --unsafe-no-fsync"),
        );
        cluster.start_api_server();
        cluster.import(&machine.image());
        cluster.wait_for_api_server();
        cluster.start_kubelet();
        let common = "--kubeconfig /home/.kube/config --leader-elect=false --secure-port 0";
        let controllers =
            "daemonset,job,serviceaccount,root-ca-cert-publisher,garbagecollector,nodelifecycle";
        machine.daemon(
            "scheduler",
            &mut machine.command(&format!("kube-scheduler {common}")),
        );
        machine.daemon("controllers", &mut machine.command(&format!("kube-controller-manager {common} --root-ca-file /run/ca --controllers {controllers}")));
        eventually("Pods can be made", || {
            cluster.kubectl("get serviceaccount default").code == Some(0)
        });
        cluster
    }

    /// One certificate is each server's and the administrator's.
    fn make_certificates(&self) {
        let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
        self.0.sh(&format!(
            "ip address add {API_SERVICE}/32 dev lo
            {new} -keyout /run/ca-key -out /run/ca -subj /CN=authority
            {new} -keyout /run/key -out /run/crt -CA /run/ca -CAkey /run/ca-key -subj /O=system:masters/CN=admin \
                -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{MACHINE},IP:{API_SERVICE}"
        )).ok();
        let access = json!({
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": format!("https://{MACHINE}"), "certificate-authority": "/run/ca"}}],
            "users": [{"name": "test", "user": {"client-certificate": "/run/crt", "client-key": "/run/key"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        });
        self.0.write("/home/.kube/config", access.to_string());
    }

    /// Starts it, or starts it again. Each request of a service account is noted in `audit.log`.
    pub fn start_api_server(&self) {
        let rules = json!([{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}, {"level": "None"}]);
        self.0.write(
            "audit.json",
            json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules}).to_string(),
        );
        let server = format!(
            "echo $$ >/run/apiserver.pid; exec kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address {MACHINE} \
            --secure-port 443 --allow-privileged --tls-cert-file /run/crt --tls-private-key-file /run/key --client-ca-file /run/ca \
            --kubelet-client-certificate /run/crt --kubelet-client-key /run/key --kubelet-preferred-address-types InternalIP \
            --service-account-issuer test --service-account-key-file /run/crt --service-account-signing-key-file /run/key \
            --service-cluster-ip-range 10.78.0.0/24 --authorization-mode RBAC --audit-policy-file audit.json --audit-log-path audit.log"
        );
        self.0
            .daemon("apiserver", self.0.command("sh -c").arg(server));
    }

    /// Returns once it takes requests.
    pub fn wait_for_api_server(&self) {
        eventually("the API server is ready", || {
            ["get --raw /readyz", "get namespace default"]
                .iter()
                .all(|question| self.kubectl(question).code == Some(0))
        });
    }

    fn start_kubelet(&self) {
        // The machine's root may neither lower its OOM score nor raise its limits.
        let number = |script| self.0.sh(script).ok().parse::<i64>().unwrap();
        let kubelet = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
            "authentication": {"x509": {"clientCAFile": "/run/ca"}},
            "tlsCertFile": "/run/crt", "tlsPrivateKeyFile": "/run/key",
            "failSwapOn": false, "failCgroupV1": false, "enforceNodeAllocatable": [], "makeIPTablesUtilChains": false,
            "volumePluginDir": "/run/volume-plugins", "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "1Mi"}, "clusterDNS": [SERVER], "clusterDomain": "cluster.local",
            "oomScoreAdj": number("cat /proc/self/oom_score_adj"), "maxOpenFiles": number("ulimit -Hn"),
        });
        self.0.write("kubelet.json", kubelet.to_string());
        let kubelet = format!(
            "kubelet --config kubelet.json --kubeconfig /home/.kube/config --node-ip {MACHINE}"
        );
        self.0.daemon("kubelet", &mut self.0.command(&kubelet));
    }

    fn import(&self, archive: &Path) {
        self.0
            .command("ctr -n k8s.io image import")
            .arg(archive)
            .run()
            .ok();
    }

    /// Builds the agent's image, installs the chart as `srt` in `kube-system`, and waits for the node's label.
    pub fn install_chart(&self) {
        let (repository, archive) = (
            Path::new(env!("CARGO_MANIFEST_DIR")).join(".."),
            self.0.folder.join("agent.tar"),
        );
        Command::new(repository.join("hack/package-image"))
            .args([binary("srt-node-agent").parent().unwrap(), &archive])
            .run()
            .ok();
        Command::new("cp")
            .arg("-r")
            .args([&repository.join("deploy/chart"), &self.0.folder])
            .run()
            .ok();
        self.import(&archive);
        self.0.write(
            "values.json",
            json!({"binary": Self::RUNTIME, "restartCommand": Machine::RESTART_CONTAINERD})
                .to_string(),
        );
        self.helm("install srt ./chart --values values.json --wait")
            .ok();
        self.kubectl("wait node/node --for jsonpath={.metadata.labels.srt\\.io/ready}=true")
            .ok();
    }

    /// Runs it for `kube-system`.
    pub fn helm(&self, arguments: &str) -> Outcome {
        let mut outcome = self
            .0
            .command(&format!(
                "helm --namespace kube-system {arguments} --timeout 100s"
            ))
            .run();
        if outcome.code != Some(0) {
            outcome.stderr += &self
                .0
                .sh("kubectl get events -A; cat /var/log/pods/kube-system_*/*/*")
                .stdout;
        }
        outcome
    }

    /// Spaces separate the arguments.
    pub fn kubectl(&self, arguments: &str) -> Outcome {
        self.0.command(&format!("kubectl {arguments}")).run()
    }

    /// Makes or changes what `manifest` describes.
    pub fn apply(&self, manifest: impl ToString) -> Outcome {
        std::fs::write(self.0.folder.join("manifest"), manifest.to_string()).unwrap();
        self.kubectl("apply -f manifest")
    }

    /// A sandboxed Pod. Each container is given by what sets it apart from an idle one.
    pub fn pod(metadata: Value, mut spec: Value) -> Value {
        for list in ["containers", "initContainers"] {
            let containers = spec.get_mut(list).and_then(Value::as_array_mut);
            containers
                .into_iter()
                .flatten()
                .for_each(|container| container["image"] = json!(IMAGE));
        }
        (
            spec["runtimeClassName"],
            spec["terminationGracePeriodSeconds"],
        ) = (json!("srt"), json!(1));
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    }

    /// Waits until it is ready. `pod` can be followed by flags.
    pub fn wait_for(&self, pod: &str) {
        let ready = self.kubectl(&format!(
            "wait --for condition=Ready --timeout 120s pod/{pod}"
        ));
        assert_eq!(
            ready.code,
            Some(0),
            "{}",
            self.kubectl("get events -A").stdout
        );
    }

    /// `target` is a Pod's name and any flags.
    pub fn exec(&self, target: &str, script: &str) -> Outcome {
        self.0
            .command(&format!("kubectl exec {target} -- sh -c"))
            .arg(script)
            .run()
    }
}
