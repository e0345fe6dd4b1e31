//! From settings to the rules and secrets of one sandbox, for `srt` and for a bundle alike.

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use config_translator::oci::Planner;
use config_translator::policy::environment::{EnvironmentPolicy, Surroundings};
use config_translator::policy::files::Scanned;
use config_translator::policy::network::PROXY_ADDRESS;
use config_translator::policy::{Context, Policy};
use config_translator::settings::Settings;
use serde::{Deserialize, Serialize};
use srt_protocol::control::Text;
use srt_proxy::credentials::{self, FileReader, Prepared, Secrets, Shown, Sources};

use super::watcher;

pub type Variables = Vec<(OsString, OsString)>;

/// Where a sandbox is made, as far as its rules depend on that.
pub struct Site<'a> {
    pub layers: &'a [Settings],
    pub context: Context,
    pub variables: &'a [(OsString, OsString)],
    /// Where the real values of masked variables are found.
    pub originals: &'a [(OsString, OsString)],
    pub places: Places,
    pub reader: FileReader,
    pub has_mounts: bool,
    pub has_dns: bool,
    pub has_private_tmp: bool,
    /// Gives the certificates that the host trusts.
    pub roots: &'a dyn Fn() -> String,
}

/// What the workload's variables point at.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Places {
    pub temp: Option<PathBuf>,
    /// For the files that we make, such as the trust bundle.
    pub own: PathBuf,
    /// `srt` itself, where ssh needs its help to get out.
    pub helper: Option<PathBuf>,
}

impl Places {
    fn surroundings(&self) -> Surroundings<'_> {
        Surroundings {
            temp: self.temp.as_deref(),
            proxy: Some(PROXY_ADDRESS),
            secret: None,
            helper: self.helper.as_deref(),
        }
    }
}

pub struct Plan {
    pub context: Context,
    /// With its read patterns expanded.
    pub policy: Policy,
    pub prepared: Prepared,
    places: Places,
    reader: FileReader,
    scanned: Scanned,
}

impl Plan {
    pub fn new(site: Site<'_>) -> Result<Self> {
        let Site {
            layers,
            mut context,
            places,
            reader,
            ..
        } = site;
        let system = rustix::system::uname();
        let mut prepared = credentials::prepare(&Sources {
            layers,
            variables: site.variables,
            originals: site.originals,
            surroundings: places.surroundings(),
            cwd: &context.cwd,
            home: context.home.as_deref(),
            folder: &places.own,
            has_mounts: site.has_mounts,
            hostname: system.nodename().to_str().ok().filter(|_| site.has_dns),
            read: &|path| reader.read(path),
            roots: site.roots,
        })?;
        context.hidden.append(&mut prepared.hidden);
        let mut policy = Policy::new(layers, &context)?;
        let scanned = policy.files.expand_reads()?;
        prepared.files.retain(|file| {
            !policy.files.is_masked(&file.path) || policy.files.may_read(&file.path).allowed
        });
        if site.has_mounts && !context.container {
            prepared.files.extend(ssh_configuration(&context));
        }
        if let Some(git) = site
            .has_mounts
            .then(|| {
                config_translator::policy::git::Concealment::of(
                    &policy.files,
                    &context,
                    &places.own,
                )
            })
            .flatten()
        {
            prepared
                .files
                .extend(git.files.map(|(path, content)| Shown { path, content }));
            prepared.append("GIT_CONFIG_PARAMETERS", &git.parameters);
        }
        if let Some(temp) = places.temp.as_ref().filter(|_| !site.has_private_tmp) {
            prepared.lead_java_to(temp, layers);
        }
        Ok(Self {
            context,
            policy,
            prepared,
            places,
            reader,
            scanned,
        })
    }

    pub fn warn(&self, program: &str) {
        for warning in self
            .prepared
            .warnings
            .iter()
            .map(String::as_str)
            .chain(self.policy.files.warnings())
        {
            let _ = writeln!(std::io::stderr(), "{program}: {warning}");
        }
    }

    /// What the watcher starts from. Call it once every shown file is known.
    pub fn watched(&mut self, planner: Planner, is_guarded: bool) -> watcher::Start {
        watcher::Start {
            context: self.context.clone(),
            shown: self
                .prepared
                .files
                .iter()
                .map(|file| file.path.clone())
                .collect(),
            scanned: std::mem::take(&mut self.scanned),
            reader: self.reader.clone(),
            planner,
            is_guarded,
            held: None,
        }
    }

    /// `given` are the variables that the plan was made from.
    pub fn screen(&self, given: &[(OsString, OsString)]) -> Screen {
        let plain = self
            .policy
            .environment
            .apply(given.iter().cloned(), &self.places.surroundings());
        let all = &self.prepared.environment;
        let mut additions: Variables = all
            .iter()
            .filter(|pair| plain.binary_search(pair).is_err())
            .cloned()
            .collect();
        let java = credentials::java_options(&plain, &self.places.own);
        let has_key_store = additions.contains(&java);
        additions.retain(|pair| *pair != java);
        Screen {
            places: self.places.clone(),
            first: Text::pairs(all.iter().cloned()),
            additions: Text::pairs(additions),
            has_key_store,
        }
    }
}

/// Puts a later process's variables under the rules. It holds no secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Screen {
    places: Places,
    first: Vec<(Text, Text)>,
    /// Those that stand in for a secret, or name the trust bundle or a cache.
    additions: Vec<(Text, Text)>,
    /// Java's key store is named in each process's own options, and not among the additions.
    has_key_store: bool,
}

impl Screen {
    /// The first process's variables, once the rules are applied.
    pub fn first(&self) -> Variables {
        Text::variables(self.first.clone())
    }

    /// `given` may hold the real secrets. Of two with one name in the result, the later counts.
    pub fn apply(
        &self,
        policy: &EnvironmentPolicy,
        secrets: &Secrets,
        given: Variables,
    ) -> Variables {
        use std::os::unix::ffi::OsStringExt;
        let mut kept = policy.apply(given, &self.places.surroundings());
        for (_, value) in &mut kept {
            if let Some(masked) = secrets.mask_copies(value.as_encoded_bytes()) {
                *value = OsString::from_vec(masked);
            }
        }
        let java = self
            .has_key_store
            .then(|| credentials::java_options(&kept, &self.places.own));
        kept.into_iter()
            .chain(java)
            .chain(Text::variables(self.additions.clone()))
            .collect()
    }
}

/// In an ordinary user's namespace root's files seem to belong to nobody, and ssh refuses to run
/// with such configuration. So it is shown copies.
fn ssh_configuration(context: &Context) -> Vec<Shown> {
    use std::os::unix::fs::MetadataExt;
    let user = rustix::process::geteuid();
    if user.is_root() {
        return Vec::new();
    }
    let included = std::fs::read_dir("/etc/ssh/ssh_config.d")
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let own = context.home.iter().map(|home| home.join(".ssh/config"));
    let all = included
        .chain(own)
        .chain([Path::new("/etc/crypto-policies/back-ends/openssh.config").to_owned()]);
    // A bundle is planned inside the namespace, where root has no id.
    let roots_id = Path::new("/").metadata().map_or(0, |status| status.uid());
    let roots = all.filter(|path| {
        roots_id != user.as_raw() && path.metadata().is_ok_and(|status| status.uid() == roots_id)
    });
    roots
        .filter_map(|path| {
            Some(Shown {
                content: credentials::read_file(&path).ok()?,
                path,
            })
        })
        .collect()
}
