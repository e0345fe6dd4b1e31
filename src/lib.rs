//! A sandbox for coding agents and the commands they run.
//!
#![doc = include_str!("../docs/library.md")]
// Parts of the proxy and the events serve only the guard and the engines. Linux's build finds what
// is truly dead.
#![cfg_attr(target_os = "macos", allow(dead_code, unused_imports))]

#[cfg_attr(target_os = "macos", path = "macos/channel.rs")]
mod channel;
#[doc(hidden)]
pub mod cli;
mod credentials;
#[cfg(target_os = "linux")]
mod doctor;
mod events;
#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub mod fuzzing;
#[cfg(target_os = "linux")]
mod guard;
mod json;
#[cfg(target_os = "linux")]
mod launch;
#[cfg(target_os = "linux")]
mod lifecycle;
#[cfg(any(target_os = "macos", test))]
mod macos;
mod oversight;
mod patient;
mod proxy;
mod sandbox;
#[allow(unsafe_code)]
mod sys;
mod workspace;

pub use events::{Action, Event, Fix, Operation, Rule};
pub use sandbox::{Builder, Child, Command, Error, Output, Sandbox, Settings, Verdict, annotate};
