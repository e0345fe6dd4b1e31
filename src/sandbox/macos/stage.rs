//! Everything that is made before the command starts: its folder, variables, profile and proxy.

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::{fs, io};

use anyhow::{Context, Result};
use config_translator::policy::Policy;
use config_translator::policy::environment::Surroundings;
use config_translator::seatbelt::{self, FOLDER_PREFIX, Run};
use srt_protocol::control::Claim;
use srt_proxy::credentials::{Secrets, Sources};
use srt_proxy::listeners::Listeners;
use srt_proxy::{Options, Proxy, credentials};
use srt_workspace::Provision;
use tempfile::TempDir;

use crate::control::{Backend, LiveRules, Server, Session};
use crate::options::RunOptions;

pub struct Stage {
    pub run: Run,
    pub policy: Policy,
    pub profile: String,
    pub environment: Vec<(OsString, OsString)>,
    listeners: Listeners,
    secrets: Secrets,
    _folder: TempDir,
}

impl Stage {
    pub fn set(run_options: &RunOptions) -> Result<Self> {
        config_translator::oci::refuse_lowered_bound(&run_options.settings)?;
        let folder = make_folder().context("cannot make a private folder in /tmp")?;
        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen for the proxy")?;
        let address = listener.local_addr()?;
        let mut run = Run {
            tag: format!("srt-{}", srt_sys::random::random_hex()?),
            proxy_port: address.port(),
            folder: folder.path().to_owned(),
            terminals: terminals(),
            hidden: Vec::new(),
        };
        let temp = run.temp();
        fs::create_dir(&temp)?;

        let mut context = run.place(run_options.context());
        context.caches.by_variables = true;
        Provision::without_guard(&mut context);
        let layers = std::slice::from_ref(&run_options.settings);
        let policy = Policy::new(layers, &context)?;
        let mut prepared = credentials::prepare(&Sources {
            layers,
            variables: &run_options.environment,
            originals: &run_options.environment,
            surroundings: Surroundings {
                temp: Some(&temp),
                proxy: Some(address),
                secret: Some(&srt_sys::random::random_hex()?),
                helper: std::env::current_exe().ok().as_deref(),
            },
            cwd: &context.cwd,
            home: context.home.as_deref(),
            folder: &run.folder,
            has_mounts: false,
            hostname: None,
            read: &credentials::read_file,
            roots: &credentials::host_roots,
        })?;
        let caches = Provision {
            files: &policy.files,
            context: &context,
            staged_at: None,
        };
        prepared.warnings.extend(caches.make());
        srt_workspace::point_tools(&policy.files, &mut prepared.environment);
        for warning in policy
            .files
            .warnings()
            .chain(prepared.warnings.iter().map(String::as_str))
        {
            eprintln!("srt: {warning}");
        }
        for file in &prepared.files {
            anyhow::ensure!(
                file.path.starts_with(&run.folder),
                "macOS cannot cover {}",
                file.path.display()
            );
            fs::write(&file.path, &file.content)?;
        }
        prepared.lead_java_to(&temp, layers);
        // Java's dual-stack sockets reach the loopback by a mapped address, which Seatbelt does not count as `localhost`.
        prepared.append("JAVA_TOOL_OPTIONS", "-Djava.net.preferIPv4Stack=true");
        run.hidden = prepared.hidden;
        let environment = prepared.environment;
        Ok(Self {
            profile: seatbelt::profile(&run_options.settings, &policy.files, &run)?.to_string(),
            listeners: Listeners {
                proxy: vec![listener],
                ..Listeners::default()
            },
            secrets: prepared.secrets,
            run,
            policy,
            environment,
            _folder: folder,
        })
    }

    pub fn start_proxy(
        &mut self,
        run_options: &mut RunOptions,
        session: &Arc<Session>,
        claim: Option<Claim>,
    ) -> Result<Proxy> {
        let options = Options {
            parents: run_options.parents.clone(),
            ask: session.asker(),
            reviewer: Some(session.reviewer()),
            ..Options::default()
        };
        let mut proxy = Proxy::new(self.policy.network.clone(), options);
        let (listeners, secrets) = (
            std::mem::take(&mut self.listeners),
            std::mem::take(&mut self.secrets),
        );
        proxy.serve(listeners, session.reporter(), secrets);
        proxy.wake().context("cannot start the proxy")?;
        let rules = LiveRules::new(
            Vec::new(),
            Some(run_options.settings.clone()),
            proxy.rules(),
        );
        let close = || {
            _ = rustix::process::kill_process(
                rustix::process::getpid(),
                rustix::process::Signal::TERM,
            )
        };
        session.attach(Backend {
            rules,
            commands: None,
            close: Box::new(close),
        });
        run_options.listen(session)?;
        if let Some(claim) = claim {
            let server = Server {
                claim,
                session: Arc::clone(session),
            };
            std::thread::Builder::new()
                .name("control".into())
                .spawn(move || {
                    loop {
                        server.accept()
                    }
                })?;
        }
        Ok(proxy)
    }
}

/// In `/tmp`, because a Unix socket's path has room for only 104 bytes.
fn make_folder() -> io::Result<TempDir> {
    tempfile::Builder::new()
        .prefix(FOLDER_PREFIX)
        .rand_bytes(10)
        .permissions(fs::Permissions::from_mode(0o700))
        .tempdir_in(fs::canonicalize("/tmp")?)
}

fn terminals() -> Vec<String> {
    let (input, output, errors) = (io::stdin(), io::stdout(), io::stderr());
    let name = |fd| {
        rustix::termios::ttyname(fd, Vec::new())
            .ok()?
            .into_string()
            .ok()
    };
    [input.as_fd(), output.as_fd(), errors.as_fd()]
        .into_iter()
        .filter_map(name)
        .collect()
}
