//! Turns the problems that a run's checks find into its log and its outcome.

use pipeline_api::{Error, Problem, Result};

/// The start of the message of an error that stands for the problems which have been reported.
pub const CANNOT_GO_ON: &str = "the run cannot go on: ";

/// Shows problems to the user.
pub type Reporter = dyn Fn(Vec<Problem>) + Send + Sync;

/// Reports the problems, and fails if one is an error. Errors that may all pass are retried instead of reported.
pub fn stop_at_errors(problems: Vec<Problem>, report: &Reporter) -> Result<()> {
    let errors: Vec<&Problem> = problems.iter().filter(|problem| problem.is_error()).collect();
    let Some(&first) = errors.first() else {
        report(problems);
        return Ok(());
    };
    let Some(lasting) = errors.iter().find(|error| !error.is_transient()) else {
        return Err(first.clone().into());
    };

    // `status` shows only this error, so it repeats a cause.
    let mut message = format!("{CANNOT_GO_ON}{}", first.message);
    if errors.len() > 1 {
        message += &format!("; and {} more in the log", errors.len() - 1);
    }
    let mut error = Error::new(lasting.code, message);
    if let Some(table) = first.scope().filter(|_| errors.iter().all(|error| error.scope().is_some())) {
        error = error.of_table(table);
    }
    report(problems);
    Err(error)
}
