//! runc's command line, as container engines use it.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};

use super::update::Update;

/// Flags that come before the verb.
#[derive(Debug, Args)]
#[command(next_help_heading = "Container options")]
pub struct Globals {
    /// Where containers' state is kept [default: /run/srt-runtime, or under $XDG_RUNTIME_DIR]
    #[arg(long, value_name = "DIR")]
    pub root: Option<PathBuf>,
    /// The node's configuration [default: /etc/srt-runtime/config.json]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Append log messages to this file instead of stderr
    #[arg(long, value_name = "FILE")]
    pub log: Option<PathBuf>,
    /// The form of log messages
    #[arg(long, value_enum, default_value_t = LogFormat::Text)]
    pub log_format: LogFormat,
    /// Log each step
    #[arg(long)]
    pub debug: bool,
    /// Let systemd make cgroups; cgroupsPath is then slice:prefix:name
    #[arg(long)]
    pub systemd_cgroup: bool,
    /// Go on without a cgroup where none may be made and no limit needs one
    #[arg(long, value_enum, default_value_t = Rootless::Auto)]
    pub rootless: Rootless,
    /// Older engines pass this along with every verb.
    #[arg(long, hide = true)]
    pub criu: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Rootless {
    Auto,
    True,
    False,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Json,
}

#[derive(Debug, Subcommand)]
pub enum Verb {
    /// Create a container, which waits for `start`
    Create {
        #[command(flatten)]
        create: Create,
        /// A name for the container
        id: String,
    },
    /// Run the program of a created container
    Start(Named),
    /// Create and start a container
    Run(Run),
    /// Print a container's state
    State(Named),
    /// Send a signal to a container
    Kill {
        /// Signal every process, not only the first
        #[arg(short, long)]
        all: bool,
        /// The container
        id: String,
        /// A name or a number
        #[arg(default_value = "TERM")]
        signal: String,
    },
    /// Remove a container and what it holds
    Delete {
        /// Kill it first if it is running
        #[arg(short, long)]
        force: bool,
        /// The container
        id: String,
    },
    /// Run another program in a container
    Exec(Exec),
    /// List containers
    List {
        /// The form of the list
        #[arg(short, long, value_enum, default_value_t = Format::Table)]
        format: Format,
        /// Print only their names
        #[arg(short, long)]
        quiet: bool,
    },
    /// List a container's processes
    Ps {
        /// The form of the list
        #[arg(short, long, value_enum, default_value_t = Format::Table)]
        format: Format,
        /// The container
        id: String,
        /// Options for ps(1)
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        options: Vec<String>,
    },
    /// Freeze a container
    Pause(Named),
    /// Thaw a container
    Resume(Named),
    /// Change a container's limits or its network rules
    Update(Box<Update>),
    /// Print a container's refusals, memory kills and usage as they come
    Events {
        /// The time between reports of usage
        #[arg(long, default_value = "5s", value_parser = humantime::parse_duration)]
        interval: Duration,
        /// Report usage once and exit
        #[arg(long)]
        stats: bool,
        /// The container
        id: String,
    },
    /// Write a starting config.json
    Spec {
        /// The bundle's folder
        #[arg(short, long, value_name = "DIR", default_value = ".")]
        bundle: PathBuf,
        /// For a container that an ordinary user runs
        #[arg(long)]
        rootless: bool,
    },
    /// Print which parts of the runtime specification are supported
    Features,
    /// Say which protections work on this machine, and how to get the others
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    #[command(hide = true)]
    Checkpoint(Unsupported),
    #[command(hide = true)]
    Restore(Unsupported),
}

#[derive(Debug, Args)]
pub struct Named {
    /// The container
    pub id: String,
}

#[derive(Debug, Args)]
pub struct Unsupported {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    _arguments: Vec<String>,
}

/// How a new process is tied to its caller.
#[derive(Debug, Args)]
pub struct Attachment {
    /// A Unix socket that receives the master end of the process's terminal
    #[arg(long, value_name = "PATH")]
    pub console_socket: Option<PathBuf>,
    /// Write the process's id to this file
    #[arg(long, value_name = "FILE")]
    pub pid_file: Option<PathBuf>,
    /// A Unix socket that receives a pidfd of the process
    #[arg(long, value_name = "PATH")]
    pub pidfd_socket: Option<PathBuf>,
    /// Pass on this many descriptors after stdio
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub preserve_fds: u16,
}

#[derive(Debug, Args)]
#[group(skip)]
pub struct Create {
    /// The bundle's folder [default: the working directory]
    #[arg(short, long, value_name = "DIR")]
    pub bundle: Option<PathBuf>,
    #[command(flatten)]
    pub attachment: Attachment,
    /// Do not use pivot_root, for a root on a ramdisk
    #[arg(long)]
    pub no_pivot: bool,
    /// Keep the caller's session keyring
    #[arg(long)]
    pub no_new_keyring: bool,
}

#[derive(Debug, Args)]
pub struct Run {
    #[command(flatten)]
    pub create: Create,
    /// Return once the container has started
    #[arg(short, long)]
    pub detach: bool,
    /// Do not delete the container when it ends
    #[arg(long)]
    pub keep: bool,
    /// Do not adopt the container's orphans
    #[arg(long)]
    pub no_subreaper: bool,
    /// A name for the container, or the folder of a bundle, which then gives the name
    #[arg(value_name = "ID|DIR")]
    pub id: String,
}

#[derive(Debug, Args)]
pub struct Exec {
    #[command(flatten)]
    pub attachment: Attachment,
    /// The working directory
    #[arg(long, value_name = "DIR")]
    pub cwd: Option<PathBuf>,
    /// Set a variable
    #[arg(short, long, value_name = "NAME=VALUE")]
    pub env: Vec<String>,
    /// Give the process a terminal
    #[arg(short, long)]
    pub tty: bool,
    /// Run as this user
    #[arg(short, long, value_name = "UID[:GID]")]
    pub user: Option<String>,
    /// Add a supplementary group
    #[arg(short = 'g', long, value_name = "GID")]
    pub additional_gids: Vec<u32>,
    /// Read the process from this JSON file instead of the command line
    #[arg(short, long, value_name = "FILE")]
    pub process: Option<PathBuf>,
    /// Return once the process has started
    #[arg(short, long)]
    pub detach: bool,
    /// The SELinux label
    #[arg(long, value_name = "LABEL")]
    pub process_label: Option<String>,
    /// The AppArmor profile
    #[arg(long, value_name = "PROFILE")]
    pub apparmor: Option<String>,
    /// Set no_new_privs
    #[arg(long)]
    pub no_new_privs: bool,
    /// Add a capability
    #[arg(short, long, value_name = "CAP_NAME")]
    pub cap: Vec<String>,
    /// Run in an existing cgroup below the container's
    #[arg(long, value_name = "[CONTROLLERS:]PATH")]
    pub cgroup: Vec<String>,
    /// Go on even if the container is paused
    #[arg(long)]
    pub ignore_paused: bool,
    /// The container, then the program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "ID [COMMAND]")]
    pub words: Vec<String>,
}

impl Globals {
    pub fn root(&self) -> Option<&std::path::Path> {
        self.root.as_deref()
    }
}
