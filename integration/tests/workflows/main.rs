//! Real tools' workflows, run outside and then inside. Exit status, output and tree must agree.
#![cfg(target_os = "linux")]

mod git;
mod held;
mod known;
mod programs;
mod temporary;
mod workflow;
