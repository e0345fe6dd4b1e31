//! What our processes say to each other and to their clients, and what they write down.

pub mod cluster;
pub mod control;
pub mod events;
pub mod json;
pub mod relay;
