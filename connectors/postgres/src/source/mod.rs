mod capture;
pub mod changes;
mod heartbeat;
pub mod inherit;
mod open;
mod reader;
pub mod reread;
mod watch;

pub use open::open;
