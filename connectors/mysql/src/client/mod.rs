//! Sessions on the server, and helpers for SQL.
//!
//! - `session` sends every statement. `connection` opens the driver's connection beneath it, and `tls` encrypts that.
//! - `statement` logs what is sent, and `errors` gives a code to each error that comes back.
//! - `sql` quotes names and values.
//! - `status` asks where the binlog ends and which files it has, and `variables` reads the server's settings.

mod connection;
pub mod errors;
mod session;
pub mod sql;
mod statement;
mod status;
mod tls;
mod variables;

pub use session::{Product, Session};
pub use statement::Statement;
pub use status::{Head, ListedFile};
pub use variables::Variables;
