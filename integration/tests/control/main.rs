//! Sandboxes that outlive a command, and changing one that runs.
#![cfg(target_os = "linux")]

mod asking;
mod grants;
mod lasting;
mod protocol;
mod trust;
