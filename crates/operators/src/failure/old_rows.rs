//! The errors for an update or a delete whose old row cannot be taken out.

use pipeline_api::RowError;

pub fn missing_old_row(row: usize) -> RowError {
    let cause = "the change does not hold its whole old row";
    let fix = "on PostgreSQL, give the table REPLICA IDENTITY FULL, then use `pipeline resnapshot FILE --skip-log`";
    RowError { row, column: None, cause: cause.to_owned(), fix: Some(fix.to_owned()) }
}

/// For a row that is known by a value such as `NOW()`.
pub fn unstable_old_row(row: usize) -> RowError {
    let cause = "the change cannot find its old row, which is known by a value that differs in each change";
    let fix = "identify, group and aggregate rows only by what they hold";
    RowError { row, column: None, cause: cause.to_owned(), fix: Some(fix.to_owned()) }
}
