//! Iceberg's SQL catalog, on SQLite or PostgreSQL.
//!
//! - `tables` has the catalog's statements, which are the same for both databases.
//! - `database` is what those statements need of a database. `sqlite` and `postgres` give that.
//! - `postgres_url` reads a JDBC URL, and `postgres_settings` completes it from the environment and the password file.
//! - `postgres_tls` sets up TLS as `sslmode` asks.
//! - `version_hint` lets readers open a local table without the catalog.

mod database;
mod postgres;
mod postgres_settings;
mod postgres_tls;
mod postgres_url;
mod sqlite;
mod tables;
mod version_hint;

pub use database::Database;
pub use postgres::PostgresDatabase;
pub use postgres_url::{JdbcLogin, PostgresUrl};
pub use sqlite::SqliteDatabase;
pub use tables::{SqlCatalog, WhenMissing};
