//! What is kept for a project between runs.

mod caches;
#[cfg(target_os = "linux")]
pub mod held;
#[cfg(target_os = "linux")]
pub mod history;
pub mod programs;
mod run_folder;
pub mod sources;
mod store;
mod tree;
pub mod trust;
mod warm;

pub use caches::{Provision, pin_pnpm_store, point_tools, recall_caches};
pub use run_folder::RunFolder;
pub use store::{Project, cache_context};
pub use tree::remove as remove_tree;
