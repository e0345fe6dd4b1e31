//! Which devices a container may use: a list in cgroup v1, and an eBPF program in v2.

use std::os::fd::AsFd;

use anyhow::{Context, Result, bail};
use oci_spec::runtime::{LinuxDeviceCgroup, LinuxDeviceType};
use srt_sys::procfs::is_rootless;

use super::{Cgroup, write};

// The kernel's numbers for a device's type and for the kinds of access.
const BLOCK: i32 = 1;
const CHARACTER: i32 = 2;
const ACCESS: [(char, i32); 3] = [('m', 1), ('r', 2), ('w', 4)];
const MAKE: i32 = 1;
const ALL: i32 = 7;

/// What runc always allows: null, zero, full, random, urandom, tty, ptmx, terminals and tun.
const HARMLESS: [(i32, Option<i32>); 9] = [
    (1, Some(3)),
    (1, Some(5)),
    (1, Some(7)),
    (1, Some(8)),
    (1, Some(9)),
    (5, Some(0)),
    (5, Some(2)),
    (136, None),
    (10, Some(200)),
];

/// `None` matches anything. A later rule overrides an earlier one.
#[derive(Clone, Copy, Debug)]
struct Rule {
    allow: bool,
    kind: Option<i32>,
    major: Option<i32>,
    minor: Option<i32>,
    access: i32,
}

const ANY: Rule = Rule {
    allow: true,
    kind: None,
    major: None,
    minor: None,
    access: ALL,
};

fn read(entry: &LinuxDeviceCgroup) -> Result<Rule> {
    let number = |value: Option<i64>| {
        value
            .filter(|&value| value != -1)
            .map(i32::try_from)
            .transpose()
    };
    let mut access = 0;
    for letter in entry.access().as_deref().unwrap_or("rwm").chars() {
        let known = ACCESS.iter().find(|(known, _)| *known == letter);
        access |= match known {
            // runc takes it. Here it can only deny more.
            None if letter == 'a' && !entry.allow() => {
                ACCESS.iter().fold(0, |all, (_, bit)| all | bit)
            }
            known => {
                known
                    .with_context(|| format!("{letter:?} is not one of r, w and m"))?
                    .1
            }
        };
    }
    let kind = match entry.typ().unwrap_or(LinuxDeviceType::A) {
        LinuxDeviceType::A => None,
        LinuxDeviceType::B => Some(BLOCK),
        LinuxDeviceType::C | LinuxDeviceType::U => Some(CHARACTER),
        LinuxDeviceType::P => bail!("a FIFO is not a device"),
    };
    Ok(Rule {
        allow: entry.allow(),
        kind,
        major: number(entry.major())?,
        minor: number(entry.minor())?,
        access,
    })
}

fn rules(asked: &[LinuxDeviceCgroup]) -> Result<Vec<Rule>> {
    let mut rules = vec![Rule {
        allow: false,
        ..ANY
    }];
    for entry in asked {
        let rule = read(entry)?;
        if rule.is_total() {
            rules.clear();
        }
        rules.extend((rule.access != 0).then_some(rule));
    }
    rules.push(Rule {
        access: MAKE,
        ..ANY
    });
    rules.extend(HARMLESS.map(|(major, minor)| Rule {
        kind: Some(CHARACTER),
        major: Some(major),
        minor,
        ..ANY
    }));
    Ok(rules)
}

impl Rule {
    fn is_total(self) -> bool {
        (self.kind, self.major, self.minor, self.access) == (None, None, None, ALL)
    }

    /// Its lines for version 1, where the type `a` ignores the rest of the line.
    fn lines(self) -> Vec<String> {
        if self.is_total() {
            return vec!["a".to_owned()];
        }
        let number = |value: Option<i32>| value.map_or("*".to_owned(), |value| value.to_string());
        let access: String = ACCESS
            .iter()
            .filter(|(_, bit)| self.access & bit != 0)
            .map(|(letter, _)| letter)
            .collect();
        let kinds = [(BLOCK, 'b'), (CHARACTER, 'c')]
            .into_iter()
            .filter(|(kind, _)| self.kind.is_none_or(|own| own == *kind));
        kinds
            .map(|(_, kind)| {
                format!(
                    "{kind} {}:{} {access}",
                    number(self.major),
                    number(self.minor)
                )
            })
            .collect()
    }
}

/// Whether `rules` let the container use every device, as `--privileged` does.
pub fn allow_all(asked: &[LinuxDeviceCgroup]) -> bool {
    rules(asked).is_ok_and(|rules| rules[0].allow)
}

pub fn restrict(cgroup: &Cgroup, asked: &[LinuxDeviceCgroup]) -> Result<()> {
    let rules = rules(asked)?;
    // Only the host's root can set rules, and anyone else is held by the devices' own modes.
    if is_rootless() || rules.iter().all(|rule| rule.allow) {
        return Ok(());
    }
    if let Some(folder) = cgroup.legacy("devices") {
        for rule in rules {
            let file = folder.join(if rule.allow {
                "devices.allow"
            } else {
                "devices.deny"
            });
            rule.lines()
                .iter()
                .try_for_each(|line| write(&file, line).with_context(|| line.clone()))?;
        }
        return Ok(());
    }
    let folder = cgroup
        .open_unified()
        .context("there is no devices controller")?;
    srt_sys::bpf::filter_devices(folder.as_fd(), &compile(&rules))
        .context("attaching an eBPF filter")
}

const LOAD_WORD: u8 = 0x61;
const COPY: u8 = 0xbf;
const SET: u8 = 0xb7;
const AND: u8 = 0x57;
const SHIFT_RIGHT: u8 = 0x77;
const SKIP_IF_EQUAL: u8 = 0x15;
const SKIP_IF_UNEQUAL: u8 = 0x55;
const EXIT: u8 = 0x95;

// Registers. The context comes in the first.
const RESULT: u8 = 0;
const CONTEXT: u8 = 1;
const KIND: u8 = 2;
const MAJOR: u8 = 3;
const MINOR: u8 = 4;
/// The kinds of access that are asked for and not yet allowed.
const PENDING: u8 = 5;

fn instruction(code: u8, target: u8, source: u8, offset: i16, value: i32) -> [u8; 8] {
    let ([a, b], [c, d, e, f]) = (offset.to_le_bytes(), value.to_le_bytes());
    [code, source << 4 | target, a, b, c, d, e, f]
}

/// Tries the rules from last to first, until one denies a pending access or none is pending.
fn compile(rules: &[Rule]) -> Vec<[u8; 8]> {
    let end = |allowed: bool| {
        [
            instruction(SET, RESULT, 0, 0, allowed.into()),
            instruction(EXIT, 0, 0, 0, 0),
        ]
    };
    let mut program = vec![
        instruction(LOAD_WORD, KIND, CONTEXT, 0, 0),
        instruction(COPY, PENDING, KIND, 0, 0),
        instruction(AND, KIND, 0, 0, 0xffff),
        instruction(SHIFT_RIGHT, PENDING, 0, 0, 16),
        instruction(LOAD_WORD, MAJOR, CONTEXT, 4, 0),
        instruction(LOAD_WORD, MINOR, CONTEXT, 8, 0),
    ];
    for rule in rules.iter().rev() {
        let mut block = if rule.allow {
            vec![
                instruction(AND, PENDING, 0, 0, !rule.access),
                instruction(SKIP_IF_UNEQUAL, PENDING, 0, 2, 0),
            ]
        } else {
            let overlap = [
                instruction(COPY, RESULT, PENDING, 0, 0),
                instruction(AND, RESULT, 0, 0, rule.access),
            ];
            [&overlap[..], &[instruction(SKIP_IF_EQUAL, RESULT, 0, 2, 0)]].concat()
        };
        block.extend(end(rule.allow));
        for (register, value) in [(MINOR, rule.minor), (MAJOR, rule.major), (KIND, rule.kind)] {
            let rest = block.len().try_into().unwrap_or(i16::MAX);
            block.splice(
                ..0,
                value.map(|value| instruction(SKIP_IF_UNEQUAL, register, 0, rest, value)),
            );
        }
        program.append(&mut block);
    }
    program.extend(end(false));
    program
}
