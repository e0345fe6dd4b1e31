//! Events on their way to the user.
//!
//! The guard and the proxy hand each audit record to a [`Recorder`], which drops the ignored ones,
//! keeps a summary, and passes the rest to each [`Log`]. A log folds floods and writes events from a
//! thread of its own.

mod destination;
mod fold;
mod ignore;
mod log;
mod recorder;
pub mod seatbelt;

pub use log::{Log, Scope};
pub use recorder::Recorder;
