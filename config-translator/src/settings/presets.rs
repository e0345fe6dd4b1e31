//! What each well-known tool needs: its hosts and variables. Its caches are in [`super::caches`].

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CacheKind, Settings};
use crate::policy::PRIVATE_TEMP;

/// A tool whose needs are known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Preset {
    /// npm, Yarn, pnpm, bun, corepack and node-gyp.
    Npm,
    /// pip, uv and pre-commit.
    Pip,
    /// Rust's cargo.
    Cargo,
    /// The go command.
    Go,
    /// Maven.
    Maven,
    /// Gradle.
    Gradle,
    /// dotnet and NuGet.
    Dotnet,
    /// git and gh, talking to GitHub.
    Github,
}

impl Preset {
    pub(crate) const ALL: [Self; 8] = [
        Self::Npm,
        Self::Pip,
        Self::Cargo,
        Self::Go,
        Self::Maven,
        Self::Gradle,
        Self::Dotnet,
        Self::Github,
    ];

    fn hosts(self) -> &'static [&'static str] {
        match self {
            Self::Npm => &[
                "registry.npmjs.org",
                "registry.yarnpkg.com",
                "repo.yarnpkg.com",
                "nodejs.org",
            ],
            Self::Pip => &["pypi.org", "files.pythonhosted.org"],
            Self::Cargo => &["crates.io", "index.crates.io", "static.crates.io"],
            // The proxy redirects to the last for a large module.
            Self::Go => &[
                "proxy.golang.org",
                "sum.golang.org",
                "storage.googleapis.com",
            ],
            Self::Maven => &["repo.maven.apache.org", "repo1.maven.org"],
            Self::Gradle => &[
                "repo.maven.apache.org",
                "repo1.maven.org",
                "services.gradle.org",
                "plugins.gradle.org",
                "plugins-artifacts.gradle.org",
            ],
            Self::Dotnet => &["api.nuget.org", "globalcdn.nuget.org"],
            Self::Github => &[
                "github.com",
                "api.github.com",
                "codeload.github.com",
                "*.githubusercontent.com",
            ],
        }
    }

    fn variables(self) -> &'static [(&'static str, &'static str)] {
        match self {
            // Its marks of a first use would go beside the programs in ~/.dotnet. Without them each use is the first.
            Self::Dotnet => &[
                ("DOTNET_CLI_HOME", PRIVATE_TEMP),
                ("DOTNET_NOLOGO", "1"),
                ("DOTNET_GENERATE_ASPNET_CERTIFICATE", "false"),
                ("DOTNET_SKIP_WORKLOAD_INTEGRITY_CHECK", "1"),
            ],
            // The check for updates writes outside the cache.
            Self::Github => &[("GH_NO_UPDATE_NOTIFIER", "1")],
            _ => &[],
        }
    }
}

impl Settings {
    /// These settings with each preset's hosts and variables added. A variable that the settings
    /// set themselves keeps their value. The presets stay, since caches depend on the run.
    #[must_use]
    pub fn expanded(mut self) -> Self {
        let mut presets = Vec::new();
        add_new(&mut presets, std::mem::take(&mut self.presets).into_iter());
        for &preset in &presets {
            let hosts = preset.hosts().iter().map(|host| (*host).to_owned());
            add_new(&mut self.network.allowed_domains, hosts);
            self.filesystem.get_or_insert_default();
            let caches = preset.caches().iter();
            // The tool tries to write these on every run, and does well without.
            for ledger in caches.filter(|cache| cache.kind == CacheKind::Ledger) {
                let quiet = self.ignore_violations.entry("*".to_owned()).or_default();
                add_new(
                    quiet,
                    ledger.variables.iter().map(|(_, name)| format!("/{name}")),
                );
            }
            for &(name, value) in preset.variables() {
                self.environment
                    .set
                    .entry(name.to_owned())
                    .or_insert(value.to_owned());
            }
        }
        self.presets = presets;
        self
    }
}

fn add_new<T: PartialEq>(list: &mut Vec<T>, entries: impl Iterator<Item = T>) {
    for entry in entries {
        if !list.contains(&entry) {
            list.push(entry);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Settings {
        Settings::parse(text.as_bytes(), "test").unwrap()
    }

    #[test]
    fn a_preset_adds_hosts_and_variables_once_and_opens_no_folder() {
        let text = r#"{"presets": ["maven", "maven"], "network": {"allowedDomains": ["a.test"]}}"#;
        let settings = read(text).expanded();
        assert_eq!(
            settings.network.allowed_domains,
            ["a.test", "repo.maven.apache.org", "repo1.maven.org"]
        );
        let writable = &settings.filesystem.as_ref().unwrap().allow_write;
        assert_eq!(
            (writable.len(), &settings.presets[..]),
            (0, &[Preset::Maven][..])
        );
        assert_eq!(
            read(r#"{"presets": ["dotnet"]}"#)
                .expanded()
                .environment
                .set["DOTNET_CLI_HOME"],
            PRIVATE_TEMP
        );
        assert_eq!(settings.clone().expanded(), settings);
    }

    #[test]
    fn a_variable_of_the_settings_wins_over_a_preset() {
        let text = r#"{"presets": ["dotnet"], "environment": {"set": {"DOTNET_CLI_HOME": "x"}}}"#;
        assert_eq!(
            read(text).expanded().environment.set["DOTNET_CLI_HOME"],
            "x"
        );
    }
}
