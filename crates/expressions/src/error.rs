use pipeline_options::{Problem, Warning, Written};

const LONGEST_TEXT: usize = 120;

/// What is wrong with an expression, or worth a warning.
#[derive(Debug, Clone, PartialEq)]
pub struct SqlError {
    /// It quotes nothing of the expression, which may hold a secret.
    message: String,
    text: Option<String>,
    fix: String,
    warning: Option<Warning>,
}

impl SqlError {
    /// The offending text is shown after `message`.
    pub fn new(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { message: message.into(), text: None, fix: fix.into(), warning: None }
    }

    pub(crate) fn warning(self, id: Warning) -> Self {
        Self { warning: Some(id), ..self }
    }

    /// Names the offending text, unless a smaller part has been named.
    pub fn about(mut self, text: impl std::fmt::Display) -> Self {
        self.text.get_or_insert_with(|| format!("{:.LONGEST_TEXT$}", text.to_string()));
        self
    }

    /// As a problem of the option `key`.
    pub fn problem(&self, key: &str, written: &Written) -> Problem {
        let text = self.text.as_ref().filter(|_| !written.is_expanded);
        let mut problem = match text {
            Some(text) => Problem::error(format!("{} `{text}` in `{key}`", self.message)).about(text),
            None => Problem::error(format!("{} in `{key}`", self.message.trim_end_matches(':'))),
        };
        if let Some(id) = self.warning {
            problem = problem.softened(id);
        }
        problem.at(written.place).fix(&self.fix)
    }
}
