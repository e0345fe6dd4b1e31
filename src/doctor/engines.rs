//! Which container engines are installed, and whether each knows of this runtime.

use std::path::{Path, PathBuf};

use srt_oci::Node;
use srt_sandbox::launch::level::guard_obstacle;

use super::Check;

/// Each engine's name, its program, where it is configured, and what to add there.
const ENGINES: [(&str, &str, &[&str], &str); 4] = [
    (
        "CRI-O",
        "crio",
        &["/etc/crio"],
        "copy deploy/crio.conf to /etc/crio/crio.conf.d/90-srt.conf",
    ),
    (
        "podman",
        "podman",
        &[
            "/etc/containers",
            "/usr/share/containers",
            "~/.config/containers",
        ],
        "pass --runtime with this program's path, or copy deploy/containers.conf to /etc/containers/containers.conf.d/srt.conf",
    ),
    (
        "containerd",
        "containerd",
        &["/etc/containerd"],
        "add deploy/containerd.toml to /etc/containerd/config.toml",
    ),
    (
        "Docker",
        "dockerd",
        &["/etc/docker", "~/.config/docker"],
        "add deploy/docker.json to /etc/docker/daemon.json",
    ),
];

pub fn checks() -> Vec<Check> {
    let mut checks = vec![
        match guard_obstacle() {
            None => Check::pass("containers", "can be held to a policy"),
            Some(obstacle) => Check::fail(
                "containers",
                format!("those with a policy are refused: {obstacle}"),
                "see Landlock and seccomp notification, above",
            ),
        },
        node(),
    ];
    for (name, program, folders, fix) in ENGINES {
        let home = std::env::home_dir().unwrap_or_default();
        let mut folders = folders.iter().map(|folder| {
            folder
                .strip_prefix("~/")
                .map_or(folder.into(), |rest| home.join(rest))
        });
        checks.push(
            match find(program).map(|_| folders.find_map(|folder| mention(&folder, 2))) {
                None => Check::pass(name, "is not installed"),
                Some(Some(file)) => {
                    Check::pass(name, format!("has the runtime in {}", file.display()))
                }
                Some(None) => Check::fail(
                    name,
                    "is installed, but its configuration does not name srt-runtime",
                    fix,
                ),
            },
        );
    }
    checks
}

fn node() -> Check {
    const NAME: &str = "node configuration";
    match Node::load(None)
        .and_then(|node| node.check().and_then(|()| node.layers(&Default::default())))
    {
        Ok(None) => Check::pass(NAME, "a container with no annotation runs unconfined"),
        Ok(Some(layers)) if layers.profile.is_some() => Check::pass(
            NAME,
            "a container with no annotation gets the default profile",
        ),
        Ok(Some(_)) => Check::pass(NAME, "a container with no annotation has no network"),
        Err(error) => Check::fail(
            NAME,
            format!("{error:#}"),
            "correct that file; until then no container that needs it starts",
        ),
    }
}

pub fn find(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH")?;
    std::env::split_paths(&path)
        .map(|folder| folder.join(program))
        .find(|file| file.is_file())
}

/// A file, at most `depth` folders down, that names this runtime.
fn mention(path: &Path, depth: u8) -> Option<PathBuf> {
    if path.is_file() {
        return std::fs::read_to_string(path)
            .ok()?
            .contains("srt-runtime")
            .then(|| path.to_owned());
    }
    let depth = depth.checked_sub(1)?;
    path.read_dir()
        .ok()?
        .flatten()
        .find_map(|entry| mention(&entry.path(), depth))
}
