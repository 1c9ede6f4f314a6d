//! The `pipeline` command. Its users' interface is the command line and the pipeline file, not this library.

mod cli;
mod export;
mod fixture;
mod registry;

#[doc(hidden)]
pub use cli::main;
