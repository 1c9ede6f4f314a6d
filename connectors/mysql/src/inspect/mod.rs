//! Everything that must be true on the server before a run. Each problem comes with the statement that fixes it.
//!
//! `run` puts the checks in order. `server` and `table` each have the checks of one kind of thing.

mod run;
mod server;
mod table;

pub use run::inspect;
pub use table::definition_problems;
