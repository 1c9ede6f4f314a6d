//! Everything that must be true on the server before a run. Each problem comes with the statement that fixes it.
//!
//! `run` puts the checks in order. `server`, `retention` and `table` each have the checks of one kind of thing.
//! `hosting` words a fix for the service that runs the server, and `setup` makes one script of the fixes.

mod hosting;
mod retention;
mod run;
mod server;
mod setup;
mod table;

pub use run::inspect;
pub use setup::setup_script;
pub use table::definition_problems;
