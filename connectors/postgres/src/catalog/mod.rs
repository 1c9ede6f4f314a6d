mod discover;
mod table;

pub use discover::*;
pub use table::*;
