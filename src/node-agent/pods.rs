//! Keeping the file of each sandboxed Pod on this node as the cluster's policies say.
//!
//! Policies are watched only to know when to look. They are then listed afresh, so a Pod that is made
//! just after its policy never goes without it, and nothing of other namespaces is kept in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DynamicObject, ListParams, Patch, PatchParams};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{Config, Event, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use srt_protocol::cluster::{FOLDER, PodPolicy};
use tokio::time::{Instant, sleep_until};

use crate::metrics::Metrics;
use crate::policies::{self, CLUSTER_WIDE, NAMESPACED, Read, resource};
use crate::refusals::Notices;

const RETRY: Duration = Duration::from_secs(1);
/// Each policy can take a megabyte, and whoever administers a namespace can make any number.
const PAGE: u32 = 8;
const MAX_NAMESPACE_BYTES: usize = 1 << 20;

struct Keeper<'a> {
    client: Client,
    notices: &'a Notices,
    /// By uid, each with what was last written for it.
    pods: BTreeMap<String, (Pod, Option<PodPolicy>)>,
    /// The namespaces whose Pods' files may be out of date.
    due: BTreeSet<String>,
    /// The uids that a new list of Pods has had so far.
    listed: BTreeSet<String>,
    /// By namespace and name, the statuses that no agent has written yet.
    statuses: BTreeMap<(Option<String>, String), Value>,
}

pub async fn keep(client: Client, node: &str, metrics: &Metrics, notices: &Notices) -> Result<()> {
    let own = Config::default().fields(&format!("spec.nodeName={node}"));
    let mut pods = watcher(Api::<Pod>::all(client.clone()), own)
        .default_backoff()
        .boxed();
    let [namespaced, cluster_wide] = [NAMESPACED, CLUSTER_WIDE].map(|kind| {
        watcher(
            Api::<DynamicObject>::all_with(client.clone(), &resource(kind)),
            Config::default().page_size(PAGE),
        )
        .default_backoff()
        .boxed()
    });
    let mut changes = futures_util::stream::select(namespaced, cluster_wide);
    let mut keeper = Keeper {
        client,
        notices,
        pods: BTreeMap::new(),
        due: BTreeSet::new(),
        listed: BTreeSet::new(),
        statuses: BTreeMap::new(),
    };
    // Each node waits for another time, so that one writes a status and the rest see it.
    let turn = Duration::from_millis(
        std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), node) % 2000,
    );
    let (mut next_try, mut next_status) = (Instant::now(), Instant::now());
    loop {
        if keeper.statuses.is_empty() {
            next_status = Instant::now() + Duration::from_secs(1 << 20);
        }
        let done = tokio::select! {
            biased;
            Some(event) = pods.next() => event.map(|event| keeper.note_pod(event)).context("watching Pods"),
            Some(event) = changes.next() => {
                next_status = next_status.min(Instant::now() + turn);
                event.map(|event| keeper.note_policy(event)).context("watching policies")
            }
            () = sleep_until(next_try), if !keeper.due.is_empty() => keeper.write_due().await.inspect_err(|_| next_try = Instant::now() + RETRY),
            () = sleep_until(next_status) => keeper.write_status().await.inspect_err(|_| next_status = Instant::now() + RETRY),
        };
        metrics.note_round(
            keeper.pods.len(),
            done.inspect_err(|error| eprintln!("{error:#}")).is_ok(),
        );
    }
}

impl Keeper<'_> {
    fn note_pod(&mut self, event: Event<Pod>) {
        match event {
            Event::Init => self.listed.clear(),
            // Which classes lead to the runtime is not known here, so any Pod that names one gets a file.
            Event::Apply(mut pod) | Event::InitApply(mut pod)
                if pod
                    .spec
                    .as_ref()
                    .is_some_and(|spec| spec.runtime_class_name.is_some()) =>
            {
                let uid = pod.uid().unwrap_or_default();
                (pod.status, pod.metadata.managed_fields) = (None, None);
                let earlier = self.pods.remove(&uid);
                if earlier.as_ref().is_none_or(|(old, _)| {
                    (old.labels(), old.annotations()) != (pod.labels(), pod.annotations())
                }) {
                    self.due.extend(pod.namespace());
                }
                self.listed.insert(uid.clone());
                self.pods
                    .insert(uid, (pod, earlier.and_then(|(_, written)| written)));
            }
            Event::Apply(_) | Event::InitApply(_) => {}
            Event::Delete(pod) => self.forget(&pod.uid().unwrap_or_default()),
            Event::InitDone => {
                let files = Path::new(FOLDER).read_dir().into_iter().flatten().flatten();
                let stored = files.filter_map(|file| {
                    Some(file.file_name().to_str()?.strip_suffix(".json")?.to_owned())
                });
                let gone = Vec::from_iter(
                    stored
                        .chain(self.pods.keys().cloned())
                        .filter(|uid| !self.listed.contains(uid)),
                );
                gone.iter().for_each(|uid| self.forget(uid));
            }
        }
    }

    fn forget(&mut self, uid: &str) {
        self.pods.remove(uid);
        self.listed.remove(uid);
        PodPolicy::file_name(uid).map(|name| std::fs::remove_file(Path::new(FOLDER).join(name)));
    }

    fn note_policy(&mut self, event: Event<DynamicObject>) {
        let namespace = match &event {
            Event::Apply(object) | Event::InitApply(object) | Event::Delete(object) => {
                object.namespace()
            }
            // A policy may have gone while nothing was watched.
            Event::InitDone => None,
            Event::Init => return,
        };
        let here = self.pods.values().filter_map(|(pod, _)| pod.namespace());
        self.due
            .extend(here.filter(|own| namespace.as_ref().is_none_or(|namespace| namespace == own)));
        if let Event::Apply(object) | Event::InitApply(object) | Event::Delete(object) = &event {
            let (key, status) = (
                (namespace, object.name_any()),
                Read::of(object).status(object.metadata.generation),
            );
            match matches!(event, Event::Delete(_)) || object.data["status"] == status {
                true => self.statuses.remove(&key),
                false => self.statuses.insert(key, status),
            };
        }
    }

    fn api(&self, namespace: Option<&str>) -> Api<DynamicObject> {
        match namespace {
            Some(namespace) => {
                Api::namespaced_with(self.client.clone(), namespace, &resource(NAMESPACED))
            }
            None => Api::all_with(self.client.clone(), &resource(CLUSTER_WIDE)),
        }
    }

    async fn list(&self, namespace: Option<&str>) -> Result<Vec<Read>> {
        let (api, mut page, mut all, mut bytes) = (
            self.api(namespace),
            ListParams::default().limit(PAGE),
            Vec::new(),
            0,
        );
        loop {
            let listed = tokio::time::timeout(Duration::from_secs(10), api.list(&page))
                .await?
                .context("listing policies")?;
            bytes += listed
                .iter()
                .map(|policy| policy.data["spec"].to_string().len())
                .sum::<usize>();
            if namespace.is_some() && bytes > MAX_NAMESPACE_BYTES {
                return Ok(vec![Read::faulty(
                    "the namespace's policies take more than 1 MiB together".to_owned(),
                )]);
            }
            all.extend(listed.iter().map(Read::of));
            page.continue_token = listed.metadata.continue_.filter(|token| !token.is_empty());
            if page.continue_token.is_none() {
                return Ok(all);
            }
        }
    }

    async fn write_status(&mut self) -> Result<()> {
        let Some(((namespace, name), status)) = self.statuses.first_key_value() else {
            return Ok(());
        };
        self.api(namespace.as_deref())
            .patch_status(
                name,
                &PatchParams::default(),
                &Patch::Merge(json!({"status": status})),
            )
            .await
            .context("writing a policy's status")?;
        self.statuses.pop_first();
        Ok(())
    }

    async fn write_due(&mut self) -> Result<()> {
        let ceilings = self.list(None).await?;
        let mut outcome = Ok(());
        for namespace in self.due.clone() {
            let Ok(policies) = self
                .list(Some(&namespace))
                .await
                .map_err(|error| outcome = Err(error))
            else {
                continue;
            };
            for (uid, (pod, written)) in self
                .pods
                .iter_mut()
                .filter(|(_, (pod, _))| pod.namespace().as_ref() == Some(&namespace))
            {
                let (policy, Some(name)) = (
                    policies::of_pod(pod, &ceilings, &policies),
                    PodPolicy::file_name(uid),
                ) else {
                    continue;
                };
                if written.as_ref() == Some(&policy) {
                    continue;
                }
                // With a fault in it, a sidecar takes only what narrows.
                let draft = Path::new(FOLDER).join(".draft");
                std::fs::write(&draft, serde_json::to_vec(&policy)?)
                    .and_then(|()| std::fs::rename(&draft, Path::new(FOLDER).join(name)))
                    .context(FOLDER)?;
                if written.is_some() {
                    let text = policy.error.as_deref().unwrap_or(
                        "A container is restarted if more than its hosts and request rules differ",
                    );
                    self.notices.send(
                        [&namespace, &pod.name_any(), uid],
                        if policy.error.is_some() {
                            "SandboxPolicyInvalid"
                        } else {
                            "SandboxPolicyChanged"
                        },
                        text,
                    );
                }
                *written = Some(policy);
            }
            self.due.remove(&namespace);
        }
        outcome
    }
}
