//! Reading the cluster's policies, and what they come to for one Pod.

use anyhow::{Context, Result};
use config_translator::policy::environment::EnvironmentPolicy;
use config_translator::policy::network::NetworkPolicy;
use config_translator::policy::{self, Policy};
use config_translator::settings::Settings;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;
use serde_json::{Value, json};
use srt_protocol::cluster::{PodPolicy, VERSION};

pub const NAMESPACED: &str = "SandboxPolicy";
pub const CLUSTER_WIDE: &str = "ClusterSandboxPolicy";

pub fn resource(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(crate::GROUP, "v1", kind))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Spec {
    #[serde(rename = "podSelector")]
    _selector: Option<Value>,
    settings: Option<Value>,
    #[serde(default)]
    audit_namespaces: Vec<String>,
}

/// One policy. If it has a fault, so has each Pod that it might select.
pub struct Read {
    name: String,
    selector: Selector,
    settings: Result<Option<Settings>, String>,
    audits: Vec<String>,
}

impl Read {
    pub fn of(object: &DynamicObject) -> Self {
        let mut read = Self {
            name: object.name_any(),
            selector: Selector::default(),
            settings: Ok(None),
            audits: Vec::new(),
        };
        read.settings = read.take(object).map_err(|error| format!("{error:#}"));
        read
    }

    /// Stands for the policies of a namespace that cannot be read.
    pub fn faulty(fault: String) -> Self {
        Self {
            name: "*".to_owned(),
            selector: Selector::default(),
            settings: Err(fault),
            audits: Vec::new(),
        }
    }

    fn take(&mut self, object: &DynamicObject) -> Result<Option<Settings>> {
        let is_ceiling = object.namespace().is_none();
        // This comes first, so that another fault stops only the Pods that it selects.
        if let Some(selector) = object.data["spec"].get("podSelector").cloned() {
            let is_known = |key: &String| ["matchLabels", "matchExpressions"].contains(&&**key);
            anyhow::ensure!(
                !is_ceiling
                    && selector
                        .as_object()
                        .is_some_and(|keys| keys.keys().all(is_known)),
                "spec.podSelector: a {NAMESPACED} takes matchLabels and matchExpressions there"
            );
            self.selector = serde_json::from_value::<LabelSelector>(selector)?
                .try_into()
                .context("spec.podSelector")?;
        }
        let spec = Spec::deserialize(&object.data["spec"]).context("spec")?;
        anyhow::ensure!(
            is_ceiling || spec.audit_namespaces.is_empty(),
            "spec.auditNamespaces: only a {CLUSTER_WIDE} can turn audit mode on"
        );
        self.audits = spec.audit_namespaces;
        let Some(settings) = spec.settings.or((!is_ceiling).then(|| json!({}))) else {
            return Ok(None);
        };
        let layers = [Settings::parse(
            settings.to_string().as_bytes(),
            "spec.settings",
        )?];
        anyhow::ensure!(
            layers[0].devices.is_empty(),
            "spec.settings.devices: a Pod gets devices from the kubelet"
        );
        NetworkPolicy::new(&layers)?;
        EnvironmentPolicy::new(&layers)?;
        let mut context = policy::Context::new("/nowhere".into(), Some("/nowhere".into()));
        context.container = true;
        Policy::new(&layers, &context)?;
        Ok(layers.into_iter().next())
    }

    pub fn status(&self, generation: Option<i64>) -> Value {
        json!({"observedGeneration": generation, "valid": self.settings.is_ok(), "error": self.settings.as_ref().err().map_or("", |error| error)})
    }
}

/// The TCP ports that its containers declare, or that the kubelet probes.
fn ports(pod: &Pod) -> Vec<u16> {
    let mut ports = Vec::new();
    for container in pod.spec.iter().flat_map(|spec| {
        spec.containers
            .iter()
            .chain(spec.init_containers.iter().flatten())
    }) {
        let declared = container.ports.iter().flatten().filter(|port| {
            port.protocol
                .as_deref()
                .is_none_or(|protocol| protocol == "TCP")
        });
        ports.extend(declared.map(|port| port.container_port));
        for probe in [
            &container.liveness_probe,
            &container.readiness_probe,
            &container.startup_probe,
        ]
        .into_iter()
        .flatten()
        {
            let probed = probe
                .http_get
                .iter()
                .map(|get| &get.port)
                .chain(probe.tcp_socket.iter().map(|socket| &socket.port));
            ports.extend(
                probed
                    .filter_map(|port| {
                        if let IntOrString::Int(port) = port {
                            Some(*port)
                        } else {
                            None
                        }
                    })
                    .chain(probe.grpc.iter().map(|grpc| grpc.port)),
            );
        }
    }
    ports.sort_unstable();
    ports.dedup();
    ports
        .into_iter()
        .filter_map(|port| port.try_into().ok())
        .collect()
}

/// `policies` are those of the Pod's namespace.
pub fn of_pod(pod: &Pod, ceilings: &[Read], policies: &[Read]) -> PodPolicy {
    let mut error = None;
    let mut layers = |kind: &str, all: &[Read]| {
        let selecting = all
            .iter()
            .filter(|read| read.selector.matches(pod.labels()));
        Vec::from_iter(selecting.filter_map(|read| {
            read.settings
                .as_ref()
                .inspect_err(|fault| error = Some(format!("{kind} {}: {fault}", read.name)))
                .ok()?
                .clone()
        }))
    };
    let (limits, policies) = (layers(CLUSTER_WIDE, ceilings), layers(NAMESPACED, policies));
    let redirects = pod
        .spec
        .as_ref()
        .filter(|_| !limits.is_empty())
        .is_some_and(|spec| {
            let dns = spec
                .dns_config
                .iter()
                .flat_map(|dns| dns.nameservers.iter().chain(&dns.searches));
            spec.host_aliases.iter().flatten().count() + dns.flatten().count() > 0
        });
    let redirection = || {
        format!(
            "hostAliases, and the servers or searches of dnsConfig, could lead a name that the {CLUSTER_WIDE} allows anywhere; remove them"
        )
    };
    PodPolicy {
        version: VERSION,
        ceilings: limits,
        policies,
        error: error.or_else(|| redirects.then(redirection)),
        annotations: pod
            .annotations()
            .clone()
            .into_iter()
            .filter(|(key, _)| key.starts_with("io.srt."))
            .collect(),
        audit: ceilings.iter().any(|read| {
            pod.namespace()
                .is_some_and(|namespace| read.audits.contains(&namespace))
        }),
        ports: ports(pod),
    }
}
