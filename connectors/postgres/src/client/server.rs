//! Where to connect, and as whom.

use std::fmt;

use pipeline_api::{Login, MemoryBudget};

/// A database on a server. It displays as `PostgreSQL at HOST:PORT`.
#[derive(Debug, Clone)]
pub struct Server {
    pub login: Login,
    pub database: String,
    /// The `application_name` of every connection.
    pub application: String,
    /// This limits the size of a row. Only a run has a budget.
    pub budget: Option<MemoryBudget>,
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.login.fmt(f)
    }
}
