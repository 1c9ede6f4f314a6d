mod reader;
mod sample;

pub use reader::*;
pub use sample::{sample, scan};
