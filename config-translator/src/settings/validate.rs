//! What the types cannot say: ranges, and keys that need one another. Hosts, globs and regular
//! expressions are checked where the policy parses them.

use std::fmt::Display;
use std::ops::RangeInclusive;

use super::spelling::names;
use super::{
    CredentialMode, Credentials, Encoding, Environment, Fallback, Filesystem, Network, Resources,
    Settings,
};

/// `PATH_MAX`.
pub(super) const MAX_PATH_BYTES: usize = 4096;
const MAX_NAME_BYTES: usize = 1024;

/// A value that cannot be used.
pub(super) struct Flaw {
    /// The keys and list indices that lead to it, joined by dots.
    pub place: String,
    pub message: String,
}

type Checked = Result<(), Flaw>;

fn require(holds: bool, place: impl Display, message: impl Display) -> Checked {
    if holds {
        return Ok(());
    }
    Err(Flaw {
        place: place.to_string(),
        message: message.to_string(),
    })
}

fn within<T: PartialOrd + Display>(
    value: Option<T>,
    range: RangeInclusive<T>,
    key: &str,
) -> Checked {
    let holds = value.is_none_or(|value| range.contains(&value));
    let (low, high) = range.into_inner();
    require(
        holds,
        key,
        format_args!("expected a number from {low} to {high}"),
    )
}

fn each<T>(list: &[T], key: &str, holds: impl Fn(&T) -> bool, message: &str) -> Checked {
    match list.iter().position(|entry| !holds(entry)) {
        Some(index) => require(false, format_args!("{key}.{index}"), message),
        None => Ok(()),
    }
}

fn filled(list: &[String], key: &str) -> Checked {
    each(list, key, |entry| !entry.trim().is_empty(), "is empty")
}

fn fits_path(path: &str, place: impl Display) -> Checked {
    let message = format_args!("a path has at most {MAX_PATH_BYTES} bytes");
    require(path.len() <= MAX_PATH_BYTES, place, message)
}

/// Refuses the first entry for which `advice` has a better spelling.
fn well_spelled(list: &[String], key: &str, advice: fn(&str) -> Option<String>) -> Checked {
    let mut entries = list.iter().enumerate();
    match entries.find_map(|(index, entry)| Some((index, advice(entry)?))) {
        Some((index, advice)) => require(false, format_args!("{key}.{index}"), advice),
        None => Ok(()),
    }
}

pub(super) fn check(settings: &Settings) -> Checked {
    require(
        settings.default != Some(Fallback::Allow) || settings.network.default.is_some(),
        "default",
        r#""allow" does not open the network, and needs "default": "deny" under network to say so"#,
    )?;
    let depth = settings.mandatory_deny_search_depth;
    within(depth, 1..=10, "mandatoryDenySearchDepth")?;
    each(
        &settings.devices,
        "devices",
        |node| node.starts_with("/dev/") && !node.split('/').any(|part| part == ".."),
        "expected a path or glob under /dev",
    )?;
    filled(&settings.git.safe_directories, "git.safeDirectories")?;
    settings.filesystem.as_ref().map_or(Ok(()), filesystem)?;
    network(&settings.network)?;
    environment(&settings.environment)?;
    credentials(&settings.credentials, &settings.network)?;
    resources(&settings.resources)
}

fn filesystem(files: &Filesystem) -> Checked {
    for (list, key) in [
        (&files.deny_read, "filesystem.denyRead"),
        (&files.allow_read, "filesystem.allowRead"),
        (&files.allow_write, "filesystem.allowWrite"),
        (&files.deny_write, "filesystem.denyWrite"),
        (&files.ask_read, "filesystem.askRead"),
        (&files.ask_write, "filesystem.askWrite"),
        (&files.hold, "filesystem.hold"),
    ] {
        each(list, key, |entry| !entry.path.is_empty(), "is empty")?;
    }
    filled(&files.unprotect, "filesystem.unprotect")
}

fn network(network: &Network) -> Checked {
    const PORT: &str = "expected a port from 1 to 65535";
    require(
        network.default != Some(Fallback::Allow),
        "network.default",
        r#"only "deny" is accepted; to allow every host, put "*" in allowedDomains"#,
    )?;
    require(
        network.http_proxy_port != Some(0),
        "network.httpProxyPort",
        PORT,
    )?;
    require(
        network.socks_proxy_port != Some(0),
        "network.socksProxyPort",
        PORT,
    )?;
    let local = &network.allow_local_ports;
    each(local, "network.allowLocalPorts", |port| *port != 0, PORT)?;
    let mut taken = std::collections::BTreeSet::new();
    for (index, ports) in network.publish.iter().enumerate() {
        require(
            taken.insert(ports.outside),
            format_args!("network.publish.{index}"),
            format_args!("port {} is published twice", ports.outside),
        )?;
    }
    filled(&network.allow_unix_sockets, "network.allowUnixSockets")?;
    filled(
        &network.strip_response_headers,
        "network.stripResponseHeaders",
    )?;
    let headers = &network.strip_response_headers;
    well_spelled(headers, "network.stripResponseHeaders", names::header)?;
    for (list, key) in [
        (&network.deny_read, "network.denyRead"),
        (&network.deny_write, "network.denyWrite"),
    ] {
        for (index, restriction) in list.iter().enumerate() {
            let key = format!("{key}.{index}.path");
            well_spelled(&restriction.paths, &key, names::request)?;
        }
    }
    each(
        &network.allow_mach_lookup,
        "network.allowMachLookup",
        |name| !name.is_empty() && !name.strip_suffix('*').unwrap_or(name).contains('*'),
        r#"expected a service's name, with "*" at most at its end"#,
    )?;
    if let Some(mitm) = &network.mitm_proxy {
        let key = "network.mitmProxy.socketPath";
        require(
            mitm.socket_path.starts_with('/'),
            key,
            "expected an absolute path",
        )?;
        let address = std::os::unix::net::SocketAddr::from_pathname(&mitm.socket_path);
        require(
            address.is_ok(),
            key,
            "a socket's path has at most about 100 bytes",
        )?;
    }
    let Some(tls) = &network.tls_terminate else {
        return Ok(());
    };
    require(
        tls.ca_cert_path.is_some() == tls.ca_key_path.is_some(),
        "network.tlsTerminate",
        "give both caCertPath and caKeyPath, or neither",
    )?;
    for (path, key) in [
        (&tls.ca_cert_path, "network.tlsTerminate.caCertPath"),
        (&tls.ca_key_path, "network.tlsTerminate.caKeyPath"),
    ] {
        path.iter().try_for_each(|path| fits_path(path, key))?;
    }
    for (index, path) in tls.extra_ca_cert_paths.iter().enumerate() {
        let place = format_args!("network.tlsTerminate.extraCaCertPaths.{index}");
        fits_path(path, place)?;
    }
    within(
        tls.max_tunnels,
        1..=65536,
        "network.tlsTerminate.maxTunnels",
    )?;
    let key = "network.tlsTerminate.handshakeTimeoutMs";
    within(tls.handshake_timeout_ms, 100..=600_000, key)
}

fn environment(environment: &Environment) -> Checked {
    let allowed = environment.allow.as_deref().unwrap_or_default();
    for (list, key) in [
        (allowed, "environment.allow"),
        (&environment.deny, "environment.deny"),
    ] {
        each(
            list,
            key,
            |name| is_variable(name),
            "expected a variable's name or a glob",
        )?;
    }
    well_spelled(&environment.deny, "environment.deny", names::variable)?;
    environment.set.keys().try_for_each(|name| {
        require(
            is_variable(name),
            format_args!("environment.set.{name}"),
            r#"a variable's name cannot be empty or hold "=""#,
        )
    })
}

fn is_variable(name: &str) -> bool {
    !name.is_empty() && !name.contains('=')
}

fn credentials(credentials: &Credentials, network: &Network) -> Checked {
    let can_inject = network.tls_terminate.is_some() || credentials.allow_plaintext_inject;
    for host in credentials.ssh_agent.iter().flat_map(|agent| &agent.hosts) {
        require(
            crate::policy::network::HostName::parse_with_port(host).is_ok(),
            format_args!("credentials.sshAgent.hosts"),
            format_args!(
                "{:?} is not one host, such as \"github.com\"",
                super::shortened(host)
            ),
        )?;
    }
    let usable = |place: &str, mode: CredentialMode, hosts: Option<&[String]>| {
        require(
            mode == CredentialMode::Deny || can_inject || hosts == Some(&[]),
            format_args!("{place}.mode"),
            r#""mask" needs "tlsTerminate": {} under network, or credentials.allowPlaintextInject"#,
        )
    };
    for (index, variable) in credentials.env_vars.iter().enumerate() {
        let place = format!("credentials.envVars.{index}");
        let name = &variable.name;
        require(
            name.len() <= MAX_NAME_BYTES,
            format_args!("{place}.name"),
            format_args!("a name has at most {MAX_NAME_BYTES} bytes"),
        )?;
        require(
            name.starts_with(|c: char| !c.is_ascii_digit())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'),
            format_args!("{place}.name"),
            names::variable(name).unwrap_or_else(|| {
                "expected a variable's name: letters, digits and underscores".to_owned()
            }),
        )?;
        usable(&place, variable.mode, variable.inject_hosts.as_deref())?;
        claims(&place, variable.decode, variable.mask_claims.as_deref())?;
    }
    for (index, file) in credentials.files.iter().enumerate() {
        let place = format!("credentials.files.{index}");
        require(
            !file.path.is_empty(),
            format_args!("{place}.path"),
            "is empty",
        )?;
        fits_path(&file.path, format_args!("{place}.path"))?;
        require(
            file.mode == CredentialMode::Deny || !file.path.ends_with('/'),
            format_args!("{place}.path"),
            r#"only a file can be masked; name one, or use the mode "deny""#,
        )?;
        usable(&place, file.mode, file.inject_hosts.as_deref())?;
        claims(&place, file.decode, file.mask_claims.as_deref())?;
    }
    aws_pairs(credentials)
}

fn claims(place: &str, decode: Option<Encoding>, claims: Option<&[String]>) -> Checked {
    let Some(claims) = claims else { return Ok(()) };
    let key = format!("{place}.maskClaims");
    require(decode.is_some(), &key, r#"needs "decode": "jwt" beside it"#)?;
    require(
        !claims.is_empty(),
        &key,
        "name a claim, or leave the key out to mask the whole token",
    )?;
    filled(claims, &key)
}

fn aws_pairs(credentials: &Credentials) -> Checked {
    let masked = credentials
        .env_vars
        .iter()
        .filter(|entry| entry.is_masked_whole());
    let mut unpaired: std::collections::BTreeSet<_> = masked.map(|entry| &entry.name).collect();
    for (index, pair) in credentials.aws_pairs.iter().enumerate() {
        for (key, name) in [
            ("accessKeyIdVar", Some(&pair.access_key_id_var)),
            ("secretAccessKeyVar", Some(&pair.secret_access_key_var)),
            ("sessionTokenVar", pair.session_token_var.as_ref()),
        ] {
            require(
                name.is_none_or(|name| unpaired.remove(name)),
                format_args!("credentials.awsPairs.{index}.{key}"),
                "expected a variable that envVars masks without extract or decode, and that is named only once in awsPairs",
            )?;
        }
    }
    Ok(())
}

fn resources(resources: &Resources) -> Checked {
    // The kernel's own bounds: a quota of 1 ms in 100, and PID_MAX_LIMIT.
    within(resources.cpus, 0.01..=65536.0, "resources.cpus")?;
    within(resources.pids, 1..=4_194_304, "resources.pids")
}
