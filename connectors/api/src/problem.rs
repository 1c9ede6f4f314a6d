use serde::Serialize;

use crate::Error;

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
    #[serde(flatten)]
    pub place: Option<Place>,
    pub message: String,
    /// What to type or run.
    pub fix: Option<String>,
    /// Whether it may pass by itself, as when a server is restarting.
    #[serde(skip)]
    pub transient: bool,
}

impl Problem {
    fn new(severity: Severity, message: String) -> Self {
        Self { severity, place: None, message, fix: None, transient: false }
    }

    pub fn error(message: impl Into<String>) -> Self {
        Self::new(Severity::Error, message.into())
    }

    pub fn warning(message: impl Into<String>) -> Self {
        Self::new(Severity::Warning, message.into())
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
        Self { transient: error.is_transient(), ..Self::error(error.to_string()) }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        let fix = problem.fix.map(|fix| format!("\n  fix: {fix}")).unwrap_or_default();
        let message = problem.message + &fix;
        if problem.transient { Error::transient(message) } else { Error::fatal(message) }
    }
}

/// The candidate that `word` is most likely a misspelling of.
pub fn closest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let likeness = |candidate: &str| {
        let candidate = candidate.to_lowercase();
        // `host` for `hostname`, or `warehouse` for `catalog.properties.warehouse`.
        let is_part = word.len() >= 4 && (candidate.starts_with(&word) || candidate.ends_with(&word));
        strsim::normalized_damerau_levenshtein(&word, &candidate).max(if is_part { 0.7 } else { 0.0 })
    };
    candidates
        .into_iter()
        .map(|candidate| (likeness(candidate), candidate))
        .filter(|(likeness, _)| *likeness >= 0.6)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}
