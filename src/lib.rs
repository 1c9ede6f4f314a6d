//! The `pipeline` command. Its users' interface is the command line and the pipeline file, not this library.

mod check;
mod checkpoint;
mod cli;
mod config;
mod engine;
mod export;
mod fixture;
mod flow;
mod location;
mod monitor;
mod plan;
mod registry;
mod shard;
mod transform;
mod verify;
mod window;

#[doc(hidden)]
pub use cli::main;
