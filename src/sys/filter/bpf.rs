//! Rules → classic BPF: a binary search on the call's number, then its arguments.
//!
//! seccompiler gives one filter a single action, and a profile has several. Stacking a filter
//! for each would multiply the time that the kernel takes to load them.

use std::collections::BTreeMap;

use libc::sock_filter as Instruction;

const LOAD: u16 = 0x20;
const AND: u16 = 0x54;
const JUMP: u16 = 0x05;
const IF_EQUAL: u16 = 0x15;
const IF_GREATER: u16 = 0x25;
const IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;

// Offsets in `seccomp_data`. Both supported architectures are little-endian.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

/// A test of one 64-bit argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Test {
    /// `argument & mask == value`
    Masked {
        mask: u64,
        value: u64,
    },
    /// `argument & mask != value`
    NotMasked {
        mask: u64,
        value: u64,
    },
    Above(u64),
    AtLeast(u64),
    Below(u64),
    AtMost(u64),
}

impl Test {
    /// Equality for an `int`: the kernel ignores the upper half of its register, so a filter must.
    pub fn int(value: u32) -> Self {
        Self::Masked {
            mask: u32::MAX.into(),
            value: value.into(),
        }
    }

    pub fn any_bit(mask: u32) -> Self {
        Self::NotMasked {
            mask: mask.into(),
            value: 0,
        }
    }
}

/// An action, taken when every test of an argument (by index, at most six) holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Case {
    pub tests: Vec<(u8, Test)>,
    pub action: u32,
}

/// The rules for one architecture.
#[derive(Debug)]
pub struct Table {
    pub architecture: u32,
    /// For each call, the first case that holds decides.
    pub calls: BTreeMap<u32, Vec<Case>>,
    pub default: u32,
    /// From this number on, every call gets this action.
    pub beyond: (u32, u32),
}

/// A program that answers calls of an architecture with no table with `foreign`.
pub fn assemble(tables: &[Table], foreign: u32) -> Vec<Instruction> {
    let mut rest = vec![plain(RETURN, foreign)];
    for table in tables.iter().rev() {
        let body = [vec![plain(LOAD, NUMBER)], search(&ranges(table))].concat();
        rest = branch(IF_EQUAL, table.architecture, rest, body);
    }
    [vec![plain(LOAD, ARCHITECTURE)], rest].concat()
}

struct Range<'a> {
    first: u32,
    cases: &'a [Case],
    default: u32,
}

/// Runs of numbers that are treated alike.
fn ranges(table: &Table) -> Vec<Range<'_>> {
    let (end, beyond) = table.beyond;
    let mut starts = BTreeMap::from([(0, &[][..])]);
    for (&number, cases) in table.calls.range(..end) {
        starts.insert(number, cases);
        starts.insert(number + 1, &[]);
    }
    let known = starts.range(..end);
    let mut ranges: Vec<_> = known
        .map(|(&first, &cases)| Range {
            first,
            cases,
            default: table.default,
        })
        .collect();
    ranges.push(Range {
        first: end,
        cases: &[],
        default: beyond,
    });
    ranges.dedup_by(|next, kept| (next.cases, next.default) == (kept.cases, kept.default));
    ranges
}

fn search(ranges: &[Range<'_>]) -> Vec<Instruction> {
    if let [range] = ranges {
        return decide(range);
    }
    let (low, high) = ranges.split_at(ranges.len() / 2);
    branch(IF_AT_LEAST, high[0].first, search(low), search(high))
}

/// Both arms end in a return.
fn branch(code: u16, k: u32, no: Vec<Instruction>, yes: Vec<Instruction>) -> Vec<Instruction> {
    let head = match u8::try_from(no.len()) {
        Ok(jt) => vec![Instruction { code, jt, jf: 0, k }],
        Err(_) => {
            let far = u32::try_from(no.len()).unwrap_or(u32::MAX);
            vec![
                Instruction {
                    code,
                    jt: 0,
                    jf: 1,
                    k,
                },
                plain(JUMP, far),
            ]
        }
    };
    [head, no, yes].concat()
}

fn decide(range: &Range<'_>) -> Vec<Instruction> {
    let mut program = Vec::new();
    for case in range.cases {
        let mut tail = vec![plain(RETURN, case.action)];
        for &(index, test) in case.tests.iter().rev() {
            let skip = u8::try_from(tail.len()).expect("six tests fit in a short jump");
            tail = [compare(index, test, skip), tail].concat();
        }
        program.extend(tail);
        if case.tests.is_empty() {
            return program;
        }
    }
    program.push(plain(RETURN, range.default));
    program
}

/// Falls through if the test holds, and otherwise jumps over the `skip` instructions after it.
fn compare(index: u8, test: Test, skip: u8) -> Vec<Instruction> {
    let low = plain(LOAD, ARGUMENTS + 8 * u32::from(index));
    let high = plain(LOAD, low.k + 4);
    let (yes, no) = match test {
        Test::Masked { .. } | Test::Above(_) | Test::AtLeast(_) => (0, skip),
        Test::NotMasked { .. } | Test::Below(_) | Test::AtMost(_) => (skip, 0),
    };
    let jump = |code, k, jt, jf| Instruction { code, jt, jf, k };
    let ordered = |code, value| {
        let (upper, lower) = halves(value);
        vec![
            high,
            jump(IF_GREATER, upper, yes + 3, 0),
            jump(IF_EQUAL, upper, 0, no + 2),
            low,
            jump(code, lower, yes, no),
        ]
    };
    match test {
        Test::Above(value) | Test::AtMost(value) => ordered(IF_GREATER, value),
        Test::AtLeast(value) | Test::Below(value) => ordered(IF_AT_LEAST, value),
        Test::Masked { mask, value } | Test::NotMasked { mask, value } => {
            let (mask, value) = (halves(mask), halves(value));
            let mut program = Vec::new();
            if (mask.0, value.0) != (0, 0) {
                program.extend([high, plain(AND, mask.0), jump(IF_EQUAL, value.0, 0, no + 3)]);
            }
            program.extend([low, plain(AND, mask.1), jump(IF_EQUAL, value.1, yes, no)]);
            program
        }
    }
}

#[expect(
    clippy::cast_possible_truncation,
    reason = "BPF compares 32 bits at a time"
)]
fn halves(value: u64) -> (u32, u32) {
    ((value >> 32) as u32, value as u32)
}

fn plain(code: u16, k: u32) -> Instruction {
    Instruction {
        code,
        jt: 0,
        jf: 0,
        k,
    }
}

/// Runs a program as the kernel would.
#[cfg(test)]
pub fn run(program: &[Instruction], architecture: u32, number: u32, args: [u64; 6]) -> u32 {
    let mut words = vec![number, architecture, 0, 0];
    words.extend(
        args.into_iter()
            .map(halves)
            .flat_map(|(upper, lower)| [lower, upper]),
    );
    let (mut at, mut value) = (0, 0);
    loop {
        let Instruction { code, jt, jf, k } = program[at];
        let choose = |holds| usize::from(if holds { jt } else { jf });
        at += 1;
        match code {
            LOAD => value = words[k as usize / 4],
            AND => value &= k,
            JUMP => at += k as usize,
            IF_EQUAL => at += choose(value == k),
            IF_GREATER => at += choose(value > k),
            IF_AT_LEAST => at += choose(value >= k),
            _ => return k,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;

    use super::*;

    fn holds(test: Test, argument: u64) -> bool {
        match test {
            Test::Masked { mask, value } => argument & mask == value,
            Test::NotMasked { mask, value } => argument & mask != value,
            Test::Above(value) => argument > value,
            Test::AtLeast(value) => argument >= value,
            Test::Below(value) => argument < value,
            Test::AtMost(value) => argument <= value,
        }
    }

    fn word() -> impl Strategy<Value = u64> {
        (0..3u64, 0..3u64).prop_map(|(upper, lower)| upper << 32 | lower)
    }

    fn case() -> impl Strategy<Value = Case> {
        let test = prop_oneof![
            (word(), word()).prop_map(|(mask, value)| Test::Masked { mask, value }),
            (word(), word()).prop_map(|(mask, value)| Test::NotMasked { mask, value }),
            word().prop_map(Test::Above),
            word().prop_map(Test::AtLeast),
            word().prop_map(Test::Below),
            word().prop_map(Test::AtMost),
        ];
        (vec((0..6u8, test), 0..3), 1..4u32).prop_map(|(tests, action)| Case { tests, action })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]
        #[test]
        fn a_program_decides_as_its_rules_say(
            calls in btree_map(0..100u32, vec(case(), 1..3), 0..80),
            args in proptest::array::uniform6(word()),
        ) {
            let tables = [Table { architecture: 7, calls, default: 0, beyond: (90, 8) }];
            let program = assemble(&tables, 9);
            prop_assert_eq!(run(&program, 6, 0, args), 9);
            for number in 0..110 {
                let expected = tables[0].calls.get(&number).into_iter().flatten()
                    .find(|case| case.tests.iter().all(|&(i, test)| holds(test, args[usize::from(i)])))
                    .map_or(0, |case| case.action);
                prop_assert_eq!(run(&program, 7, number, args), if number < 90 { expected } else { 8 });
            }
        }
    }
}
