//! The `sink` block with `type: postgres`, and the SQL in which PostgreSQL differs from other databases.

use std::sync::Arc;

use async_trait::async_trait;
use pipeline_api::{Column, KeyHelp, Login, Options, Result};
use pipeline_sql::{Connection, Dialect, KeyShare, SqlSinkConfig, SqlType, Values};

use super::connection::SinkConnection;
use super::types;
use crate::client::{Server, sql};
use crate::config::MAX_NAME_BYTES;

const HELP: KeyHelp = &[
    ("port", "The server's port. The default is 5432."),
    ("database", "The database to write to. It must exist. A table's id gives its schema and its name there."),
];

struct Postgres {
    server: Server,
}

/// Reads the block, and reports its problems to `options`.
pub fn read_sink(options: &mut Options, pipeline: &str) -> SqlSinkConfig {
    options.explain(HELP);
    let mut login = Login::read(options, "PostgreSQL", 5432);
    pipeline_iam::rds::read(options, &mut login);
    let database = options.require("database", "reports").text("database").unwrap_or_default();
    let server = Server { login, database, application: format!("pipeline {pipeline} sink"), budget: None };
    SqlSinkConfig::read(options, pipeline, Arc::new(Postgres { server }))
}

pub fn literal(text: &str) -> String {
    format!("convert_from('\\x{}'::bytea, 'UTF8')", hex::encode(text))
}

pub fn typed_literal(text: &str, ty: &SqlType) -> String {
    format!("{}::{}", literal(text), ty.base)
}

pub fn cast(expression: &str, from: &Values, to: &str) -> String {
    // Every type that takes a boolean takes it as a number.
    let number = if *from == Values::Boolean && !to.starts_with(['t', 'c']) { "::int" } else { "" };
    format!("{expression}{number}::text::{to}")
}

#[async_trait]
impl Dialect for Postgres {
    fn server(&self) -> String {
        self.server.to_string()
    }

    fn server_and_database(&self) -> String {
        format!("database {} of {}", self.server.database, self.server)
    }

    /// A server may move, and its marker then tells whether it is the same.
    fn destination(&self) -> String {
        "PostgreSQL".to_owned()
    }

    async fn connect(&self) -> Result<Box<dyn Connection>> {
        Ok(Box::new(SinkConnection::open(&self.server).await?))
    }

    fn default_schema(&self) -> Option<&'static str> {
        Some("public")
    }

    fn check_name(&self, name: &str) -> Option<&'static str> {
        if name.len() > MAX_NAME_BYTES {
            Some("has more than 63 bytes")
        } else if name.is_empty() || name.contains('\0') {
            Some("is empty or has a NUL character")
        } else {
            None
        }
    }

    fn ignores_case(&self) -> bool {
        false
    }

    fn nearest_type(&self, column: &Column, _: KeyShare) -> SqlType {
        types::nearest(&column.ty, column.hint.0.as_deref())
    }

    fn long_text(&self) -> &'static str {
        "text"
    }

    fn identifier(&self, name: &str) -> String {
        sql::identifier(name)
    }

    fn literal(&self, text: &str) -> String {
        literal(text)
    }

    fn typed_literal(&self, text: &str, ty: &SqlType) -> String {
        typed_literal(text, ty)
    }

    fn cast(&self, expression: &str, from: &Values, to: &str) -> String {
        cast(expression, from, to)
    }

    fn exact(&self, expression: &str) -> String {
        format!("({expression}::text COLLATE \"C\")")
    }

    fn fingerprint(&self, values: &[(String, &Values)]) -> String {
        format!("sha256(convert_to(ROW({})::text, 'UTF8'))", sql::list(values.iter().map(|(value, _)| value)))
    }

    fn equal_or_null(&self, left: &str, right: &str) -> String {
        format!("({left} = {right} OR ({left} IS NULL AND {right} IS NULL))")
    }

    fn row_version(&self) -> &'static str {
        "t.xmin"
    }

    fn update_join(&self, table: &str, assignments: &[(String, String)], others: &str, condition: &str) -> String {
        let assignments = sql::list(assignments.iter().map(|(name, value)| format!("{name} = {value}")));
        format!("UPDATE {table} t SET {assignments} FROM {others} WHERE {condition}")
    }

    fn delete_join(&self, table: &str, others: &str, condition: &str) -> String {
        format!("DELETE FROM {table} t USING {others} WHERE {condition}")
    }

    fn identity_override(&self) -> &'static str {
        "OVERRIDING SYSTEM VALUE"
    }

    fn differs(&self, old: &[String], new: &[String]) -> Option<String> {
        let [old, new] = [old, new].map(|values| self.exact(&format!("ROW({})", sql::list(values))));
        Some(format!("{old} <> {new}"))
    }
}
