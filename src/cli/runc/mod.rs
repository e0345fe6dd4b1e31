//! The verbs that container engines call.

mod events;
mod exec;
mod features;
mod flags;
mod listing;
mod log;
mod run;
mod spec;
mod update;

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use flags::{Attachment, Create, Rootless};
pub use flags::{Globals, Verb};
use srt_oci::{AttachOptions, Creation, Node, Root};

/// Carries out one verb, and reports any failure itself.
pub fn run(globals: Globals, verb: Verb) -> ExitCode {
    let log = log::Log::start(&globals);
    let is_like_srt = matches!(&verb, Verb::Run(run) if run.names_bundle());
    // `exec` passes on a program's status, and 255 is the one that programs use least.
    let failure = if matches!(verb, Verb::Exec(_)) {
        255
    } else {
        1
    };
    ExitCode::from(carry_out(&globals, verb).unwrap_or_else(|error| {
        log.failure(&error);
        if is_like_srt {
            srt_sandbox::launch::status::of_failure(&error)
        } else {
            failure
        }
    }))
}

fn carry_out(globals: &Globals, verb: Verb) -> Result<u8> {
    let root = || Root::new(globals.root.as_deref());
    let node = || Node::load(globals.config.as_deref());
    match verb {
        Verb::Create { create, id } => {
            creation(globals, &create, &id, &node()?, true).create(&root()?)?
        }
        Verb::Run(run) => return run.carry_out(globals, &root()?, &node()?),
        Verb::Start(named) => root()?.open(&named.id)?.start(None)?,
        Verb::State(named) => {
            let container = root()?.open(&named.id)?;
            print(&serde_json::to_string_pretty(
                &container.report(container.status()?),
            )?)?;
        }
        Verb::Kill { all, id, signal } => root()?.open(&id)?.kill(signal_number(&signal)?, all)?,
        Verb::Delete { force, id } => match root()?.find(&id)? {
            Some(mut container) => container.delete(force)?,
            None => match root()?.registry().connect(&id) {
                Ok(sandbox) => {
                    anyhow::ensure!(
                        force,
                        "sandbox {id} is running; to end it and all that is in it, add --force"
                    );
                    sandbox.close()?;
                }
                Err(_) if force => root()?.sweep(&id)?,
                Err(_) => root()?.open(&id)?.delete(force)?,
            },
        },
        Verb::Exec(exec) => return exec.run(&root()?).context("exec failed"),
        Verb::List { format, quiet } => listing::containers(&root()?, format, quiet)?,
        Verb::Ps {
            format,
            id,
            options,
        } => listing::processes(&root()?.open(&id)?, format, &options)?,
        Verb::Pause(named) => root()?.open(&named.id)?.freeze(true)?,
        Verb::Resume(named) => root()?.open(&named.id)?.freeze(false)?,
        Verb::Update(update) => update.run(&root()?)?,
        Verb::Events {
            interval,
            stats,
            id,
        } => events::print(&root()?.open(&id)?, interval, stats)?,
        Verb::Spec { bundle, rootless } => spec::write(&bundle, rootless)?,
        Verb::Features => print(&serde_json::to_string_pretty(&features::describe())?)?,
        Verb::Doctor { json } => return crate::doctor::run(json),
        Verb::Checkpoint(_) | Verb::Restore(_) => {
            bail!(
                "checkpoint and restore are not supported: a sandbox's guard and proxy cannot be saved with it"
            )
        }
    }
    Ok(0)
}

fn creation<'a>(
    globals: &Globals,
    create: &'a Create,
    id: &'a str,
    node: &'a Node,
    detach: bool,
) -> Creation<'a> {
    Creation {
        id,
        bundle: create.bundle.as_deref().unwrap_or(".".as_ref()),
        node,
        attach: attach(&create.attachment, detach),
        systemd_cgroup: globals.systemd_cgroup,
        rootless: match globals.rootless {
            Rootless::Auto => srt_sys::procfs::is_rootless(),
            choice => choice == Rootless::True,
        },
        no_pivot: create.no_pivot,
        no_new_keyring: create.no_new_keyring,
    }
}

fn attach(flags: &Attachment, detach: bool) -> AttachOptions<'_> {
    AttachOptions {
        console_socket: flags.console_socket.as_deref(),
        pidfd_socket: flags.pidfd_socket.as_deref(),
        pid_file: flags.pid_file.as_deref(),
        preserve_fds: flags.preserve_fds,
        detach,
    }
}

fn signal_number(word: &str) -> Result<i32> {
    let name = word.to_ascii_uppercase();
    let name = name.strip_prefix("SIG").unwrap_or(&name);
    let from = |base: i32, rest: &str| {
        if rest.is_empty() {
            Some(base)
        } else {
            base.checked_add(rest.parse().ok()?)
        }
    };
    let number = match (name.strip_prefix("RTMIN"), name.strip_prefix("RTMAX")) {
        (Some(rest), _) => from(34, rest),
        (_, Some(rest)) => from(64, rest),
        _ => word.parse().ok().or(format!("SIG{name}")
            .parse::<nix::sys::signal::Signal>()
            .ok()
            .map(|signal| signal as i32)),
    };
    number
        .filter(|number| (0..=64).contains(number))
        .with_context(|| format!("unknown signal {word:?}"))
}

/// Prints a line. Unlike `println!`, a closed pipe is an ordinary error.
fn print(line: &str) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{line}")?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signals_are_read_by_name_or_number() {
        let read = [
            "9",
            "kill",
            "SIGTERM",
            "0",
            "RTMIN+3",
            "SIGRTMAX-1",
            "65",
            "NOPE",
            "-1",
        ]
        .map(|word| signal_number(word).ok());
        assert_eq!(
            read,
            [
                Some(9),
                Some(9),
                Some(15),
                Some(0),
                Some(37),
                Some(63),
                None,
                None,
                None
            ]
        );
    }
}
