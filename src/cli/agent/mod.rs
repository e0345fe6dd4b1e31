//! `srt --agent`: a whole coding agent, under settings that suit it.

#[cfg(target_os = "linux")]
mod changes;
/// Seatbelt records nothing.
#[cfg(not(target_os = "linux"))]
mod changes {
    pub fn last_run(_: &std::path::Path) -> u64 {
        0
    }

    pub fn tell(_: &std::path::Path, _: u64) -> anyhow::Result<()> {
        Ok(())
    }
}
mod companion;
mod compose;
mod profile;
mod refusals;

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use companion::Companion;
use compose::{Composed, compose, locate, merge};
use config_translator::policy::network::{HostName, HostSet};
use config_translator::policy::{Context, Policy};
use profile::Profile;
use serde_json::{Value, json};
use srt_protocol::events::inert;
use srt_sandbox::options::Flags;
use srt_workspace::RunFolder;
use srt_workspace::sources::Found;

/// The first word of a line by which we run ourselves.
pub const TOOL: &str = "--agent-tool";
/// Those of our flags that no agent has, so that they may follow its name.
const TRAILING: [&str; 4] = ["--allow-host", "--allow-write", "--deny-read", "--preset"];

/// Moves our flags from just after the agent's name to before `--agent`.
pub fn reordered(line: &[OsString], agent: &[OsString]) -> Option<Vec<OsString>> {
    let mut end = 1;
    while let Some(word) = agent
        .get(end)
        .and_then(|word| word.to_str())
        .filter(|word| TRAILING.contains(&word.split('=').next().unwrap_or(word)))
    {
        end = agent
            .len()
            .min(end + if word.contains('=') { 1 } else { 2 });
    }
    let flag = line
        .len()
        .checked_sub(agent.len() + 1)
        .filter(|flag| end > 1 && line[*flag] == "--agent")?;
    Some(
        [
            &line[..flag],
            &agent[1..end],
            &line[flag..=flag + 1],
            &agent[end..],
        ]
        .concat(),
    )
}

/// What `TOOL` leads to.
pub fn tool(words: &[OsString]) -> Result<()> {
    match words {
        [verb, folder, ..] if verb == "refusals" => refusals::print(folder.as_ref()),
        [verb, folder] if verb == "hook" => refusals::hook(folder.as_ref()),
        [verb, folder, url] if verb == "open" => companion::ask_to_open(folder.as_ref(), url),
        [verb] if verb == "companion" => companion::main(),
        _ => bail!("{TOOL} is for srt's own use"),
    }
}

/// `launch` runs a command under flags.
pub fn run(
    mut flags: Flags,
    line: &[OsString],
    launch: impl FnOnce(&Flags, Vec<OsString>) -> Result<u8>,
) -> Result<u8> {
    let (name, words) = (
        line[0].to_string_lossy(),
        line[1..].strip_prefix(&["--".into()]).unwrap_or(&line[1..]),
    );
    let (profile, found) = (Profile::find(&name)?, flags.settings(None)?);
    let search = std::env::var_os("PATH").unwrap_or_default();
    if !std::env::split_paths(&search).any(|folder| folder.join(&profile.program).is_file()) {
        eprintln!(
            "srt: {} is not on your PATH. Install it with: {}",
            profile.program, profile.install
        );
        return Ok(127);
    }
    let project = flags
        .workspace
        .as_deref()
        .or(found.project.as_deref())
        .unwrap_or(".".as_ref());
    let context = Context::new(
        project
            .canonicalize()
            .with_context(|| format!("cannot find {}", project.display()))?,
        std::env::home_dir(),
    );
    let home = context
        .home
        .as_ref()
        .and_then(|home| home.canonicalize().ok())
        .context("--agent needs HOME to name a folder")?;
    ensure!(
        !home.starts_with(&context.cwd),
        "--agent would let the agent write all of {}; start it in a project's folder",
        context.cwd.display()
    );

    let folder = RunFolder::new()?;
    let instructions = refusals::instructions(&format!("{}/{}", folder.text(), refusals::COMMAND));
    // An agent asks whether to trust each new folder, so this one is the same in every run.
    let lasting = folder.lasting()?;
    let profile = profile.filled(&[
        ("folder", folder.text()),
        ("instructions", &instructions),
        ("instructionsFolder", &lasting),
    ])?;
    if let Some(name) = profile
        .instructions_file
        .as_ref()
        .and_then(|name| Path::new(name).file_name())
    {
        fs::write(
            Path::new(&lasting).join(name),
            refusals::instructions("srt-refusals"),
        )?;
    }
    fs::write(folder.path().join("instructions.md"), instructions)?;
    for path in profile
        .make
        .iter()
        .filter_map(|path| locate(path, &context))
    {
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&path)
            .with_context(|| format!("cannot make {}", path.display()))?;
    }
    let mut composed = compose(&profile, found.settings, &context, words)?;
    furnish(&profile, &mut composed, &folder, &context)
        .with_context(|| format!("cannot write in {}", folder.text()))?;
    let policy = Policy::new(std::slice::from_ref(&composed.settings), &context)?;
    if !flags.quiet {
        eprint!("{}", banner(&name, &composed, &profile, &context.cwd));
    }
    let companion = Companion::start(
        &folder,
        (&profile.login_urls, companion::Browser::find(&policy.files)),
        &context.cwd,
        flags.quiet || !composed.settings.record,
    )?;
    flags.composed = Some(Found {
        settings: composed.settings,
        ..found
    });
    flags.refusals = Some(folder.path().join(refusals::LOG));
    let command = [&profile.program]
        .into_iter()
        .chain(&profile.arguments)
        .map(Into::into);
    let status = launch(&flags, command.chain(words.iter().cloned()).collect());
    companion.finish();
    status
}

/// Writes what the agent is given, and points the settings at it.
fn furnish(
    profile: &Profile,
    composed: &mut Composed,
    folder: &RunFolder,
    context: &Context,
) -> Result<()> {
    let (path, text, settings) = (folder.path(), folder.text(), &mut composed.settings);
    let srt = std::env::current_exe()?;
    let srt = shlex::try_quote(srt.to_str().context("srt's own path is not UTF-8")?)?;
    fs::create_dir(path.join("bin"))?;
    for (name, verb) in [
        (refusals::COMMAND, "refusals"),
        ("hook", "hook"),
        ("bin/xdg-open", "open"),
    ] {
        fs::write(
            path.join(name),
            format!("#!/bin/sh\nexec {srt} {TOOL} {verb} {text} \"$@\"\n"),
        )?;
        fs::set_permissions(path.join(name), fs::Permissions::from_mode(0o700))?;
    }

    let shown = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    for (name, content) in &profile.files {
        ensure!(
            !name.contains('/'),
            "the profile's file {name:?} must have a plain name"
        );
        fs::write(path.join(name), shown(content))?;
    }
    let set = &mut settings.environment.set;
    let given = |set: &std::collections::BTreeMap<String, String>, name: &str| {
        set.get(name).cloned().or_else(|| std::env::var(name).ok())
    };
    for (name, value) in &profile.variables {
        // The user's own JSON is added to, and not replaced.
        let theirs = given(set, name)
            .filter(|_| value.is_object())
            .map(|text| config_translator::settings::parse_as(text.as_bytes(), name));
        let mut all = theirs.transpose()?.unwrap_or(json!(null));
        merge(&mut all, value.clone());
        set.insert(name.clone(), shown(&all));
    }
    set.insert(
        "PATH".to_owned(),
        format!("{text}/bin:{}", given(set, "PATH").unwrap_or_default()),
    );
    set.insert("BROWSER".to_owned(), format!("{text}/bin/xdg-open"));
    settings
        .network
        .allow_unix_sockets
        .push(format!("{text}/{}", companion::SOCKET));
    let files = settings.filesystem.get_or_insert_default();
    files.allow_read.push(text.into());
    files.deny_write.push(text.into());
    settings
        .ignore_violations
        .entry("*".to_owned())
        .or_default()
        .push(text.to_owned());
    refusals::describe(path, settings, context)
}

fn banner(name: &str, composed: &Composed, profile: &Profile, project: &Path) -> String {
    let settings = &composed.settings;
    let own = |entry: &&String| {
        !profile
            .settings
            .get("filesystem")
            .and_then(|files| files["allowWrite"].as_array())
            .is_some_and(|list| list.contains(&json!(entry)))
    };
    let writable = settings
        .filesystem
        .iter()
        .flat_map(|files| &files.allow_write)
        .map(|entry| &entry.path)
        .filter(own);
    let writable = writable.map(|path| {
        if path == "." {
            project.display().to_string()
        } else {
            path.clone()
        }
    });
    let presets = settings.presets.iter().map(|preset| {
        format!(
            "the {} preset's hosts",
            format!("{preset:?}").to_lowercase()
        )
    });
    let denied =
        HostSet::new("network.deniedDomains", &settings.network.denied_domains).unwrap_or_default();
    let is_open = |entry: &&String| {
        !HostName::parse_with_port(&entry.replace('*', "a"))
            .is_ok_and(|(host, port)| denied.contains(&host, port.unwrap_or(443)))
    };
    let list = |items: Vec<String>| match items.len() {
        ..=8 => items.join(", "),
        count => format!("{} and {} more", items[..7].join(", "), count - 7),
    };
    let mut lines = vec![
        format!(
            "srt: {name} runs in a sandbox, with the usual secrets hidden and changes to its configuration held"
        ),
        format!(
            "  writes:  {}",
            list(
                writable
                    .chain(["its own history and login".to_owned()])
                    .collect()
            )
        ),
        format!(
            "  reaches: {}",
            list(
                presets
                    .chain(
                        settings
                            .network
                            .allowed_domains
                            .iter()
                            .filter(is_open)
                            .cloned()
                    )
                    .collect()
            )
        ),
    ];
    lines.extend(
        (!composed.masked.is_empty()).then(|| format!("  masked:  {}", composed.masked.join(", "))),
    );
    lines.extend(
        composed
            .unmasked
            .iter()
            .map(|file| format!("  it can read {file}, since it renews that login itself")),
    );
    lines.extend(
        composed.unreachable.iter().map(|host| {
            format!("  its base URL is not allowed; to use it, add --allow-host {host}")
        }),
    );
    lines.iter().map(|line| inert(line) + "\n").collect()
}
