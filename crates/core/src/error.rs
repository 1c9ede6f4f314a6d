//! Failures at run time, and the one place that decides what the pipeline does about each.

use std::fmt;

use crate::{Code, TableId, with_code};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure at run time. Its message says what happened and where, and its fix says what to do.
#[derive(Debug, Clone)]
pub struct Error {
    code: Code,
    scope: Scope,
    message: String,
    fix: Option<String>,
}

/// How much of the pipeline an error affects.
#[derive(Debug, Clone, PartialEq)]
pub enum Scope {
    /// One row of this table.
    Row(TableId),
    /// This table alone: its schema, its grants, or its table or topic in a sink.
    Table(TableId),
    /// The state of the window or the join with this name.
    State(TableId),
    /// The sink with this key.
    Sink(String),
    Source,
    Pipeline,
}

/// What the pipeline does about an error.
#[derive(Debug, Clone, PartialEq)]
pub enum Response {
    /// The error may pass by itself. The run waits, and recovers from its last checkpoint.
    Retry,
    /// The error would come back on every try, but only for this table.
    Pause(TableId),
    /// The error is gone if this window or join starts afresh. Otherwise it is an error of that table.
    Renew(TableId),
    /// The error would come back on every try, and nothing can go on beside it.
    Stop,
}

impl Error {
    /// An error of the whole pipeline, until one of the `of_` methods narrows its scope.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, scope: Scope::Pipeline, message: message.into(), fix: None }
    }

    /// A failed operation on a local file.
    pub fn io(action: &str, path: &std::path::Path, cause: impl fmt::Display) -> Self {
        Self::new(Code::Io, format!("cannot {action} {}: {cause}", path.display()))
    }

    /// Adds what the user should type or run. It is shown on a line of its own, after `fix:`.
    pub fn with_fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    /// Puts the place where it happened before the message.
    pub fn within(mut self, place: impl fmt::Display) -> Self {
        self.message = format!("{place}: {}", self.message);
        self
    }

    pub fn of_row(self, table: &TableId) -> Self {
        self.narrowed_to(Scope::Row(table.clone()))
    }

    pub fn of_table(self, table: &TableId) -> Self {
        self.narrowed_to(Scope::Table(table.clone()))
    }

    pub fn of_state(self, operator: &TableId) -> Self {
        self.narrowed_to(Scope::State(operator.clone()))
    }

    pub fn of_sink(self, key: &str) -> Self {
        self.narrowed_to(Scope::Sink(key.to_owned()))
    }

    /// For a task that has panicked or been cancelled.
    pub fn task_failed(cause: impl fmt::Display) -> Self {
        Self::new(Code::Internal, format!("a task failed: {cause}"))
    }

    pub fn of_source(self) -> Self {
        self.narrowed_to(Scope::Source)
    }

    /// The first scope that is given stays, since the code nearest to the failure knows best.
    fn narrowed_to(self, scope: Scope) -> Self {
        if self.scope == Scope::Pipeline { Self { scope, ..self } } else { self }
    }

    /// The one table that it is of, if there is one.
    pub fn table(&self) -> Option<&TableId> {
        if let Scope::Row(id) | Scope::Table(id) = &self.scope { Some(id) } else { None }
    }

    /// The same error, if its table is known by another id.
    pub fn with_table(mut self, other_id: impl FnOnce(&TableId) -> TableId) -> Self {
        if let Scope::Row(id) | Scope::Table(id) = &mut self.scope {
            *id = other_id(id);
        }
        self
    }

    pub fn code(&self) -> Code {
        self.code
    }

    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    /// What happened and where, without the fix.
    pub fn message(&self) -> &str {
        &self.message
    }

    pub fn fix(&self) -> Option<&str> {
        self.fix.as_deref()
    }

    /// The whole text, with the code at the end of its first line. This is how users are shown an error.
    pub fn report(&self) -> String {
        with_code(&self.to_string(), self.code)
    }

    /// Decides between retry, pause and stop. Only the codes listed here are ever retried.
    pub fn response(&self) -> Response {
        match (self.code, &self.scope) {
            (Code::Unreachable | Code::Busy | Code::Conflict | Code::OutcomeUnknown, _) => Response::Retry,
            // These put the state or the process in doubt, whichever table met them first.
            (Code::Fenced | Code::StateDamaged | Code::Io | Code::Internal, _) => Response::Stop,
            (_, Scope::Row(table) | Scope::Table(table)) => Response::Pause(table.clone()),
            (_, Scope::State(operator)) => Response::Renew(operator.clone()),
            (_, Scope::Sink(_) | Scope::Source | Scope::Pipeline) => Response::Stop,
        }
    }

    pub fn is_transient(&self) -> bool {
        self.response() == Response::Retry
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        match &self.fix {
            Some(fix) => write!(f, "\n  fix: {fix}"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Error {}

impl From<arrow_schema::ArrowError> for Error {
    fn from(error: arrow_schema::ArrowError) -> Self {
        Self::new(Code::Internal, error.to_string())
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::new(Code::StateDamaged, format!("stored state is not in a form that this release knows: {error}"))
    }
}

/// The innermost cause, since those around it may hold a URL with a secret.
pub fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// The first error of type `E` among `error` and its causes. An [`std::io::Error`] counts as the error that it wraps.
pub fn find_cause<'a, E: std::error::Error + 'static>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a E> {
    let wrapped = error.downcast_ref::<std::io::Error>().and_then(std::io::Error::get_ref);
    match (error.downcast_ref::<E>(), wrapped) {
        (Some(found), _) => Some(found),
        (None, Some(wrapped)) => find_cause(wrapped),
        (None, None) => find_cause(error.source()?),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_code_and_the_scope_decide_the_response() {
        let table = TableId::new(["public", "orders"]);
        let response = |code| Error::new(code, "").of_table(&table).of_sink("kafka").response();
        assert_eq!(response(Code::Busy), Response::Retry);
        assert_eq!(response(Code::PermissionDenied), Response::Pause(table.clone()));
        assert_eq!(response(Code::Fenced), Response::Stop);
        assert_eq!(Error::new(Code::PermissionDenied, "").of_source().response(), Response::Stop);
    }
}
