//! Settings → policy → OCI spec or Seatbelt profile. No kernel interface is used here, so the
//! crate builds and is tested anywhere.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

pub mod oci;
pub mod policy;
pub mod seatbelt;
pub mod settings;
