use std::fmt;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure at run time. Its message says what happened, where, and what to do.
#[derive(Debug, Clone)]
pub struct Error {
    message: String,
    transient: bool,
}

impl Error {
    /// A failure that would come back on every retry, so the run stops.
    pub fn fatal(message: impl Into<String>) -> Self {
        Self { message: message.into(), transient: false }
    }

    /// A failure that may pass, such as a lost connection. The run recovers from its last checkpoint.
    pub fn transient(message: impl Into<String>) -> Self {
        Self { message: message.into(), transient: true }
    }

    /// A failed operation on a local file.
    pub fn io(action: &str, path: &std::path::Path, cause: impl fmt::Display) -> Self {
        Self::fatal(format!("cannot {action} {}: {cause}", path.display()))
    }

    pub fn is_transient(&self) -> bool {
        self.transient
    }

    /// Says where it happened.
    pub fn within(mut self, place: impl fmt::Display) -> Self {
        self.message = format!("{place}: {}", self.message);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<arrow_schema::ArrowError> for Error {
    fn from(error: arrow_schema::ArrowError) -> Self {
        Self::fatal(error.to_string())
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::fatal(format!("stored state is not in a form that this release knows: {error}"))
    }
}

/// The innermost cause, since those around it may hold a URL with a secret.
pub fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
