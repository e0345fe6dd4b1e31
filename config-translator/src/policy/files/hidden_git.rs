//! The hooks and includes that hidden git configuration names, found before the mounts hide it.
//! They stay protected under a guard that cannot see behind the mounts, as in a container.

use super::FilePolicy;
use super::layer::Layer;
use super::resolve::{Resolved, resolve};
use crate::policy::git::{self, Host, Reach, Scanner};
use crate::policy::{Context, Error, Rule};

/// By [`git::weight`].
const MAX_FOUND: usize = 3 << 20;

/// Scans the global configuration, and the repository of each top.
pub(super) fn targets(layer: &Layer, context: &Context) -> Result<Vec<(Resolved, Rule)>, Error> {
    if layer.names.is_none() || layer.deny_read.is_empty() {
        return Ok(Vec::new());
    }
    let files = FilePolicy {
        layers: vec![layer.clone()],
        git: vec![context.git.clone()],
    };
    let (mut targets, mut room) = (Vec::new(), MAX_FOUND);
    for finding in Scanner::hidden(&Host::new(&files)) {
        room = room.saturating_sub(git::weight(&finding.path));
        if room == 0 || finding.reach == Reach::AllButGit {
            let problem =
                "hidden git configuration leads to too many files; name fewer, or stop hiding it";
            let cause = finding.rule.entry.as_deref().unwrap_or_default();
            return Err(Error::new(git::CONFIG.key, cause, problem));
        }
        if finding.reach == Reach::Whole {
            targets.push((resolve(&finding.path), finding.rule));
        }
    }
    Ok(targets)
}
