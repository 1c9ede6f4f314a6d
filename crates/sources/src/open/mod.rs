//! A list of sources that is open.

mod folders;
mod list;
mod member;
mod relay;
mod resnapshot;
mod stand_in;
mod turns;

pub use folders::is_folder_of_source;
pub use list::OpenSources;
pub use relay::{Relay, Translation};
pub use stand_in::passing_error;
