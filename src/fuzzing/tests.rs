//! Each target's seeds, as they are and with seeded damage. An input that once failed is a seed.

use std::fs;
use std::path::Path;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

fn holds_near_its_seeds(target: &str, check: fn(&[u8])) {
    // No ordinary build compiles the fuzzer's crate, so see that it has this target.
    let fuzz = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz");
    let stub = format!("fuzz_targets/{target}.rs");
    let holds =
        |file: &str, text: &str| fs::read_to_string(fuzz.join(file)).unwrap().contains(text);
    assert!(holds("Cargo.toml", &stub) && holds(&stub, &format!("fuzzing::{target}(")));

    let files = fs::read_dir(fuzz.join("seeds").join(target)).unwrap();
    let mut seeds = Vec::from_iter(files.map(|file| fs::read(file.unwrap().path()).unwrap()));
    seeds.sort();
    seeds.iter().for_each(|seed| check(seed));

    let syntax = select(&b"\0\n\r \"*,-./09:=?[\\]{}"[..]);
    let piece = vec(prop_oneof![syntax, any::<u8>()], 0..3);
    let edits = vec((any::<Index>(), 0..3usize, piece), 1..4);
    let mut runner = TestRunner::new(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::with_cases(500)
    });
    let outcome = runner.run(&(select(seeds), edits), |(mut bytes, edits)| {
        for (at, length, piece) in edits {
            let start = at.index(bytes.len() + 1);
            bytes.splice(start..bytes.len().min(start + length), piece);
        }
        check(&bytes);
        Ok(())
    });
    outcome.unwrap();
}

macro_rules! targets {
    ($($target:ident),*) => {$(
        #[test]
        fn $target() {
            holds_near_its_seeds(stringify!($target), super::$target);
        }
    )*};
}

targets!(
    control,
    denial_log,
    dns_query,
    event_log,
    git_config,
    host_pattern,
    hosts_file,
    http_head,
    path_pattern,
    request_path,
    secret,
    settings,
    socks,
    ssh_agent,
    tls_hello,
    tunnel
);
#[cfg(target_os = "linux")]
targets!(annotation, registration, socket_address);
