//! What the checks of a file and its servers find.

use pipeline_core::{Code, Error, TableId};
use serde::Serialize;

use crate::Warning;

/// A position in the pipeline file, counted from 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Place {
    pub line: u64,
    pub column: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Note,
    Warning,
    Error,
}

/// A finding about a file or the servers that it names. Checks collect these, so that users see all at once.
#[derive(Debug, Clone, Serialize)]
pub struct Problem {
    pub severity: Severity,
    /// Every warning has an id, by which the file can acknowledge it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<Warning>,
    #[serde(flatten)]
    pub place: Option<Place>,
    pub message: String,
    /// The words of the file that it is about, at or after `place`. They are never a secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    /// What to type or run.
    pub fix: Option<String>,
    /// The table for which a rule has it. Many tables may share one rule.
    #[serde(skip)]
    pub table: Option<TableId>,
    /// The one table that it concerns, if its message names that itself.
    #[serde(skip)]
    pub concerns: Option<TableId>,
    /// The code of the [`Error`] that it becomes. Only an error shows it.
    #[serde(skip)]
    pub code: Code,
    /// It is about a right that a run needs and a dry run does not.
    #[serde(skip)]
    pub is_about_writing: bool,
    /// A warning that is an error unless the file acknowledges it.
    #[serde(skip)]
    pub must_be_acknowledged: bool,
}

impl Problem {
    fn new(severity: Severity, message: String) -> Self {
        Self {
            severity,
            id: None,
            place: None,
            message,
            text: None,
            fix: None,
            table: None,
            concerns: None,
            code: Code::InvalidFile,
            is_about_writing: false,
            must_be_acknowledged: false,
        }
    }

    pub fn error(message: impl Into<String>) -> Self {
        Self::new(Severity::Error, message.into())
    }

    pub fn warning(id: Warning, message: impl Into<String>) -> Self {
        Self::error(message).softened(id)
    }

    /// The same finding as a warning.
    pub fn softened(self, id: Warning) -> Self {
        Self { severity: Severity::Warning, id: Some(id), ..self }
    }

    /// A finding about a server or the state needs a code. Without one, it is taken to be about the file.
    pub fn with_code(self, code: Code) -> Self {
        Self { code, ..self }
    }

    /// Says that the other tables could flow without this one.
    pub fn of_table(self, table: &TableId) -> Self {
        Self { concerns: Some(table.clone()), ..self }
    }

    /// The one table that it concerns, if there is one.
    pub fn scope(&self) -> Option<&TableId> {
        self.concerns.as_ref().or(self.table.as_ref())
    }

    pub fn is_transient(&self) -> bool {
        Error::new(self.code, "").is_transient()
    }

    /// Names the words of the file that the problem is about, so that it is shown at their exact place.
    pub fn about(self, text: impl Into<String>) -> Self {
        Self { text: Some(text.into()), ..self }
    }

    pub fn about_writing(self) -> Self {
        Self { is_about_writing: true, ..self }
    }

    pub fn note(message: impl Into<String>) -> Self {
        Self::new(Severity::Note, message.into())
    }

    pub fn at(mut self, place: Place) -> Self {
        self.place = Some(place);
        self
    }

    pub fn fix(mut self, fix: impl Into<String>) -> Self {
        self.fix = Some(fix.into());
        self
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Self { code: error.code(), concerns: error.table().cloned(), ..Self::error(error.to_string()) }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        let table = problem.scope().cloned();
        let mut error = Error::new(problem.code, problem.message);
        if let Some(fix) = problem.fix {
            error = error.with_fix(fix);
        }
        if let Some(table) = &table {
            error = error.of_table(table);
        }
        error
    }
}
