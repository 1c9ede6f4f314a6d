//! The connectors that need no server: the `file` source in `file`, and the `print` and `blackhole` sinks in `print`.

mod file;
mod print;

pub use file::FileConfig;
pub use print::Print;
