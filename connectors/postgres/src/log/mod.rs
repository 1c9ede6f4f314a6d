pub mod pgoutput;
mod replication;

pub use replication::*;
