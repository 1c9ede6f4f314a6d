pub mod failover;
pub mod history;
mod lifecycle;
pub mod retention;

pub use lifecycle::*;
