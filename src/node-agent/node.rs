//! The label that brings sandboxed Pods to a node, and taking the runtime off every node.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::json;

pub async fn label(client: &Client, node: &str, is_ready: bool) -> Result<()> {
    let patch = json!({"metadata": {"labels": {format!("{}/ready", crate::GROUP): is_ready.then_some("true")}}});
    Api::<Node>::all(client.clone())
        .patch(node, &PatchParams::default(), &Patch::Merge(patch))
        .await
        .map(drop)
        .context("labelling the node")
}

/// An agent cannot tell an upgrade from the end, so each is started once more, and told.
pub async fn retire(client: Client, name: &str) -> Result<()> {
    let (api, told) = (
        Api::<DaemonSet>::default_namespaced(client),
        |name: &str| json!([{"name": name, "env": [{"name": "SRT_RETIRED", "value": "true"}]}]),
    );
    let patch = json!({"spec": {
        "updateStrategy": {"rollingUpdate": {"maxUnavailable": "100%"}},
        "template": {"spec": {"initContainers": told("install"), "containers": told("agent")}},
    }});
    let generation = api
        .patch(name, &PatchParams::default(), &Patch::Strategic(patch))
        .await?
        .metadata
        .generation;
    loop {
        let status = api.get(name).await?.status.unwrap_or_default();
        let all = status.desired_number_scheduled;
        if status.observed_generation >= generation
            && [
                status.updated_number_scheduled.unwrap_or(0),
                status.number_ready,
            ] == [all; 2]
        {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
