//! The settings of an agent's run: the user's, with `init`'s and the profile's added.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use config_translator::policy::files::protected_names;
use config_translator::policy::network::{HostName, NetworkPolicy};
use config_translator::policy::{Context, Policy};
use config_translator::settings::Settings;
use regex_lite::Regex;
use serde_json::{Value, json};

use super::profile::Profile;

pub struct Composed {
    pub settings: Settings,
    /// The variables and files whose secrets are masked.
    pub masked: Vec<String>,
    /// The logins that the agent renews by itself, and so has to read.
    pub unmasked: Vec<String>,
    /// The hosts of base URLs that the settings do not allow.
    pub unreachable: Vec<String>,
}

/// Adds `more` to `own`. Lists are joined, and of two other values `own`'s stays.
pub fn merge(own: &mut Value, more: Value) {
    match (own, more) {
        (Value::Object(own), Value::Object(more)) => more
            .into_iter()
            .for_each(|(key, value)| merge(own.entry(key).or_insert(Value::Null), value)),
        (Value::Array(own), Value::Array(more)) => {
            for item in more {
                own.extend((!own.contains(&item)).then_some(item));
            }
        }
        (own @ Value::Null, more) => *own = more,
        _ => {}
    }
}

pub fn locate(path: &str, context: &Context) -> Option<PathBuf> {
    context.anchor(path).map(|(start, rest)| start.join(rest))
}

fn read(path: &str, context: &Context) -> Option<String> {
    String::from_utf8(srt_proxy::credentials::read_file(&locate(path, context)?).ok()?).ok()
}

fn groups(pattern: Option<&String>, text: &str) -> Vec<String> {
    let regex = pattern.and_then(|pattern| Regex::new(pattern).ok());
    let found = regex.iter().flat_map(|regex| regex.captures_iter(text));
    found
        .filter_map(|found| Some(found.iter().skip(1).flatten().next()?.as_str().to_owned()))
        .collect()
}

/// The `host:port` of a URL.
pub fn authority(url: &str) -> Option<String> {
    let url: hyper::Uri = url.trim().parse().ok()?;
    let port = url
        .port_u16()
        .unwrap_or(if url.scheme_str()? == "http" { 80 } else { 443 });
    let text = format!("{}:{port}", url.host()?);
    HostName::parse_with_port(&text).is_ok().then_some(text)
}

/// `init`'s settings, less what would keep the agent from its own files or reopen what the user hides.
fn starting_settings(
    profile: &Profile,
    user: &mut Settings,
    context: &Context,
) -> Result<Settings> {
    let mut start = Settings::parse(
        crate::cli::template::starting_file(&context.cwd).as_bytes(),
        "init",
    )?;
    let (ours, theirs) = (
        start.filesystem.get_or_insert_default(),
        user.filesystem.get_or_insert_default(),
    );
    ensure!(
        !theirs.disabled,
        "--agent: with filesystem.disabled the agent could plant code in its configuration; remove it"
    );
    let is_own = |path: &str| profile.owns.iter().any(|own| path.starts_with(own));
    theirs
        .deny_read
        .retain(|entry| !(is_own(&entry.path) && ours.deny_read.contains(entry)));
    let mut further = theirs.clone();
    further
        .deny_read
        .retain(|entry| !ours.deny_read.contains(entry));
    let is_near = |path: PathBuf| path.starts_with(&context.cwd);
    let hides_in_project = further
        .deny_read
        .iter()
        .any(|entry| locate(&entry.path, context).is_none_or(is_near));
    let hidden = Policy::new(
        &[Settings {
            filesystem: Some(further),
            ..Settings::default()
        }],
        context,
    )?
    .files;
    // The profile's write roots would reopen it.
    if let Some(own) = profile
        .make
        .iter()
        .find(|own| locate(own, context).is_some_and(|path| !hidden.may_read(&path).allowed))
    {
        anyhow::bail!(
            "--agent: your settings hide {own}, which the agent needs; add it to filesystem.allowRead"
        );
    }
    let hides_as_init = |path: &str| {
        theirs
            .deny_read
            .iter()
            .any(|entry| path.starts_with(&entry.path))
    };
    ours.allow_read
        .retain(|entry| match entry.path.starts_with("**") {
            true => {
                !hides_in_project
                    && !theirs
                        .deny_read
                        .iter()
                        .any(|entry| entry.path.starts_with("**/.env"))
            }
            false => {
                !hides_as_init(&entry.path)
                    && locate(&entry.path, context)
                        .is_some_and(|path| hidden.may_read(&path).allowed)
            }
        });
    ours.deny_read.retain(|entry| !is_own(&entry.path));
    // A second mask on a file would keep its secret from the hosts that the first names.
    let masks = &mut user.credentials.files;
    masks.retain(|file| !(is_own(&file.path) && start.credentials.files.contains(file)));
    start
        .credentials
        .files
        .retain(|file| !is_own(&file.path) && masks.iter().all(|own| own.path != file.path));
    start.record &= cfg!(target_os = "linux") && !user.enable_weaker_nested_sandbox;
    let in_use = user
        .credentials
        .env_vars
        .iter()
        .map(|variable| &variable.name);
    let given = Policy::new(std::slice::from_ref(user), context)?.environment;
    start.environment.except.extend(
        in_use
            .chain(user.environment.allow.iter().flatten())
            .filter(|name| given.admits(name))
            .cloned(),
    );
    Ok(start)
}

/// `words` are those for the agent.
pub fn compose(
    profile: &Profile,
    mut user: Settings,
    context: &Context,
    words: &[OsString],
) -> Result<Composed> {
    let start = starting_settings(profile, &mut user, context)?;
    let allowed = NetworkPolicy::new(std::slice::from_ref(&user))?;
    let is_allowed = |target: &String| matches!(HostName::parse_with_port(target), Ok((host, Some(port))) if allowed.may_connect(&host, port).allowed);
    // A project's files may be a stranger's, so they name no secret, and no host but this one.
    let (users, projects): (Vec<_>, Vec<_>) = profile
        .configs
        .iter()
        .partition(|config| config.starts_with(['~', '/', '$']));
    let projects = Vec::from_iter(
        projects
            .into_iter()
            .filter_map(|config| read(config, context)),
    )
    .join("\n");
    let is_local = |url: &String| {
        authority(url).is_some_and(|target| {
            HostName::parse_with_port(&target).is_ok_and(|(host, _)| host.is_loopback())
        })
    };
    let configs = users.into_iter().filter_map(|config| {
        config
            .strip_prefix('$')
            .map_or_else(|| read(config, context), |name| std::env::var(name).ok())
    });
    let configured =
        Vec::from_iter(configs.chain([words.join(" ".as_ref()).to_string_lossy().into_owned()]))
            .join("\n");
    let mut configured_urls = groups(profile.base_url_pattern.as_ref(), &configured);
    configured_urls.extend(
        groups(profile.base_url_pattern.as_ref(), &projects)
            .into_iter()
            .filter(is_local),
    );
    let signs_in = words
        .first()
        .is_some_and(|word| profile.sign_in.iter().any(|own| word == &**own));

    let (mut added, mut opened) = (Value::Object(profile.settings.clone()), Vec::new());
    let (mut masked, mut unmasked, mut unreachable) = (Vec::new(), Vec::new(), Vec::new());
    let named = super::profile::Provider {
        key_variables: groups(profile.key_variable_pattern.as_ref(), &configured),
        ..Default::default()
    };
    for provider in profile.providers.iter().chain([&named]) {
        let urls = provider
            .base_url_variables
            .iter()
            .filter_map(|name| std::env::var(name).ok())
            .chain(configured_urls.iter().cloned());
        let own = provider.hosts.iter().map(|host| format!("{host}:443"));
        let is_own = |target: &String| {
            profile
                .providers
                .iter()
                .flat_map(|provider| &provider.hosts)
                .any(|host| *target == format!("{host}:443"))
        };
        let (bases, others): (Vec<_>, Vec<_>) = urls
            .filter_map(|url| authority(&url))
            .filter(|target| !is_own(target))
            .partition(is_allowed);
        let hosts = Vec::from_iter(own.chain(bases));
        unreachable.extend(others);
        let is_new = |name: &&String| {
            !masked.contains(*name)
                && user
                    .credentials
                    .env_vars
                    .iter()
                    .all(|own| own.name != **name)
        };
        let names = Vec::from_iter(
            provider
                .key_variables
                .iter()
                .filter(|name| std::env::var_os(name).is_some_and(|value| !value.is_empty()))
                .filter(is_new),
        );
        let mut files = Vec::new();
        for (path, pattern) in provider.key_files.iter().filter(|(path, _)| {
            !signs_in && user.credentials.files.iter().all(|own| own.path != **path)
        }) {
            let text = read(path, context).unwrap_or_default();
            if profile
                .refreshed_pattern
                .iter()
                .flat_map(|pattern| Regex::new(pattern))
                .any(|regex| regex.is_match(&text))
            {
                unmasked.push(path.clone());
            } else if !groups(Some(pattern), &text).is_empty() {
                masked.push(format!("the key in {path}"));
                files.push(
                    json!({"path": path, "mode": "mask", "extract": pattern, "injectHosts": hosts}),
                );
            }
        }
        let variables = Vec::from_iter(names.iter().map(
            |name| json!({"name": name, "mode": "mask", "injectHosts": hosts, "stable": true}),
        ));
        opened.extend(
            hosts
                .into_iter()
                .filter(|_| !variables.is_empty() || !files.is_empty()),
        );
        merge(
            &mut added,
            json!({"network": {"allowedDomains": provider.hosts}, "environment": {"except": names}, "credentials": {"envVars": variables, "files": files}}),
        );
        masked.extend(names.into_iter().cloned());
    }
    if !opened.is_empty() {
        let tls = user.network.tls_terminate.as_ref();
        let only = (tls.is_none_or(|tls| tls.only_domains.is_some())).then_some(opened);
        merge(
            &mut added,
            json!({"network": {"tlsTerminate": {"onlyDomains": only}}, "credentials": {"allowLoopbackInject": true}}),
        );
    }
    let names = protected_names()
        .map(|name| name.text)
        .filter(|name| profile.holds_names.iter().any(|own| name.starts_with(own)));
    merge(
        &mut added,
        json!({"filesystem": {"hold": Vec::from_iter(names)}, "git": {"allowRepository": true}}),
    );

    let mut all = serde_json::to_value(user)?;
    merge(&mut all, serde_json::to_value(start)?);
    merge(&mut all, added);
    for list in [&mut masked, &mut unmasked, &mut unreachable] {
        list.sort();
        list.dedup();
    }
    let settings =
        Settings::parse(format!("{all:#}").as_bytes(), "the profile").context("--agent")?;
    Ok(Composed {
        settings,
        masked,
        unmasked,
        unreachable,
    })
}
