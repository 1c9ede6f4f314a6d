//! The SQL catalog's connection to a SQLite file.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use pipeline_api::{Code, Error, Result, lock};
use rusqlite::{Connection, ErrorCode, Row, ffi, params_from_iter};

use super::database::{Database, reported};
use crate::error::OrCode;

/// Another program may hold the file's lock for a while. A statement waits this long for it, and recovery then tries
/// again.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

pub struct SqliteDatabase {
    connection: Arc<Mutex<Connection>>,
}

impl SqliteDatabase {
    /// Creates the file if it is missing.
    pub fn open(path: &Path) -> Result<Self> {
        let connection = Connection::open(path).map_err(to_error)?;
        connection.busy_timeout(BUSY_TIMEOUT).map_err(to_error)?;
        Ok(Self { connection: Arc::new(Mutex::new(connection)) })
    }

    /// Runs a statement on a thread that may block.
    async fn run<T: Send + 'static>(
        &self,
        sql: &str,
        parameters: &[String],
        action: fn(&Connection, &str, &[String]) -> rusqlite::Result<T>,
    ) -> Result<T> {
        // SQLite takes `$4` for a name, and numbers names in the order in which they appear. `?4` is the fourth
        // parameter.
        let sql = sql.replace('$', "?");
        let parameters = parameters.to_vec();
        let connection = self.connection.clone();

        let task = tokio::task::spawn_blocking(move || {
            let connection = lock(&connection);
            action(&connection, &sql, &parameters).map_err(|cause| statement_error(&connection, cause))
        });
        task.await.or_code(Code::Internal)?
    }
}

#[async_trait]
impl Database for SqliteDatabase {
    async fn execute(&self, sql: &str, parameters: &[String]) -> Result<u64> {
        self.run(sql, parameters, execute).await
    }

    async fn select(&self, sql: &str, parameters: &[String]) -> Result<Vec<Vec<String>>> {
        self.run(sql, parameters, select).await
    }
}

fn execute(connection: &Connection, sql: &str, parameters: &[String]) -> rusqlite::Result<u64> {
    Ok(connection.execute(sql, params_from_iter(parameters))? as u64)
}

fn select(connection: &Connection, sql: &str, parameters: &[String]) -> rusqlite::Result<Vec<Vec<String>>> {
    let mut statement = connection.prepare(sql)?;
    let columns = statement.column_count();
    let read_row = |row: &Row| (0..columns).map(|column| row.get(column)).collect();
    statement.query_map(params_from_iter(parameters), read_row)?.collect()
}

/// SQLite has no result code of its own for a missing table, so its schema is asked whether that is the cause.
fn statement_error(connection: &Connection, cause: rusqlite::Error) -> Error {
    let error = to_error(cause);
    if error.code() != Code::ServerRefused {
        return error;
    }

    let query = "SELECT count(*) FROM sqlite_master WHERE name = 'iceberg_tables' COLLATE NOCASE";
    match connection.query_row(query, [], |row| row.get::<_, i64>(0)) {
        Ok(0) => Error::new(Code::NotFound, error.message()),
        _ => error,
    }
}

fn to_error(cause: rusqlite::Error) -> Error {
    match cause {
        rusqlite::Error::SqliteFailure(failure, Some(message)) => reported_failure(failure, &message),
        rusqlite::Error::SqliteFailure(failure, None) => reported_failure(failure, &failure.to_string()),
        rusqlite::Error::SqlInputError { error, msg, .. } => reported_failure(error, &msg),
        other => Error::new(Code::BadReply, other.to_string()),
    }
}

fn reported_failure(failure: ffi::Error, message: &str) -> Error {
    let code = match failure.code {
        ErrorCode::DatabaseBusy => Code::Busy,
        ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase => Code::DestinationDamaged,
        ErrorCode::Unknown | ErrorCode::ConstraintViolation => Code::ServerRefused,
        _ => Code::Io,
    };
    reported(code, format!("(code: {}) {message}", failure.extended_code))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_missing_table_is_told_by_its_code_and_parameters_by_their_numbers() {
        let folder = tempfile::tempdir().unwrap();
        let database = SqliteDatabase::open(&folder.path().join("catalog.db")).unwrap();

        let error = database.select("SELECT * FROM iceberg_tables", &[]).await.unwrap_err();
        assert_eq!(error.code(), Code::NotFound);

        let rows = database.select("SELECT $2, $1, $2", &["a".to_owned(), "b".to_owned()]).await.unwrap();
        assert_eq!(rows, [["b", "a", "b"]]);
    }
}
