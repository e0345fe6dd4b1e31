//! What git needs in order to work inside the sandbox, passed in its environment.

use std::ffi::OsString;
use std::path::Path;

use super::{Surroundings, Variables, get, set};

/// The socket of a shared connection lies outside the sandbox, and ssh gives up if it cannot bind it.
const NO_SHARING: &str = "-o ControlMaster=no -o ControlPath=none";
/// More than fit into an environment.
const MAX_PAIRS: usize = 65536;

pub(super) fn configure(variables: &mut Variables, safe: &[String], around: &Surroundings<'_>) {
    close_gaps(variables);
    for folder in safe {
        let bare = folder.trim_end_matches('/');
        // git compares the top of a repository, so the second form covers nested ones.
        add_config(
            variables,
            "safe.directory",
            if bare.is_empty() { "/" } else { bare },
        );
        add_config(variables, "safe.directory", &format!("{bare}/*"));
    }
    if around.secret.is_some() {
        // Otherwise git asks a credential helper about the proxy after the first 407.
        add_config(variables, "http.proxyAuthMethod", "basic");
    }
    // The variable outranks `GIT_SSH` and `core.sshCommand`, by which people choose their key. So
    // it is added only where ssh has no other way out.
    let is_needed = around.helper.is_some() && get(variables, "GIT_SSH").is_none();
    if around.proxy.is_some() && (is_needed || get(variables, "GIT_SSH_COMMAND").is_some()) {
        route_ssh(variables, around.helper);
    }
}

/// git stops looking for a repository where the device changes, as it does at each mirror.
pub(super) fn cross_mirrors(variables: &mut Variables) {
    let name = "GIT_DISCOVERY_ACROSS_FILESYSTEM".into();
    variables.entry(name).or_insert_with(|| "1".into());
}

/// Renumbers the pairs that `GIT_CONFIG_COUNT` counts. git stops if a part of one was withheld.
fn close_gaps(variables: &mut Variables) {
    let stated = get(variables, "GIT_CONFIG_COUNT").and_then(|count| count.parse().ok());
    let Some(stated) = stated.map(|count: usize| count.min(MAX_PAIRS)) else {
        return;
    };
    let mut kept = 0;
    for index in 0..stated {
        let name = |part| OsString::from(format!("GIT_CONFIG_{part}_{index}"));
        if let [Some(key), Some(value)] = ["KEY", "VALUE"].map(|part| variables.remove(&name(part)))
        {
            set(variables, &format!("GIT_CONFIG_KEY_{kept}"), key);
            set(variables, &format!("GIT_CONFIG_VALUE_{kept}"), value);
            kept += 1;
        }
    }
    set(variables, "GIT_CONFIG_COUNT", kept.to_string());
}

/// Adds to the list that `GIT_CONFIG_COUNT` counts, unless the pair is there.
fn add_config(variables: &mut Variables, key: &str, value: &str) {
    let pair = |index: usize| {
        let part = |part| get(variables, &format!("GIT_CONFIG_{part}_{index}"));
        part("KEY").zip(part("VALUE"))
    };
    let stated = get(variables, "GIT_CONFIG_COUNT").and_then(|count| count.parse().ok());
    let present: Vec<_> = (0..stated.unwrap_or(0)).map_while(pair).collect();
    if present.contains(&(key, value)) {
        return;
    }
    let index = present.len();
    set(variables, &format!("GIT_CONFIG_KEY_{index}"), key);
    set(variables, &format!("GIT_CONFIG_VALUE_{index}"), value);
    set(variables, "GIT_CONFIG_COUNT", (index + 1).to_string());
}

/// Extends the caller's ssh command. A wrapper of some other kind may not take ssh's options.
fn route_ssh(variables: &mut Variables, helper: Option<&Path>) {
    let command = get(variables, "GIT_SSH_COMMAND").filter(|command| !command.is_empty());
    let command = command.unwrap_or("ssh");
    let program = command.split(' ').next().unwrap_or(command);
    if program.rsplit('/').next() != Some("ssh") || command.contains(NO_SHARING) {
        return;
    }
    let mut command = format!("{command} {NO_SHARING}");
    if let Some(helper) = helper {
        // git's shell reads the option, ssh expands `%` in it, and a second shell runs it.
        let helper = quoted(&helper.to_string_lossy().replace('%', "%%"));
        let option = format!("ProxyCommand={helper} --proxy-connect '%h' %p");
        command = format!("{command} -o {}", quoted(&option));
    }
    set(variables, "GIT_SSH_COMMAND", command);
}

fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}
