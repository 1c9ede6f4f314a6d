//! Logs the statements that are sent. That is done in this crate, so that `RUST_LOG` selects them by its name.

pub use pipeline_cdc::Statement;

/// Logs the statement, and returns the SQL to send.
pub(super) fn logged_sql(statement: Statement) -> String {
    if statement.is_frequent() {
        tracing::trace!("sending {}", statement.shown());
    } else {
        tracing::debug!("sending {}", statement.shown());
    }
    statement.into_sql()
}
