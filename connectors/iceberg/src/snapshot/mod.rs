pub mod deletes;
pub mod listing;
pub mod writer;

pub use writer::*;
