//! Rewrites the other spellings in use into ours, and sorts out the keys of the npm `srt` that have
//! no field here. Nodes keep their place in the text, so later faults point at what was written.

use jsonc_parser::ast::{Array, Object, ObjectProp, ObjectPropName, Value, WordLit};
use jsonc_parser::common::Ranged;
use serde::Deserialize;

use super::Network;
use super::fault::Fault;
use super::tree::Node;

/// Keys that locate the npm `srt`'s own tools, serve Windows or serve an editor.
pub(super) const INERT: [&str; 7] = [
    "$schema",
    "bwrapPath",
    "javaAgentJarPath",
    "ripgrep",
    "seccomp",
    "socatPath",
    "windows",
];

/// A list's other name: its section, that name, and the lists that get its entries.
pub(super) const ALIASES: [(&str, &str, &[&str]); 3] = [
    ("filesystem", "allowed_paths", &["allowWrite"]),
    ("filesystem", "blocked_paths", &["denyRead", "denyWrite"]),
    ("network", "allowed_domains", &["allowedDomains"]),
];

/// What the tree said that has no key of ours.
pub(super) struct Switches {
    network_enabled: bool,
    all_unix_sockets: bool,
}

impl Switches {
    pub fn apply(self, network: &mut Network) {
        network.allow_all_unix_sockets |= self.all_unix_sockets;
        if !self.network_enabled {
            network.allowed_domains.clear();
            network.allow_read.clear();
            network.allow_write.clear();
            network.ask_read.clear();
            network.allow_local_ports.clear();
            network.http_proxy_port = None;
            network.socks_proxy_port = None;
            // A denial, so that neither a preset nor the library's callback opens a host again.
            network.denied_domains.push("*".to_owned());
        }
    }
}

pub(super) fn fold(root: &mut Object<'_>) -> Result<Switches, Fault> {
    let kept = |property: &ObjectProp<'_>| !INERT.contains(&property.name.as_str());
    root.properties.retain(kept);
    for (name, alias, lists) in ALIASES {
        if let Some(section) = section(root, name) {
            move_entries(section, alias, lists)?;
        }
    }
    let mut network_enabled = true;
    if let Some(network) = section(root, "network") {
        network_enabled = take_flag(network, "enabled")?.unwrap_or(true);
        if let Some(found) = network.take("ruleCallbacks") {
            return Err(Fault::new(
                found.start(),
                "callbacks are functions, so only a library can be given them",
            ));
        }
    }
    Ok(Switches {
        network_enabled,
        all_unix_sockets: take_all_unix_sockets(root)?,
    })
}

fn take_all_unix_sockets(root: &mut Object<'_>) -> Result<bool, Fault> {
    const KEY: &str = "allowAllUnixSockets";
    let Some(top) = take_flag(root, KEY)? else {
        return Ok(false);
    };
    let network = root.get_object("network");
    match network.and_then(|network| network.get_boolean(KEY)) {
        Some(own) if own.value != top => Err(Fault::new(
            own.start(),
            "contradicts allowAllUnixSockets at the top level; keep one of the two",
        )),
        _ => Ok(top),
    }
}

fn take_flag(object: &mut Object<'_>, key: &str) -> Result<Option<bool>, Fault> {
    let read = |flag: ObjectProp<'_>| bool::deserialize(Node(&flag.value));
    object.take(key).map(read).transpose()
}

fn move_entries(
    section: &mut Object<'_>,
    alias: &str,
    lists: &[&'static str],
) -> Result<(), Fault> {
    let Some(ObjectProp { range, value, .. }) = section.take(alias) else {
        return Ok(());
    };
    for list in lists {
        match (child(section, list), &value) {
            (Some(Value::Array(own)), Value::Array(Array { elements, .. })) => {
                own.elements.extend(elements.iter().cloned());
            }
            (Some(_), Value::Array(_)) => {}
            (Some(_), _) => return Err(Fault::new(value.start(), "expected a list")),
            (None, _) => section.properties.push(ObjectProp {
                range,
                name: ObjectPropName::Word(WordLit { range, value: list }),
                value: value.clone(),
            }),
        }
    }
    Ok(())
}

fn child<'t, 'a>(object: &'t mut Object<'a>, key: &str) -> Option<&'t mut Value<'a>> {
    let mut properties = object.properties.iter_mut();
    let found = properties.find(|property| property.name.as_str() == key)?;
    Some(&mut found.value)
}

fn section<'t, 'a>(object: &'t mut Object<'a>, key: &str) -> Option<&'t mut Object<'a>> {
    child(object, key).and_then(as_object)
}

fn as_object<'t, 'a>(value: &'t mut Value<'a>) -> Option<&'t mut Object<'a>> {
    match value {
        Value::Object(object) => Some(object),
        _ => None,
    }
}
