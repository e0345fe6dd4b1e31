//! The definitions of the two kinds of policy. Their schema is made from the settings' own.

use serde_json::{Value, json};

use crate::GROUP;

/// `schema` as the API server takes it: with no references, and no choice between types. Unknown keys
/// are kept, since a misspelled denial that was dropped would widen the policy.
fn structural(schema: &Value, root: &Value) -> Value {
    let is_null = |choice: &&Value| choice["type"] == "null" || *choice == "null";
    let only = |choices: &Value| match Vec::from_iter(
        choices.as_array()?.iter().filter(|choice| !is_null(choice)),
    )[..]
    {
        [only] => Some(only.clone()),
        _ => None,
    };
    let referred = schema["$ref"]
        .as_str()
        .and_then(|reference| root.pointer(&reference[1..]))
        .cloned();
    let inner = referred.or_else(|| {
        ["anyOf", "allOf"]
            .into_iter()
            .find_map(|key| only(&schema[key]))
    });
    let kind = only(&schema["type"]).unwrap_or(schema["type"].clone());
    let words = schema["oneOf"].as_array().and_then(|choices| {
        choices
            .iter()
            .map(|choice| choice.get("const"))
            .collect::<Option<Vec<_>>>()
    });
    let mut own = match (inner, kind.as_str(), words) {
        (Some(inner), ..) => structural(&inner, root),
        (_, _, Some(words)) => json!({"type": "string", "enum": words}),
        (_, Some("array"), _) => {
            json!({"type": "array", "items": structural(&schema["items"], root)})
        }
        (_, Some("object"), _) if schema["additionalProperties"].is_object() => {
            json!({"type": "object", "additionalProperties": structural(&schema["additionalProperties"], root)})
        }
        (_, Some("object"), _) => {
            let properties = schema["properties"]
                .as_object()
                .into_iter()
                .flatten()
                .filter(|(key, _)| !key.starts_with('$'));
            let properties = Value::from_iter(
                properties.map(|(key, value)| (key.clone(), structural(value, root))),
            );
            json!({"type": "object", "properties": properties, "x-kubernetes-preserve-unknown-fields": true})
        }
        (_, Some(kind), _) => json!({"type": kind}),
        _ => json!({"x-kubernetes-preserve-unknown-fields": true}),
    };
    schema
        .get("description")
        .inspect(|text| own["description"] = (*text).clone());
    own
}

fn definition(kind: &str, scope: &str, mut properties: Value) -> Value {
    let (settings, text) = (
        config_translator::settings::schema(),
        json!({"type": "string"}),
    );
    let settings = serde_json::to_value(settings).unwrap_or_default();
    properties["settings"] = structural(&settings, &settings);
    let plural = format!("{}ies", kind.to_lowercase().trim_end_matches('y'));
    let status = json!({"type": "object", "properties": {"observedGeneration": {"type": "integer"}, "valid": {"type": "boolean"}, "error": text}});
    let spec = json!({"type": "object", "properties": properties, "x-kubernetes-preserve-unknown-fields": true});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": format!("{plural}.{GROUP}")},
        "spec": {"group": GROUP, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [{
            "name": "v1", "served": true, "storage": true, "subresources": {"status": {}},
            "additionalPrinterColumns": [{"name": "Valid", "type": "boolean", "jsonPath": ".status.valid"}, {"name": "Error", "type": "string", "jsonPath": ".status.error"}],
            "schema": {"openAPIV3Schema": {"type": "object", "required": ["spec"], "properties": {"spec": spec, "status": status}}},
        }]},
    })
}

/// A YAML stream, with each on a line.
pub fn text() -> String {
    let texts = json!({"type": "array", "items": {"type": "string"}});
    let selector = json!({"type": "object", "description": "The Pods that it applies to. Without one, all of the namespace's.", "x-kubernetes-preserve-unknown-fields": true, "properties": {
        "matchLabels": {"type": "object", "additionalProperties": {"type": "string"}},
        "matchExpressions": {"type": "array", "items": {"type": "object", "properties": {"key": {"type": "string"}, "operator": {"type": "string"}, "values": texts}}},
    }});
    let all = [
        definition(
            "SandboxPolicy",
            "Namespaced",
            json!({"podSelector": selector}),
        ),
        definition(
            "ClusterSandboxPolicy",
            "Cluster",
            json!({"auditNamespaces": texts}),
        ),
    ];
    all.iter().fold(
        "# Made by `srt-node-agent crds`.\n".to_owned(),
        |text, one| format!("{text}---\n{one}\n"),
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_charts_definitions_are_current() {
        let stored = include_str!("../../deploy/chart/crds/policies.yaml");
        assert!(
            stored == super::text(),
            "run: cargo run -p srt-node-agent crds > deploy/chart/crds/policies.yaml"
        );
    }
}
