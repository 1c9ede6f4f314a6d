pub mod connection;
pub mod writer;

pub use connection::*;
