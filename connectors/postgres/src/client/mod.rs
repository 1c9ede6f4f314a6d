mod connection;
pub mod locks;
mod session;
pub mod sql;

pub use connection::*;
pub use session::*;
