//! Logs the statements that are sent. That is done in this crate, so that `RUST_LOG` selects them by its name.

pub use pipeline_cdc::Statement;

/// Logs the statement, and returns the SQL to send.
pub(super) fn logged_sql(statement: Statement) -> String {
    if statement.is_frequent() {
        tracing::trace!("sending {}", on_one_line(statement.shown()));
    } else {
        tracing::debug!("sending {}", on_one_line(statement.shown()));
    }
    statement.into_sql()
}

fn on_one_line(sql: &str) -> String {
    sql.split_whitespace().collect::<Vec<_>>().join(" ")
}
