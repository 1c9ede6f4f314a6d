//! The connectors that need no server: the `file` source and the `print` sink, each in the module of its name.

mod file;
mod print;

pub use file::FileConfig;
pub use print::Print;
