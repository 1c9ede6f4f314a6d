//! Connections to the server, and helpers for SQL.
//!
//! There are two clients. A [`Session`] is tokio-postgres, for catalog queries. A [`Connection`] is a small blocking
//! client of our own, for replication and for reading rows.
//!
//! - `server` says where to connect, and `settings` what every connection sets.
//! - `session` is the first client. `connection` is the second, with `transport` and `wire` beneath it.
//! - `tls` configures OpenSSL for both.
//! - `statement` logs what is sent, and `sqlstate` gives a code to each error that comes back.
//! - `sql` quotes names and values, and `locks` tells who blocks whom.

mod connection;
pub mod locks;
mod server;
mod session;
mod settings;
pub mod sql;
pub mod sqlstate;
mod statement;
mod tls;
mod transport;
pub mod wire;

pub use connection::{Connection, blocking};
pub use server::Server;
pub use session::Session;
pub use settings::Encoding;
pub use statement::Statement;
pub use transport::{DisconnectGuard, Mode};
