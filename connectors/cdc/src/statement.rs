//! SQL on its way to the server, with how it appears in the debug log.
//!
//! No row value may reach the log. Bound parameters are never logged, and SQL that has values in its text must be
//! [redacted](Statement::redacted).

/// Plain text converts to a statement that `-v` shows as it is.
pub struct Statement {
    sql: String,
    /// What the log shows in place of `sql`.
    redacted: Option<String>,
    is_frequent: bool,
}

impl Statement {
    /// A statement that is sent for each poll or range, so that only `-vv` shows it.
    pub fn frequent(sql: impl Into<String>) -> Self {
        Self { sql: sql.into(), redacted: None, is_frequent: true }
    }

    /// A frequent statement with row values in its text. The log has `shown` in its place.
    pub fn redacted(sql: String, shown: String) -> Self {
        Self { sql, redacted: Some(shown), is_frequent: true }
    }

    /// Adds SQL that holds no row value.
    pub fn followed_by(mut self, suffix: &str) -> Self {
        self.sql.push_str(suffix);
        if let Some(redacted) = &mut self.redacted {
            redacted.push_str(suffix);
        }
        self
    }

    /// The text that the log may have.
    pub fn shown(&self) -> &str {
        self.redacted.as_ref().unwrap_or(&self.sql)
    }

    pub fn is_frequent(&self) -> bool {
        self.is_frequent
    }

    pub fn into_sql(self) -> String {
        self.sql
    }
}

impl From<String> for Statement {
    fn from(sql: String) -> Self {
        Self { sql, redacted: None, is_frequent: false }
    }
}

impl From<&str> for Statement {
    fn from(sql: &str) -> Self {
        sql.to_owned().into()
    }
}
