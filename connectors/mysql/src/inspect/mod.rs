//! Everything that must be true on the server before a run. Each problem comes with the statement that fixes it.
//!
//! `run` puts the checks in order. `server` and `table` each have the checks of one kind of thing. `setup` makes
//! one script of the fixes.

mod run;
mod server;
mod setup;
mod table;

pub use run::inspect;
pub use setup::setup_script;
pub use table::definition_problems;
