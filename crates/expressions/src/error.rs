//! The two ways in which an expression fails: as a whole when it is compiled, and for one row when it is evaluated.

use pipeline_core::LogicalType;
use pipeline_options::{Problem, Warning, Written};

/// How many characters of the offending SQL a message quotes.
const MAX_QUOTED_CHARS: usize = 120;

/// Why a row failed. It is fixed text, since a value in it might be one that the pipeline is there to mask.
pub type Cause = &'static str;

/// An error in an expression, or a warning about it.
#[derive(Debug, Clone, PartialEq)]
pub struct SqlError {
    /// The message quotes nothing of the expression, which may hold a secret.
    message: String,
    offending_sql: Option<String>,
    fix: String,
    warning: Option<Warning>,
}

impl SqlError {
    /// Fails if the source orders this text in another way than byte by byte.
    pub fn check_text_order(comparison: Option<&LogicalType>) -> Result<(), Self> {
        let fix = match comparison {
            Some(LogicalType::Numeric(_)) => {
                "CAST it to a DECIMAL, or give its type one in the source's `type-mapping`"
            }
            Some(LogicalType::Enum(_) | LogicalType::Interval) => {
                "use a number that a CASE or the source computes, or CONCAT(value, '') for the order of its text"
            }
            _ => return Ok(()),
        };
        Err(Self::new("this is delivered as text, which the source orders in another way:", fix))
    }

    /// The offending SQL, once [`Self::about`] has named it, is shown after `message`.
    pub fn new(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { message: message.into(), offending_sql: None, fix: fix.into(), warning: None }
    }

    pub(crate) fn unsupported_form() -> Self {
        Self::new(
            "this form of SQL is not supported:",
            "docs/reference/expressions.md lists the operators and functions",
        )
    }

    pub(crate) fn into_warning(self, id: Warning) -> Self {
        Self { warning: Some(id), ..self }
    }

    pub(crate) fn is_about_flink(&self) -> bool {
        matches!(self.warning, Some(Warning::FlinkFunction | Warning::FlinkLike | Warning::FlinkNull))
    }

    /// Names the offending SQL, unless a smaller part of it has been named already.
    pub fn about(mut self, sql: impl std::fmt::Display) -> Self {
        self.offending_sql.get_or_insert_with(|| sql.to_string().chars().take(MAX_QUOTED_CHARS).collect());
        self
    }

    /// Turns this into a problem of the option `key`. SQL into which a `${...}` was expanded is not quoted.
    pub fn problem(&self, key: &str, written: &Written) -> Problem {
        let mut problem = match &self.offending_sql {
            Some(sql) if !written.is_expanded => {
                Problem::error(format!("{} `{sql}` in `{key}`", self.message)).about(sql)
            }
            _ => Problem::error(format!("{} in `{key}`", self.message.trim_end_matches(':'))),
        };
        if let Some(id) = self.warning {
            problem = problem.softened(id);
        }
        problem.at(written.place).fix(&self.fix)
    }
}
