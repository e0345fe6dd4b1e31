//! What the black-box tests share: users, scratch folders, and running our binaries.

mod approver;
#[cfg(target_os = "linux")]
pub mod engines;
#[cfg(target_os = "linux")]
pub mod hosts;
mod lasting;
pub use approver::Approver;
mod loopback;
mod page;
mod run;
mod scene;
mod trial;

pub use lasting::Lasting;
pub use loopback::echo_server;
pub use page::blocks;
pub use run::{Outcome, Run, binary, eventually, require, tools};
pub use scene::{Scene, User, each_user};
pub use trial::{Talk, descendants, is_alive};
