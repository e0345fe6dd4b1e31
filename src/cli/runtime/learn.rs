//! `learn`: the settings, with what a log's refusals would need.
//!
//! A workload chose every target in the log. So a target only ever becomes an entry that names it
//! alone, or its folder, and the policy has the last word on whether that entry helps.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, ensure};
use config_translator::policy::files::{has_wildcard, key};
use config_translator::policy::git::PathCache;
use config_translator::policy::network::HostName;
use config_translator::policy::{Context, Policy};
use config_translator::settings::{Addition, PathEntry, Settings, amend, read_file};
use srt_protocol::events::{Event, Operation, printable, read_log};

use super::question::Question;
use super::source::Source;

const MAX_TARGETS: usize = 10_000;
/// This many refused files in one folder are names that change from run to run, more likely than
/// not, so the folder is allowed in their place.
const CROWD: usize = 3;
const GRANTS: [&str; 4] = [
    key::ALLOW_WRITE,
    "git.allowRepository",
    "network.allowedDomains",
    key::SOCKETS,
];
/// `PATH_MAX`, which is also the most that an entry may hold.
const MAX_TEXT: usize = 4096;

#[derive(Debug, clap::Args)]
pub struct Learn {
    #[command(flatten)]
    source: Source,
    /// A log that --violations or --audit wrote
    #[arg(value_name = "EVENTS", required = true)]
    logs: Vec<PathBuf>,
}

/// What was refused, and why that stands.
type Left = BTreeMap<String, String>;

impl Learn {
    pub fn run(self) -> Result<()> {
        // The file is read once, since it may be a pipe.
        let (text, origin) = match self.source.file() {
            Some(file) => (read_file(&file)?, file.display().to_string()),
            None => (b"{}\n".to_vec(), "the default settings".to_owned()),
        };
        let settings = Settings::parse(&text, &origin)?.expanded();
        let context = self.source.context()?;
        let before = Policy::new(std::slice::from_ref(&settings), &context)
            .map_err(|error| anyhow::anyhow!("{origin}: {error}"))?;

        let (mut wanted, mut left) = (BTreeSet::new(), Left::new());
        let mut cache = PathCache::default();
        for log in &self.logs {
            read_log(log, |event| {
                match need(&event, &before, &context, &mut cache) {
                    Ok(question) => wanted.extend(question),
                    Err(why) => {
                        let act = format!("{} {}", event.operation, event.target);
                        left.insert(clipped(&act), clipped(&why));
                    }
                }
                ensure!(
                    wanted.len() + left.len() <= MAX_TARGETS,
                    "{}: more than {MAX_TARGETS} different refusals; allow their folder by hand",
                    log.display()
                );
                Ok(())
            })?;
        }

        // Only what its own entry lets through may count towards opening a folder.
        let mut trial = settings;
        wanted
            .iter()
            .filter_map(|one| addition(one, &context))
            .for_each(|one| one.apply(&mut trial));
        let after = Policy::new(&[trial], &context)?;
        let mut cache = PathCache::default();
        wanted.retain(|question| {
            let verdict = question.ask(&after, &mut cache);
            if !verdict.allowed {
                left.insert(question.to_string(), verdict.rule.to_string());
            }
            verdict.allowed
        });

        let needed = condensed(&wanted, &context);
        let mut additions = Vec::new();
        for one in needed
            .iter()
            .filter_map(|one| addition(one, &context))
            .map(generalised)
        {
            additions.extend((!additions.contains(&one)).then_some(one));
        }
        super::print(format!(
            "{}\n",
            amend(&text, &origin, &additions)?.trim_end()
        ))?;
        for question in &needed {
            eprintln!("allowed: {}", printable(&question.to_string()));
        }
        for (act, why) in &left {
            eprintln!("left refused: {}", printable(&format!("{act} ({why})")));
        }
        Ok(())
    }
}

/// What an event needs allowed, if anything, or else why it is not to be.
fn need(
    event: &Event,
    policy: &Policy,
    context: &Context,
    cache: &mut PathCache,
) -> Result<Option<Question>, String> {
    if event.allowed {
        return Ok(None);
    }
    if event.target == Event::MANY {
        return Err("too many to record; run again with these settings".to_owned());
    }
    let question = question(event).ok_or_else(|| "no entry could name it exactly".to_owned());
    let passes = question
        .as_ref()
        .is_ok_and(|one| one.ask(policy, cache).allowed);
    if !GRANTS.contains(&event.rule.key.as_str()) {
        // A host that the lists allow may have been refused for its address, or for one request.
        let lifted = passes && event.operation == Operation::FileRead;
        return if lifted {
            Ok(None)
        } else {
            Err(event.rule.to_string())
        };
    }
    match question? {
        _ if passes => Ok(None),
        Question::Write(path) | Question::Socket(path) if too_wide(&path, context) => {
            Err("that would open a home folder or a top-level one".to_owned())
        }
        question => Ok(Some(question)),
    }
}

fn question(event: &Event) -> Option<Question> {
    let target = Some(event.target.as_str()).filter(|text| text.len() < MAX_TEXT)?;
    let path = || {
        let path = Path::new(target);
        let plain =
            path.is_absolute() && !path.components().any(|part| part == Component::ParentDir);
        // The second stands for bytes that were not UTF-8.
        (plain && !target.contains(['\0', char::REPLACEMENT_CHARACTER]))
            .then(|| path.components().collect())
    };
    match event.operation {
        Operation::FileRead => path().map(Question::Read),
        Operation::FileWrite => path().map(Question::Write),
        Operation::UnixConnect if !has_wildcard(target) => path().map(Question::Socket),
        Operation::NetworkOutbound => {
            let (host, port) = HostName::parse_with_port(target).ok()?;
            Some(Question::Host(host, port))
        }
        _ => None,
    }
}

/// Bounds what is held of a line, which may be far longer than any path.
fn clipped(text: &str) -> String {
    text.chars().take(MAX_TEXT).collect()
}

fn too_wide(path: &Path, context: &Context) -> bool {
    let holds_home = context.home.as_ref().is_some_and(|home| {
        home.starts_with(path) || home.canonicalize().is_ok_and(|real| real.starts_with(path))
    });
    holds_home || (path.components().count() <= 2 && path.is_dir())
}

/// Puts folders in place of crowds, and drops what another entry covers.
fn condensed(wanted: &BTreeSet<Question>, context: &Context) -> Vec<Question> {
    let mut crowds = BTreeMap::<&Path, usize>::new();
    let mut with_port = BTreeSet::new();
    for question in wanted {
        match question {
            Question::Write(path) => *crowds.entry(path.parent().unwrap_or(path)).or_default() += 1,
            Question::Host(host, Some(_)) => drop(with_port.insert(host.to_string())),
            _ => {}
        }
    }
    crowds.retain(|folder, count| *count >= CROWD && !too_wide(folder, context));
    let folders = crowds
        .into_keys()
        .map(|folder| Question::Write(folder.to_owned()));
    let all: BTreeSet<_> = wanted.iter().cloned().chain(folders).collect();
    let covered = |question: &Question| match question {
        Question::Write(path) => {
            let mut parents = path.ancestors().skip(1);
            parents.any(|parent| all.contains(&Question::Write(parent.to_owned())))
        }
        Question::Host(host, None) => with_port.contains(&host.to_string()),
        _ => false,
    };
    all.iter().filter(|one| !covered(one)).cloned().collect()
}

fn addition(question: &Question, context: &Context) -> Option<Addition> {
    Some(match question {
        Question::Read(_) => return None,
        Question::Write(path) => {
            let path = portable(path, context);
            let literal = has_wildcard(&path);
            Addition::Write(PathEntry { path, literal })
        }
        Question::Socket(path) => Addition::Socket(portable(path, context)),
        Question::Host(..) => Addition::Host(question.target()),
    })
}

/// `x.tmp.81f3` has another name in the next run, so it becomes `x.tmp.*`.
fn generalised(mut addition: Addition) -> Addition {
    if let Addition::Write(PathEntry {
        path,
        literal: false,
    }) = &mut addition
    {
        let name = path.rfind('/').map_or(0, |slash| slash + 1);
        let ends = [".tmp", "-tmp", ".temp"].into_iter().filter_map(|mark| {
            Some(name + path[name..].find(mark).filter(|at| *at > 0)? + mark.len())
        });
        if let Some(end) = ends
            .min()
            .filter(|end| path[*end..].contains(|c: char| c.is_ascii_digit()))
        {
            path.replace_range(
                end + usize::from(path[end..].starts_with(['.', '-', '_']))..,
                "*",
            );
        }
    }
    addition
}

/// The spelling that holds in another checkout, or for another user.
fn portable(path: &Path, context: &Context) -> String {
    let under = |base: &Path, mark: &str| {
        let rest = path
            .strip_prefix(base)
            .ok()
            .filter(|_| base.parent().is_some())?;
        Some(
            format!("{mark}/{}", rest.display())
                .trim_end_matches('/')
                .to_owned(),
        )
    };
    let home = context.home.as_deref();
    let project = Some(&*context.cwd).filter(|cwd| !home.is_some_and(|home| home.starts_with(cwd)));
    let in_project = project.and_then(|project| under(project, "."));
    let spelled = in_project.or_else(|| under(home?, "~"));
    spelled.unwrap_or_else(|| path.display().to_string())
}
