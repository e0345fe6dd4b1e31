//! Where each preset's tools keep their caches, and which parts can be taken from the host's.
//!
//! These are caches alone. `~/.cargo`, `~/go` and `~/.m2` also hold programs and configuration.

use super::Preset;

/// One file or folder that a tool keeps between runs.
#[derive(Debug, PartialEq, Eq)]
pub struct ToolCache {
    /// Its path in a project's store. It ends in what each of [`Self::variables`] is followed by.
    pub name: &'static str,
    /// What it is.
    pub kind: CacheKind,
    /// The tool's own variables, in the order in which it reads them, each with the path from its
    /// value to the cache.
    pub variables: &'static [(&'static str, &'static str)],
    /// For a tool that has none: a variable of options, and the option that names the cache.
    pub option: Option<(&'static str, &'static str)>,
    /// Where it is if no variable says, from the home folder. `XDG_CACHE_HOME` stands in for
    /// `.cache`, and `XDG_DATA_HOME` for `.local/share`.
    pub usual: Option<&'static str>,
    /// The folders in it whose files each stand alone, and are immutable or verified on use.
    /// `*` is any folder.
    pub seeds: &'static [&'static str],
    /// The tool's configuration, which it looks for beside the cache.
    pub siblings: &'static [&'static str],
}

/// What a cache is on the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheKind {
    /// A folder.
    Folder,
    /// An empty file that the tool locks.
    Lock,
    /// A record of the host's cache, which the tool does without if it cannot write it.
    Ledger,
}

const fn folder(name: &'static str, linux: &'static str, mac: &'static str) -> ToolCache {
    ToolCache {
        name,
        kind: CacheKind::Folder,
        variables: &[],
        option: None,
        usual: Some(if cfg!(target_os = "macos") {
            mac
        } else {
            linux
        }),
        seeds: &[],
        siblings: &[],
    }
}

impl ToolCache {
    /// Stands for each folder of `filesystem.perProject`.
    pub const LISTED: Self = folder("", "", "");
}

macro_rules! cargo {
    ($name:literal, $kind:ident) => {
        ToolCache {
            kind: CacheKind::$kind,
            variables: &[("CARGO_HOME", $name)],
            ..folder(
                concat!("cargo/", $name),
                concat!(".cargo/", $name),
                concat!(".cargo/", $name),
            )
        }
    };
}

/// A folder that one variable moves, and that is in the same place on every system.
macro_rules! moved_by {
    ($variable:literal, $inside:literal, $name:literal, $usual:literal) => {
        ToolCache {
            variables: &[($variable, $inside)],
            ..folder($name, $usual, $usual)
        }
    };
}

const NPM: &[ToolCache] = &[
    ToolCache {
        variables: &[("NPM_CONFIG_CACHE", ""), ("npm_config_cache", "")],
        seeds: &["_cacache/content-v2", "_cacache/index-v5"],
        ..folder("npm", ".npm", ".npm")
    },
    ToolCache {
        variables: &[("YARN_CACHE_FOLDER", "")],
        ..folder("yarn", ".cache/yarn", "Library/Caches/Yarn")
    },
    ToolCache {
        variables: &[("npm_config_cache_dir", ""), ("pnpm_config_cache_dir", "")],
        ..folder("pnpm/cache", ".cache/pnpm", "Library/Caches/pnpm")
    },
    ToolCache {
        variables: &[
            ("pnpm_config_store_dir", ""),
            ("npm_config_store_dir", ""),
            ("PNPM_HOME", "store"),
        ],
        seeds: &["*/files", "*/index"],
        ..folder(
            "pnpm/store",
            ".local/share/pnpm/store",
            "Library/pnpm/store",
        )
    },
    moved_by!(
        "pnpm_config_state_dir",
        "",
        "pnpm/state",
        ".local/state/pnpm"
    ),
    moved_by!("YARN_GLOBAL_FOLDER", "", "yarn-berry", ".yarn/berry"),
    moved_by!("BUN_INSTALL_CACHE_DIR", "", "bun", ".bun/install/cache"),
    moved_by!("COREPACK_HOME", "", "corepack", ".cache/node/corepack"),
    ToolCache {
        variables: &[("npm_config_devdir", "")],
        ..folder("node-gyp", ".cache/node-gyp", "Library/Caches/node-gyp")
    },
];

const PIP: &[ToolCache] = &[
    ToolCache {
        variables: &[("PIP_CACHE_DIR", "")],
        seeds: &["http-v2", "http"],
        ..folder("pip", ".cache/pip", "Library/Caches/pip")
    },
    ToolCache {
        variables: &[("UV_CACHE_DIR", "")],
        ..folder("uv", ".cache/uv", ".cache/uv")
    },
    moved_by!("UV_TOOL_DIR", "", "uv-tools", ".local/share/uv/tools"),
    moved_by!("PRE_COMMIT_HOME", "", "pre-commit", ".cache/pre-commit"),
];

const CARGO: &[ToolCache] = &[
    ToolCache {
        seeds: &["index", "cache"],
        siblings: &["config.toml", "config", "credentials.toml"],
        ..cargo!("registry", Folder)
    },
    cargo!("git", Folder),
    cargo!(".package-cache", Lock),
    cargo!(".package-cache-mutate", Lock),
    // The host's cargo deletes what this database tells it to.
    cargo!(".global-cache", Ledger),
    cargo!(".global-cache-journal", Ledger),
];

const GO: &[ToolCache] = &[
    ToolCache {
        variables: &[("GOPATH", "pkg")],
        seeds: &["mod/cache/download"],
        ..folder("go/pkg", "go/pkg", "go/pkg")
    },
    ToolCache {
        variables: &[("GOMODCACHE", "")],
        usual: None,
        seeds: &["cache/download"],
        ..folder("go-mod", "", "")
    },
    ToolCache {
        variables: &[("GOCACHE", "")],
        ..folder("go-build", ".cache/go-build", "Library/Caches/go-build")
    },
];

const MAVEN: &[ToolCache] = &[
    ToolCache {
        option: Some(("MAVEN_OPTS", "-Dmaven.repo.local=")),
        seeds: &[""],
        ..folder("maven", ".m2/repository", ".m2/repository")
    },
    moved_by!("MAVEN_USER_HOME", "wrapper", "mvnw/wrapper", ".m2/wrapper"),
];

const GRADLE: &[ToolCache] = &[
    moved_by!(
        "GRADLE_USER_HOME",
        "caches",
        "gradle/caches",
        ".gradle/caches"
    ),
    moved_by!(
        "GRADLE_USER_HOME",
        "wrapper",
        "gradle/wrapper",
        ".gradle/wrapper"
    ),
    moved_by!(
        "GRADLE_USER_HOME",
        "daemon",
        "gradle/daemon",
        ".gradle/daemon"
    ),
    moved_by!(
        "GRADLE_USER_HOME",
        "native",
        "gradle/native",
        ".gradle/native"
    ),
    moved_by!(
        "GRADLE_USER_HOME",
        "notifications",
        "gradle/notifications",
        ".gradle/notifications"
    ),
    moved_by!(
        "GRADLE_USER_HOME",
        "workers",
        "gradle/workers",
        ".gradle/workers"
    ),
    moved_by!("GRADLE_USER_HOME", ".tmp", "gradle/.tmp", ".gradle/.tmp"),
];

const DOTNET: &[ToolCache] = &[
    moved_by!("NUGET_PACKAGES", "", "nuget/packages", ".nuget/packages"),
    moved_by!(
        "NUGET_HTTP_CACHE_PATH",
        "",
        "nuget/http",
        ".local/share/NuGet"
    ),
];

const GITHUB: &[ToolCache] = &[folder("gh", ".cache/gh", ".cache/gh")];

impl Preset {
    /// The caches of this preset's tools.
    pub fn caches(self) -> &'static [ToolCache] {
        match self {
            Self::Npm => NPM,
            Self::Pip => PIP,
            Self::Cargo => CARGO,
            Self::Go => GO,
            Self::Maven => MAVEN,
            Self::Gradle => GRADLE,
            Self::Dotnet => DOTNET,
            Self::Github => GITHUB,
        }
    }
}
