//! The `srt` command.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{CommandFactory, Parser};
#[cfg(target_os = "linux")]
use srt_sandbox::launch::run;
#[cfg(target_os = "macos")]
use srt_sandbox::macos::run;
use srt_sandbox::options::{FAILURE, Flags};

use super::agent;

/// Run a command in a sandbox that limits what it may read, write and reach.
#[derive(Debug, Parser)]
#[command(
    name = "srt",
    version,
    arg_required_else_help = true,
    after_help = "`srt proxy --help` tells how to run the proxy by itself.\n\n\
                  Exit status: the command's own, 128 plus the signal that ended it, 127 if it was not \
                  found, 126 if it could not be run, 125 if the sandbox failed, 124 after \
                  resources.timeout."
)]
struct Arguments {
    #[command(flatten)]
    run_options: Flags,
    /// Run the command in the sandbox of this name, which runs already
    #[arg(long = "in", value_name = "NAME", conflicts_with_all = Flags::OF_CREATION)]
    sandbox: Option<String>,
    /// Run a coding agent: claude, codex, gemini, opencode or another. The rest of the line goes to it
    #[arg(long, value_names = ["NAME", "ARGUMENT"], num_args = 1.., allow_hyphen_values = true, conflicts_with_all = ["script", "detach", "idle_timeout", "linked"])]
    agent: Vec<OsString>,
    /// Say on stderr how the sandbox is built
    #[arg(short, long)]
    debug: bool,
    /// Run SCRIPT with the shell. Any further words are its $0, $1 and so on
    #[arg(short = 'c', value_name = "SCRIPT", allow_hyphen_values = true)]
    script: Option<OsString>,
    /// Inside a sandbox: join stdio to HOST and PORT through the proxy, for ssh's ProxyCommand
    #[arg(long, hide = true, num_args = 2, exclusive = true)]
    proxy_connect: Vec<String>,
    /// The command and its arguments, or one string for the shell
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    words: Vec<OsString>,
}

/// The command line, for completions and manual pages.
pub fn command() -> clap::Command {
    Arguments::command()
}

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    let line: Vec<OsString> = std::env::args_os().collect();
    if line.get(1).is_some_and(|word| word == "proxy") {
        return super::proxy::main(&line[1..]);
    }
    if line.get(1).is_some_and(|word| word == agent::TOOL) {
        return agent::tool(&line[2..])
            .inspect_err(|error| eprintln!("srt: {error:#}"))
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let parsed = Arguments::try_parse_from(&line).and_then(|first| {
        agent::reordered(&line, &first.agent).map_or(Ok(first), Arguments::try_parse_from)
    });
    let arguments = match parsed {
        Ok(arguments) => arguments,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { FAILURE } else { 0 });
        }
    };
    let is_marked = line[line.len() - arguments.words.len() - 1] == "--";
    ExitCode::from(start(arguments, is_marked).unwrap_or_else(|error| {
        eprintln!("srt: {error:#}");
        FAILURE
    }))
}

/// After `--` even a single word is a program.
fn start(arguments: Arguments, is_marked: bool) -> Result<u8> {
    if let [host, port] = &arguments.proxy_connect[..] {
        return srt_proxy::connect_stdio(host, port.parse().context("--proxy-connect: the port")?)
            .map(|()| 0);
    }
    if arguments.debug || std::env::var_os("SRT_DEBUG").is_some_and(|value| !value.is_empty()) {
        let log = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
        log.with_writer(std::io::stderr).without_time().init();
    }
    if !arguments.agent.is_empty() {
        return agent::run(
            arguments.run_options,
            &[arguments.agent, arguments.words].concat(),
            run,
        );
    }
    let mut words = arguments.words;
    if let Some(script) = arguments.script {
        words.splice(..0, [shell(), "-c".into(), script]);
    } else if !is_marked && matches!(&words[..], [only] if is_script(only)) {
        words.splice(..0, [shell(), "-c".into()]);
    }
    let flags = &arguments.run_options;
    ensure!(
        !words.is_empty() || flags.detach || flags.linked,
        "no command was given; see srt --help"
    );
    ensure!(
        words.is_empty() || !flags.detach,
        "--detach takes no command; run it with `srt --in NAME` once the sandbox is there"
    );
    ensure!(
        words.is_empty() || flags.idle_timeout.is_none(),
        "--idle-timeout is for a sandbox that lasts; add --detach"
    );
    match arguments.sandbox {
        Some(name) => run_in(&name, flags, words),
        None => run(flags, words),
    }
}

#[cfg(target_os = "linux")]
fn run_in(name: &str, flags: &Flags, command: Vec<OsString>) -> Result<u8> {
    use srt_sandbox::launch::attach;
    match flags.linked {
        true => attach::run_for(name, srt_sandbox::options::linked()?),
        false => attach::run(name, command, flags.timeout, flags.quiet),
    }
}

#[cfg(target_os = "macos")]
fn run_in(_: &str, _: &Flags, _: Vec<OsString>) -> Result<u8> {
    anyhow::bail!(
        "--in: Seatbelt confines one command and its children, so a sandbox takes no later command"
    )
}

/// Whether one word is a line for the shell, and not the path of a program.
fn is_script(word: &OsStr) -> bool {
    let is_special = |byte: &u8| b" \t\n|&;<>()$`\\\"'*?[]{}#~=!".contains(byte);
    word.as_encoded_bytes().iter().any(is_special) && !Path::new(word).is_file()
}

/// bash, as the npm `srt` uses, wherever PATH has it.
fn shell() -> OsString {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).filter(|folder| folder.is_absolute());
    let mut found = folders
        .map(|folder| folder.join("bash"))
        .filter(|bash| bash.is_file());
    found.next().map_or("/bin/sh".into(), Into::into)
}
