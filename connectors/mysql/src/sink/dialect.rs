//! The `sink` block with `type: mysql`, and the SQL in which MySQL differs from other databases.

use std::sync::Arc;

use async_trait::async_trait;
use pipeline_api::{Column, KeyHelp, Login, Options, Result};
use pipeline_sql::{Connection, Dialect, KeyShare, SqlSinkConfig, SqlType, Values};

use super::connection::SinkConnection;
use super::types;
use crate::client::sql;

const HELP: KeyHelp = &[("port", "The server's port. The default is 3306.")];
const MAX_NAME_CHARACTERS: usize = 64;

struct Mysql {
    login: Login,
}

/// Reads the block, and reports its problems to `options`.
pub fn read_sink(options: &mut Options, pipeline: &str) -> SqlSinkConfig {
    options.explain(HELP);
    let mut login = Login::read(options, "MySQL", 3306);
    pipeline_iam::rds::read(options, &mut login);
    options.refuse_with(&["database"], "remove it: a table's id names its database, and a `route` gives it another id");
    SqlSinkConfig::read(options, pipeline, Arc::new(Mysql { login }))
}

pub fn typed_literal(text: &str, ty: &SqlType) -> String {
    match ty.values {
        Values::Bits(_) => u64::from_str_radix(text, 2).unwrap_or_default().to_string(),
        _ => sql::literal(text),
    }
}

#[async_trait]
impl Dialect for Mysql {
    fn server(&self) -> String {
        self.login.to_string()
    }

    fn server_and_database(&self) -> String {
        self.server()
    }

    /// A server may move, and its marker then tells whether it is the same.
    fn destination(&self) -> String {
        "MySQL".to_owned()
    }

    async fn connect(&self) -> Result<Box<dyn Connection>> {
        Ok(Box::new(SinkConnection::open(&self.login).await?))
    }

    fn default_schema(&self) -> Option<&'static str> {
        None
    }

    fn check_name(&self, name: &str) -> Option<&'static str> {
        if name.chars().count() > MAX_NAME_CHARACTERS {
            Some("has more than 64 characters")
        } else if name.is_empty() || name.ends_with(' ') {
            Some("is empty or ends in a space")
        } else if name.contains(|character: char| character == '\0' || character.len_utf8() > 3) {
            Some("has a NUL character, or one such as an emoji")
        } else {
            None
        }
    }

    /// The names of columns always do, and those of tables on some systems.
    fn ignores_case(&self) -> bool {
        true
    }

    fn nearest_type(&self, column: &Column, key: KeyShare) -> SqlType {
        types::nearest(column, key)
    }

    fn long_text(&self) -> &'static str {
        types::LONG_TEXT
    }

    fn identifier(&self, name: &str) -> String {
        sql::identifier(name)
    }

    fn literal(&self, text: &str) -> String {
        sql::literal(text)
    }

    fn typed_literal(&self, text: &str, ty: &SqlType) -> String {
        typed_literal(text, ty)
    }

    /// An assignment converts by itself.
    fn cast(&self, expression: &str, _: &Values, _: &str) -> String {
        expression.to_owned()
    }

    fn exact(&self, expression: &str) -> String {
        format!("CAST(CONVERT({expression} USING utf8mb4) AS BINARY)")
    }

    fn fingerprint(&self, values: &[(String, &Values)]) -> String {
        let digest = |(value, values): &(String, &Values)| match values {
            // As text, a FLOAT has only six digits.
            Values::Float { .. } => format!("IFNULL(SHA2({value} + 0e0, 256), '')"),
            _ => format!("IFNULL(SHA2({value}, 256), '')"),
        };
        format!("UNHEX(SHA2(CONCAT_WS(',', {}), 256))", sql::list(values.iter().map(digest).chain(["''".to_owned()])))
    }

    fn equal_or_null(&self, left: &str, right: &str) -> String {
        format!("{left} <=> {right}")
    }

    /// No query shows when InnoDB has written a row.
    fn row_version(&self) -> &'static str {
        "0"
    }

    /// The planner knows little of a stage, and must not read the whole target instead.
    fn update_join(&self, table: &str, assignments: &[(String, String)], others: &str, condition: &str) -> String {
        let assignments = sql::list(assignments.iter().map(|(name, value)| format!("t.{name} = {value}")));
        format!("UPDATE {others} STRAIGHT_JOIN {table} t SET {assignments} WHERE {condition}")
    }

    fn delete_join(&self, table: &str, others: &str, condition: &str) -> String {
        format!("DELETE t FROM {others} STRAIGHT_JOIN {table} t WHERE {condition}")
    }

    fn identity_override(&self) -> &'static str {
        ""
    }

    fn differs(&self, _: &[String], _: &[String]) -> Option<String> {
        None
    }
}
