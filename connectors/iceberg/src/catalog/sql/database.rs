//! What the SQL catalog needs of a database.

use std::fmt;

use async_trait::async_trait;
use pipeline_api::{Code, Error, Result};

/// One connection, on which each statement is a transaction of its own. Several tasks may call it, and take turns.
///
/// A statement names its parameters `$1`, `$2` and so on, in any order. Parameters and results are all text. A
/// statement about a table that does not exist fails with [`Code::NotFound`]. The caller may drop a call before it has
/// ended, and then does not know whether the statement took effect.
#[async_trait]
pub trait Database: Send + Sync {
    /// Returns how many rows the statement has changed.
    async fn execute(&self, sql: &str, parameters: &[String]) -> Result<u64>;

    /// Returns the columns of each row.
    async fn select(&self, sql: &str, parameters: &[String]) -> Result<Vec<Vec<String>>>;
}

/// The error for a failure that the database itself has reported.
pub fn reported(code: Code, message: impl fmt::Display) -> Error {
    Error::new(code, format!("error returned from database: {message}"))
}
