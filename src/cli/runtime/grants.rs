//! `allow` and `revoke`, and writing a grant into the settings file.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use config_translator::policy::files::resolve;
use config_translator::policy::network::HostName;
use config_translator::policy::{Policy, Verdict};
use config_translator::settings::{Addition, PathEntry, Settings, amend, read_file};
use srt_protocol::control::{Access, Description, Grant, Request};
use srt_protocol::events::printable;
use srt_workspace::{sources, trust};

use super::running::{Choice, NoneHere};

#[derive(Debug, clap::Args)]
pub struct Change {
    #[command(flatten)]
    sandbox: Choice,
    access: Access,
    /// A path; a host as in allowedDomains; or a port as in publish
    target: String,
}

#[derive(Debug, clap::Args)]
pub struct Allow {
    #[command(flatten)]
    change: Change,
    /// Also write it into the sandbox's settings file
    #[arg(long)]
    save: bool,
}

impl Change {
    fn grant(&self) -> Result<Grant> {
        let path = match Path::new(&self.target).strip_prefix("~") {
            _ if matches!(self.access, Access::Connect | Access::Publish) => {
                return Ok(Grant {
                    access: self.access,
                    target: self.target.clone(),
                });
            }
            Ok(rest) => std::env::home_dir()
                .context("~ needs HOME to be set")?
                .join(rest),
            Err(_) => std::path::absolute(&self.target).context("the path is empty")?,
        };
        ensure!(
            !self.target.contains('*') || path.exists(),
            "a grant takes one path and no pattern; name the folder"
        );
        let target = PathBuf::from_iter(path.components())
            .to_str()
            .context("the working directory is not UTF-8")?
            .to_owned();
        Ok(Grant {
            access: self.access,
            target,
        })
    }

    pub fn revoke(self, root: Option<&Path>) -> Result<()> {
        Ok(self
            .sandbox
            .reach(root)?
            .client
            .call(&Request::Revoke(self.grant()?))
            .map(drop)?)
    }
}

impl Allow {
    pub fn run(self, root: Option<&Path>) -> Result<()> {
        let grant = self.change.grant()?;
        let mut sandbox = match self.change.sandbox.reach(root) {
            Err(error) if error.is::<NoneHere>() && self.save => return save_for_next_run(&grant),
            Err(error) if error.is::<NoneHere>() => {
                anyhow::bail!("{error}\nTo allow it from the next run on, add --save.")
            }
            reached => reached?,
        };
        ensure!(
            !self.save || sandbox.description.settings_file.is_some(),
            "--save: {NO_FILE}"
        );
        sandbox.client.call(&Request::Grant(grant.clone()))?;
        if self.save {
            save(&sandbox.description, &grant).context("it is granted for this run alone")
        } else {
            Ok(())
        }
    }
}

/// Adds `grant` to the file that `srt` would use here.
fn save_for_next_run(grant: &Grant) -> Result<()> {
    let source = super::source::Source { settings: None };
    let file = source
        .file()
        .context("--save: there are no settings to add it to; make them with `srt-runtime init`, or `srt-runtime trust` those that are there")?;
    let text = |path: &Path| path.to_string_lossy().into_owned();
    save(
        &Description {
            workspace: text(&source.context()?.cwd),
            settings_file: Some(text(&file)),
            ..Description::default()
        },
        grant,
    )?;
    eprintln!(
        "No sandbox runs here. Saved in {}.",
        printable(&text(&file))
    );
    Ok(())
}

const NO_FILE: &str = "the sandbox's settings did not come from a file";

/// Adds `grant` to the sandbox's settings file. One that was trusted stays so.
pub fn save(sandbox: &Description, grant: &Grant) -> Result<()> {
    let file = Path::new(sandbox.settings_file.as_deref().context(NO_FILE)?);
    let name = printable(&file.to_string_lossy());
    let save = || {
        let was_trusted = trust::trusted(file);
        let before = match was_trusted.clone().map_or_else(|| read_file(file), Ok) {
            Err(_) if !file.exists() => b"{}\n".to_vec(),
            read => read?,
        };
        if verdict(&before, sandbox, grant)?.allowed {
            return Ok(());
        }
        let text = amend(&before, &name, &[addition(sandbox, grant)])?;
        let after = verdict(text.as_bytes(), sandbox, grant)?;
        ensure!(
            after.allowed,
            "{} would still refuse it; edit that rule",
            after.rule
        );
        let real = resolve(file).path;
        let draft = real.with_extension("srt-draft");
        fs::File::create_new(&draft)
            .and_then(|mut new| {
                fs::metadata(&real).map_or(Ok(()), |old| new.set_permissions(old.permissions()))?;
                std::io::Write::write_all(&mut new, text.as_bytes())
                    .and_then(|()| fs::rename(&draft, &real))
            })
            .inspect_err(|_| _ = fs::remove_file(&draft))?;
        was_trusted.map_or(Ok(()), |_| trust::trust(file, text.as_bytes()))
    };
    save().with_context(|| format!("cannot save the grant in {name}"))
}

fn addition(sandbox: &Description, grant: &Grant) -> Addition {
    let path = resolve(grant.target.as_ref()).path;
    let within = |folder: &Path, start: &str| {
        Some(
            Path::new(start)
                .join(path.strip_prefix(folder).ok()?)
                .components()
                .collect::<PathBuf>(),
        )
    };
    let home = || within(&std::env::home_dir()?, "~");
    let is_projects = sandbox
        .settings_file
        .as_ref()
        .is_some_and(|file| Path::new(file).parent() == Some(sandbox.workspace.as_ref()));
    let short = within(sandbox.workspace.as_ref(), ".")
        .filter(|_| is_projects)
        .or_else(home)
        .unwrap_or_else(|| path.clone());
    let entry = PathEntry::literal(short.to_string_lossy());
    match grant.access {
        Access::Read => Addition::Read(entry),
        Access::Write => Addition::Write(entry),
        Access::Connect | Access::Request => Addition::Host(grant.target.clone()),
        Access::Publish => Addition::Publish(grant.target.clone()),
    }
}

/// What a later run under the settings in `text` would say of the grant's target.
fn verdict(text: &[u8], sandbox: &Description, grant: &Grant) -> Result<Verdict> {
    let settings = Settings::parse(text, "the settings")?.expanded();
    let policy = Policy::new(
        std::slice::from_ref(&settings),
        &sources::context(sandbox.workspace.clone().into(), []),
    )?;
    let listed = |allowed| Verdict {
        allowed,
        rule: config_translator::policy::Rule::bare("network"),
    };
    Ok(
        match (grant.access, HostName::parse_with_port(&grant.target)) {
            (Access::Read, _) => policy.files.may_open_to_read(grant.target.as_ref()),
            (Access::Write, _) => policy.files.may_open_to_write(grant.target.as_ref()),
            (Access::Connect, Ok((host, Some(port)))) => policy.network.may_connect(&host, port),
            (Access::Request, _) => {
                anyhow::bail!("an ask rule names it, so the yes holds for this run alone")
            }
            (Access::Connect, _) => listed(
                settings.network.allowed_domains.contains(&grant.target)
                    && !settings.network.denied_domains.contains(&grant.target),
            ),
            (Access::Publish, _) => listed(
                settings
                    .network
                    .publish
                    .contains(&serde_json::from_value(grant.target.clone().into())?),
            ),
        },
    )
}
