//! The connectors that need no server: the `file` source and the `print` sink.

mod file;
mod lines;
mod print;

pub use file::FileConfig;
pub use print::Print;
