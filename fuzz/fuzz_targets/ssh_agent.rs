#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| srt_runtime::fuzzing::ssh_agent(bytes));
