//! What each database must tell and do. The statements that all of them understand are in [`crate::statements`].

use std::collections::BTreeMap;

use async_trait::async_trait;
use pipeline_api::{Code, Column, Error, NativeType, Problem, Result, Visitor};

use crate::target::{Alteration, NewColumn, NewTable, TableName, Target};
use crate::types::{SqlType, Values};

/// Each value is the server's text, with bytes as `\x` and their digits in hex.
pub type Row = Vec<Option<String>>;

pub type Outcome<T> = std::result::Result<T, Failure>;

/// After any of these, the transaction can go on only from a savepoint.
#[derive(Debug)]
pub enum Failure {
    /// A unique key or a foreign key stands in the way. Another order of the changes may get past it.
    Conflict(String),
    /// The server refuses a row for its own values.
    BadRow(String),
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Conflict(cause) | Failure::BadRow(cause) => Error::new(Code::ServerRefused, cause),
            Failure::Other(error) => error,
        }
    }
}

/// A column's part in the key, for a database that limits the length of a key.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum KeyShare {
    None,
    /// The key has this many columns whose values differ in length.
    OneOf(usize),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum StageLife {
    /// The stage ends with its connection. A statement may name it only once.
    Session,
    Durable,
}

/// Something that the sink's user must be allowed to do.
#[derive(Debug, Clone, PartialEq)]
pub enum Right {
    /// To create this table, and its schema if that is missing.
    Create(TableName),
    /// To read, insert, update and delete its rows, and to move its sequences.
    Write(TableName),
    /// To create a stage of [`StageLife::Session`] in this schema.
    Temporary(String),
}

/// One database, as a `sink` block names it. Its methods that return SQL splice in no name and no value as plain text.
#[async_trait]
pub trait Dialect: Send + Sync {
    /// The server in words, such as `PostgreSQL at reports:5432`.
    fn server(&self) -> String;

    /// The same, with the database if a session can write to only one.
    fn server_and_database(&self) -> String;

    /// See [`pipeline_api::SinkConfig::destination`].
    fn destination(&self) -> String;

    /// The session's time zone is UTC. It changes nothing that does not fit, as far as a setting can see to that.
    async fn connect(&self) -> Result<Box<dyn Connection>>;

    /// The schema of a table whose id has only one part.
    fn default_schema(&self) -> Option<&'static str>;

    /// Why the database cannot have a schema, a table or a column of this name, if that is so.
    fn check_name(&self, name: &str) -> Option<&'static str>;

    /// Whether names that differ only in letter case may be one name.
    fn ignores_case(&self) -> bool;

    /// The type for a column that has no [native type](pipeline_api::SinkTable::native_types) here.
    fn nearest_type(&self, column: &Column, key: KeyShare) -> SqlType;

    /// A type for text of any length.
    fn long_text(&self) -> &'static str;

    fn identifier(&self, name: &str) -> String;

    /// An expression of a text type that has this value.
    fn literal(&self, text: &str) -> String;

    /// An expression with the value that has this text in a [line](crate::cells).
    fn typed_literal(&self, text: &str, ty: &SqlType) -> String;

    /// Converts a value as its text would be read.
    fn cast(&self, expression: &str, from: &Values, to: &str) -> String;

    /// An expression that is equal for two values only if they have the same text.
    fn exact(&self, expression: &str) -> String;

    /// An expression that is equal for two rows only if all these values have the same text. It is never NULL.
    fn fingerprint(&self, values: &[(String, &Values)]) -> String;

    /// A comparison that is also true for two NULLs, and that can use an index.
    fn equal_or_null(&self, left: &str, right: &str) -> String;

    /// An expression over `t` that changes whenever the row is written.
    fn row_version(&self) -> &'static str;

    /// Each assignment is a quoted column of `table`, which is called `t`, with its new value.
    fn update_join(&self, table: &str, assignments: &[(String, String)], others: &str, condition: &str) -> String;

    /// Deletes from `table`, which is called `t`.
    fn delete_join(&self, table: &str, others: &str, condition: &str) -> String;

    /// What stands between an INSERT's columns and its query, for it to give identity columns their values.
    fn identity_override(&self) -> &'static str;

    /// A condition under which an update is needed, given the old and the new values. It is `None` if the server spares
    /// itself a needless update.
    fn differs(&self, old: &[String], new: &[String]) -> Option<String>;

    fn table(&self, name: &TableName) -> String {
        format!("{}.{}", self.identifier(&name.schema), self.identifier(&name.name))
    }
}

/// One session. Dropping it ends its transaction.
#[async_trait]
pub trait Connection: Send {
    /// Runs one statement, and returns how many rows it has changed. It may leave out those that keep their values.
    async fn execute(&mut self, sql: &str) -> Outcome<u64>;

    /// Gives a query's rows one at a time.
    async fn visit(&mut self, sql: &str, visit: Visitor<'_, Row>) -> Result<()>;

    /// Inserts [lines](crate::cells). Each column has its quoted name.
    async fn load(&mut self, table: &str, columns: &[(String, &Values)], lines: Vec<u8>) -> Outcome<()>;

    /// Begins a transaction in which each statement sees all that is committed, and meets every constraint at once.
    async fn begin(&mut self) -> Result<()>;

    /// While this is on, the constraints that allow it are not checked. Switching it off checks them.
    async fn defer_constraints(&mut self, is_deferred: bool) -> Outcome<()>;

    /// Runs INSERTs into tables that refer to each other. `dangling` has a query for each of their foreign keys, which
    /// finds any written row that breaks it.
    async fn insert_together(&mut self, inserts: &[String], dangling: &[String]) -> Outcome<()>;

    /// Runs DELETEs from tables that refer to each other.
    async fn delete_together(&mut self, deletes: &[String]) -> Outcome<()>;

    /// Makes this the only session that has the lock of this number, and ends the session that has had it. The stages
    /// will be in `schema`, which exists.
    async fn become_writer(&mut self, schema: &str, lock: u64) -> Result<()>;

    /// See [`pipeline_api::WrittenTables::database`].
    async fn identity(&mut self) -> Result<String>;

    /// Those of the tables that exist.
    async fn describe(&mut self, names: &[TableName]) -> Result<BTreeMap<TableName, Target>>;

    /// The names of a schema's tables that start with this text.
    async fn list_tables(&mut self, schema: &str, prefix: &str) -> Result<Vec<String>>;

    /// The same type in this database, if it has one that can serve.
    async fn native_type(&mut self, native: &NativeType, key: KeyShare) -> Result<Option<SqlType>>;

    /// A problem for each right that is missing, with the statement that grants it.
    async fn check_rights(&mut self, rights: &[Right]) -> Result<Vec<Problem>>;

    /// Creates the schema too. This and the next two methods may commit the transaction, and begin another.
    async fn create_table(&mut self, table: &NewTable) -> Outcome<()>;

    /// Makes all changes at once. It need not [fill](Alteration::Add) a column.
    async fn alter_table(&mut self, name: &TableName, target: &Target, alterations: &[Alteration]) -> Outcome<()>;

    async fn rename_table(&mut self, from: &TableName, to: &TableName) -> Outcome<()>;

    /// Creates a stage, and returns how statements name it. Its first column is a number that tells its rows apart. The
    /// transaction goes on.
    async fn create_stage(&mut self, name: &TableName, columns: &[NewColumn], life: StageLife) -> Result<String>;

    /// Deletes the rows of a stage of [`StageLife::Session`], and may fail for any other.
    async fn empty_stage(&mut self, stage: &str) -> Result<()>;

    async fn drop_session_stage(&mut self, stage: &str) -> Result<()>;

    /// Tells the planner how many rows a stage has.
    async fn analyze_stage(&mut self, stage: &str) -> Result<()>;

    /// Makes it quick to find a stage's rows by their number.
    async fn index_stage(&mut self, name: &TableName) -> Result<()>;

    /// Makes a [sequence](crate::TargetColumn::sequence) give only numbers above this one.
    async fn raise_sequence(&mut self, sequence: &str, number: i64) -> Result<()>;

    /// Says goodbye, since the server would otherwise log a lost client.
    async fn close(self: Box<Self>);

    async fn query(&mut self, sql: &str) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        self.visit(sql, &mut |row| {
            rows.push(row);
            Ok(())
        })
        .await?;
        Ok(rows)
    }

    /// Whether a query has a row.
    async fn finds(&mut self, sql: &str) -> Result<bool> {
        Ok(!self.query(&format!("{sql} LIMIT 1")).await?.is_empty())
    }
}
