//! Which part of new settings a running sandbox can take.

use serde_json::Value;

use super::{Network, Settings};

/// `running` with the proxy's rules of `wanted`, and the other keys in which the two differ. A
/// section that `wanted` leaves out is taken as unchanged.
pub fn merge(running: &Settings, wanted: Settings) -> (Settings, Vec<String>) {
    let old = running.network.clone();
    let mut merged = Settings {
        // These were built into the sandbox's sockets, trust bundle, variables or profile.
        network: Network {
            tls_terminate: old.tls_terminate,
            http_proxy_port: old.http_proxy_port,
            socks_proxy_port: old.socks_proxy_port,
            publish: old.publish,
            declared_ports: old.declared_ports,
            allow_local_binding: old.allow_local_binding,
            allow_unix_sockets: old.allow_unix_sockets,
            allow_all_unix_sockets: old.allow_all_unix_sockets,
            allow_mach_lookup: old.allow_mach_lookup,
            ..wanted.network.clone()
        },
        ..running.clone()
    };
    if wanted.credentials != Default::default() {
        merged.credentials.sigv4 = wanted.credentials.sigv4;
    }
    let [got, wanted] = [&merged, &wanted].map(|one| serde_json::to_value(one).unwrap_or_default());
    let sections = keys(&wanted).filter(|&key| key != "network" && got[key] != wanted[key]);
    let mut fixed: Vec<_> = sections.cloned().collect();
    let (got, wanted) = (&got["network"], &wanted["network"]);
    let inner = keys(got).chain(keys(wanted));
    let inner = inner.filter(|&key| got[key] != wanted[key]);
    fixed.extend(inner.map(|key| format!("network.{key}")));
    fixed.sort();
    fixed.dedup();
    (merged, fixed)
}

fn keys(object: &Value) -> impl Iterator<Item = &String> {
    object.as_object().into_iter().flat_map(|map| map.keys())
}
