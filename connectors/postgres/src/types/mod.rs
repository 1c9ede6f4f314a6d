pub mod decode;
mod definitions;
pub mod encoding;

pub use definitions::*;
