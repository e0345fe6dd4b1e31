//! A sandbox for coding agents and the commands they run.
//!
#![doc = include_str!("../docs/library.md")]

#[doc(hidden)]
pub mod cli;
#[cfg(target_os = "linux")]
mod doctor;
#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub mod fuzzing;

pub use srt_client::*;
