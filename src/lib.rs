//! The `pipeline` command. Its users' interface is the command line and the pipeline file, not this library.

mod checkpoint;
mod cli;
mod config;
mod engine;
mod plan;
mod registry;

#[doc(hidden)]
pub use cli::main;
