//! Has the linker keep together the code that every run of `srt` needs. See `hack/order-code`.

use std::env::var;
use std::path::Path;
use std::process::{Command, Stdio};

/// mold and gold take no script that only adds to their own.
fn linker_takes(argument: &str) -> Option<bool> {
    let source = Path::new(&var("OUT_DIR").ok()?).join("empty.rs");
    std::fs::write(&source, "fn main() {}").ok()?;
    let flags = var("CARGO_ENCODED_RUSTFLAGS").ok()?;
    let linked = Command::new(var("RUSTC").ok()?)
        .args(["--target", &var("TARGET").ok()?])
        .args(flags.split('\x1f').filter(|flag| !flag.is_empty()))
        .args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .arg(format!("-Clink-arg={argument}"))
        .args([&source, Path::new("-o"), &source.with_extension("")])
        .stderr(Stdio::null())
        .status();
    Some(linked.ok()?.success())
}

fn main() {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/bin/order.ld");
    println!("cargo::rerun-if-changed={}", script.display());
    let is = |name, value| var(name).is_ok_and(|found| found == value);
    let argument = format!("-T{}", script.display());
    if is("CARGO_CFG_TARGET_OS", "linux")
        && is("PROFILE", "release")
        && linker_takes(&argument) == Some(true)
    {
        println!("cargo::rustc-link-arg-bin=srt={argument}");
    }
}
