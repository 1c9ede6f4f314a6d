pub mod committer;
pub mod file_index;
pub mod resolver;
pub mod state;

pub use committer::*;
