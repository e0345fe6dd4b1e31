//! The read and write rules, and the rules that keep a move from getting round them.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::pattern::{self, any_case};
use super::tree::{Filter, MIN_FILTER, Profile, fits};
use super::{Error, FOLDER_PREFIX, Run, hidden, names};
use crate::policy::files::{FilePolicy, Glob, Layer, PathSet, resolve};

pub(super) fn restrict(
    profile: &mut Profile,
    policy: &FilePolicy,
    layer: &Layer,
    run: &Run,
) -> Result<(), Error> {
    fits(least_size(layer))?;
    let temp = pattern::subpath(&run.temp())?;
    let runs = run.folder.parent().unwrap_or(Path::new("/"));
    let runs = pattern::matching(runs, &format!("{FOLDER_PREFIX}[^/]*"))?;
    let own = pattern::subpath(&run.folder)?;
    let masked: Vec<_> = run.hidden.iter().map(|path| resolve(path)).collect();

    profile.comment("Reading and writing");
    profile.allow_all("file-read*");
    let mut writable = pattern::covered(&layer.allow_write)?;
    writable.extend(layer.writes_by_default.then(|| Filter::subpath("/")));
    profile.allow("file-write*", writable.into_iter().chain([temp.clone()]));

    profile.comment("Hidden paths");
    let mut hidden = hidden::filters(policy, layer)?;
    if !policy.may_read(&run.folder).allowed || layer.deny_read.beneath(&run.folder).is_some() {
        // The trust bundle is there.
        hidden = vec![Filter::Any(hidden).except([own.clone()])];
    }
    hidden.push(runs.clone().except([own]));
    for file in &masked {
        hidden.push(pattern::subpath(&file.path)?);
    }
    profile.deny(
        "file-read* file-write* network-bind network-outbound",
        hidden,
    );
    // dyld reads the root, and realpath looks at each folder and link on its way.
    profile.allow("file-read*", [Filter::literal("/")]);
    let mut passed = vec![Filter::Words("vnode-type", "DIRECTORY")];
    for link in &layer.approaches {
        passed.push(pattern::literal(link)?);
    }
    profile.allow("file-read-metadata", passed);

    profile.comment("Paths that cannot be changed");
    let protected = names::protected(layer, run)?;
    let mut frozen = denied_writes(layer)?;
    frozen.extend(protected.frozen);
    frozen.extend([runs.except([temp]), Filter::subpath("/dev")]);
    profile.deny("file-write*", frozen);

    profile.comment("Folders and links whose move would carry a path out from under its rule");
    let mut anchors = protected.anchors;
    anchors.push(run.temp());
    for file in masked {
        anchors.extend(file.links.into_iter().chain([file.path]));
    }
    let denials = [&layer.deny_read, &layer.deny_write, &layer.pinned];
    let literals = denials.iter().flat_map(|set| set.literals());
    // What is inside the hidden path itself may have been reopened, so only its parents are pinned.
    anchors.extend(
        literals
            .filter_map(|(path, _)| path.parent())
            .map(PathBuf::from),
    );
    anchors.extend(layer.pinned.literals().map(|(link, _)| link.to_owned()));
    let globs = || {
        denials
            .iter()
            .flat_map(|set| set.globs())
            .map(|(glob, _)| glob)
    };
    anchors.extend(globs().map(|glob| glob.base().to_owned()));
    let movable = |path: &&Path| {
        layer.writes_by_default || *path == run.temp() || layer.allow_write.covering(path).is_some()
    };
    let ancestors = anchors
        .iter()
        .flat_map(|path| path.ancestors())
        .filter(movable);
    let mut pinned = ancestors
        .map(pattern::literal)
        .collect::<Result<Vec<_>, _>>()?;
    pinned.extend(protected.pinned);
    profile.deny("file-write-create file-write-unlink", pinned);

    let steps = globs().map(steps).collect::<Result<Vec<_>, _>>()?.concat();
    let of_type = |kind| {
        let typed =
            move |step: &Filter| Filter::All(vec![step.clone(), Filter::Words("vnode-type", kind)]);
        steps.iter().map(typed)
    };
    profile.deny("file-write-unlink", of_type("DIRECTORY"));
    profile.deny("file-write-create", of_type("SYMLINK"));
    Ok(())
}

/// Each different path in these lists becomes a filter, and so does the folder of each pattern.
fn least_size(layer: &Layer) -> usize {
    let size = |set: &PathSet| {
        let literals = set.literals().map(|(path, _)| (path, ""));
        let globs = set.globs().map(|(glob, _)| (glob.base(), glob.pattern()));
        let different: HashSet<_> = literals.chain(globs).collect();
        let sizes = different
            .iter()
            .map(|(path, _)| MIN_FILTER + path.as_os_str().len());
        sizes.sum::<usize>()
    };
    size(&layer.allow_write) + size(&layer.deny_write) + size(&layer.deny_read)
}

/// `denyWrite`. Seatbelt sees an existing name as the disk spells it, but a new one as the workload
/// does, so what may be made later is matched in any case.
fn denied_writes(layer: &Layer) -> Result<Vec<Filter>, Error> {
    let mut filters = Vec::new();
    for (path, _) in layer.deny_write.literals() {
        for spelling in pattern::spellings(path) {
            filters.push(pattern::subpath(&spelling)?);
        }
        let present = path
            .ancestors()
            .find(|folder| folder.exists())
            .unwrap_or(path);
        let absent = path.strip_prefix(present).unwrap_or(path).to_string_lossy();
        if !absent.is_empty() {
            filters.push(pattern::matching(
                present,
                &any_case(&pattern::escape(&absent)),
            )?);
        }
    }
    for (glob, _) in layer.deny_write.globs() {
        filters.push(pattern::matching(glob.base(), &any_case(&glob.to_regex()))?);
    }
    Ok(filters)
}

/// The folders that a pattern spells out on its way to a match.
fn steps(glob: &Glob) -> Result<Vec<Filter>, Error> {
    let text = glob.pattern();
    let starts = text.match_indices('/').map(|(end, _)| &text[..end]);
    let step = |start| {
        let regex = Glob::new(glob.base().to_owned(), start).to_regex();
        pattern::matching_exactly(glob.base(), &regex)
    };
    starts
        .filter(|start| !start.ends_with("**"))
        .map(step)
        .collect()
}
