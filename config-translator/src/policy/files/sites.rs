//! Where the protected names really are: beneath the protected roots, and wherever a variable such as
//! `XDG_CONFIG_HOME` or a symlink has moved a part of them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::PROTECTED_NAME;
use super::catalog::{NameNode, ROOT};
use super::existing::{links_in, walk};
use super::names::fold;
use super::resolve::resolve;
use super::set::{PathSet, fold_path};
use crate::policy::Rule;

/// A variable, a path beneath its value, and what in the home folder that takes the place of.
const VARIABLES: [(&str, &str, &str); 19] = [
    ("XDG_CONFIG_HOME", "", ".config"),
    ("XDG_DATA_HOME", "", ".local/share"),
    ("XDG_STATE_HOME", "", ".local/state"),
    ("ZDOTDIR", ".zshenv", ".zshenv"),
    ("ZDOTDIR", ".zprofile", ".zprofile"),
    ("ZDOTDIR", ".zshrc", ".zshrc"),
    ("ZDOTDIR", ".zlogin", ".zlogin"),
    ("ZDOTDIR", ".zlogout", ".zlogout"),
    ("BASH_ENV", "", ".bashrc"),
    ("ENV", "", ".shrc"),
    ("CARGO_HOME", "", ".cargo"),
    ("GNUPGHOME", "", ".gnupg"),
    ("DOCKER_CONFIG", "", ".docker"),
    ("RIPGREP_CONFIG_PATH", "", ".ripgreprc"),
    ("CLAUDE_CONFIG_DIR", "", ".claude"),
    ("CODEX_HOME", "", ".codex"),
    ("COPILOT_HOME", "", ".copilot"),
    ("GEMINI_CLI_HOME", ".gemini", ".gemini"),
    ("OPENCODE_CONFIG_DIR", "", ".config/opencode"),
];

/// A path, and the part of the home folder that it stands for.
pub(super) type Relocation = (PathBuf, &'static str);

pub(super) fn relocations(variable: impl Fn(&str) -> Option<OsString>) -> Vec<Relocation> {
    let moved = VARIABLES.iter().filter_map(|(name, beneath, part)| {
        let value = Some(PathBuf::from(variable(name)?)).filter(|path| path.is_absolute())?;
        Some((value.join(beneath), *part))
    });
    moved.collect()
}

/// A resolved path that stands for one node of the list.
#[derive(Clone, Debug)]
pub(super) struct Site {
    pub path: PathBuf,
    pub node: &'static NameNode,
    /// The home folder's names hold here too.
    pub in_home: bool,
}

#[derive(Debug, Default)]
pub(super) struct Sites {
    /// By folded path.
    by_path: BTreeMap<String, Vec<Site>>,
    /// The symlinks that lead to a site.
    pub links: Vec<PathBuf>,
    /// Those symlinks, folded.
    pub pinned: PathSet,
    /// Those symlinks and the sites that are no protected roots, folded.
    pub reached: PathSet,
}

impl Sites {
    /// `holds` says whether any name is in force at a site.
    pub fn find<'a>(
        protected_roots: impl Iterator<Item = &'a Path>,
        home: Option<&Path>,
        relocations: &[Relocation],
        holds: impl Fn(&Site) -> bool,
    ) -> Self {
        let mut sites = Self::default();
        for top in protected_roots {
            let site = Site {
                path: top.to_owned(),
                node: &ROOT,
                in_home: home == Some(top),
            };
            sites.follow_links(&site, &holds);
            sites.insert(site);
        }
        for (path, part) in relocations {
            ROOT.descend(part, &mut |node, rest| {
                if rest.is_empty() {
                    let site = Site {
                        path: path.clone(),
                        node,
                        in_home: true,
                    };
                    sites.follow_links(&site, &holds);
                    sites.add(site, &holds);
                }
            });
        }
        sites
    }

    fn follow_links(&mut self, from: &Site, holds: &impl Fn(&Site) -> bool) {
        walk(&from.path, from.node, &mut |path, node, is_link| {
            // The guard looks inside the protected folders of the protected roots by itself.
            let is_moved = !std::ptr::eq(from.node, &*ROOT);
            let links = match node.name {
                Some(_) if is_moved => links_in(path),
                _ => Vec::from_iter(is_link.then(|| path.to_owned())),
            };
            for path in links {
                let in_home = from.in_home;
                let site = Site {
                    path,
                    node,
                    in_home,
                };
                self.add(site, holds);
            }
        });
    }

    fn add(&mut self, mut site: Site, holds: &impl Fn(&Site) -> bool) {
        if !holds(&site) {
            return;
        }
        let found = resolve(&site.path);
        let rule = match site.node.name {
            Some(name) => Rule::entry(PROTECTED_NAME, name.text),
            None => Rule::entry(PROTECTED_NAME, site.path.to_string_lossy()),
        };
        for link in found.links {
            self.pinned.insert(fold_path(&link), rule.clone());
            self.reached.insert(fold_path(&link), rule.clone());
            self.links.push(link);
        }
        self.reached.insert(fold_path(&found.path), rule);
        site.path = found.path;
        self.insert(site);
    }

    fn insert(&mut self, site: Site) {
        let key = fold(site.path.as_os_str());
        let key = key.trim_end_matches('/').to_owned();
        self.by_path.entry(key).or_default().push(site);
    }

    pub fn all(&self) -> impl Iterator<Item = &Site> {
        self.by_path.values().flatten()
    }

    /// Visits each node that the folded `path` passes from any site, with what is left of `path`.
    pub fn descend<'p>(
        &self,
        path: &'p str,
        mut visit: impl FnMut(&Site, &'static NameNode, &'p str),
    ) {
        let ends = path.match_indices('/').map(|(end, _)| end);
        for end in ends.chain([path.len()]) {
            let rest = path[end..].trim_start_matches('/');
            for site in self.by_path.get(&path[..end]).into_iter().flatten() {
                site.node
                    .descend(rest, &mut |node, rest| visit(site, node, rest));
            }
        }
    }
}
