//! The sink's session on the server.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use async_trait::async_trait;
use mysql_async::Value;
use pipeline_api::{Code, Error, Login, NativeType, Problem, Result, Visitor};
use pipeline_sql::{
    Alteration, Connection, Failure, KeyShare, NewColumn, NewTable, Outcome, Right, Row, SqlType, StageLife, TableName,
    Target, Values, cells,
};

use super::catalog::Catalog;
use super::types::{self, EXACT_COLLATION};
use super::{ddl, values};
use crate::client::sql::{identifier, list, literal};
use crate::client::{Session, Statement, errors};
use crate::types::PRODUCT;
use crate::types::declaration::with_collation;

/// Whatever the server's own mode, a value that does not fit is an error, a zero stays a zero, and every key is checked.
const SETTINGS: &str = "SET sql_mode = 'STRICT_ALL_TABLES,ALLOW_INVALID_DATES,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION', \
    foreign_key_checks = 1, unique_checks = 1, sql_safe_updates = 0, sql_notes = 1, sql_quote_show_create = 1, lock_wait_timeout = 10";
const READ_COMMITTED: &str = "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED";

const MOST_PARAMETERS: usize = 65_535;
const MOST_INSERTED_ROWS: usize = 1000;
const MOST_INSERTED_BYTES: usize = 1 << 20;
const LOCK_TRIES: u32 = 300;
const LOCK_PAUSE: Duration = Duration::from_millis(100);

pub struct SinkConnection {
    session: Session,
    folds_names: bool,
    max_packet_bytes: usize,
    /// It is read when a native type first needs it.
    collations: Option<BTreeSet<String>>,
}

/// Rows for one INSERT.
#[derive(Default)]
struct Batch {
    parameters: Vec<Value>,
    rows: usize,
    bytes: usize,
}

/// The INSERTs of one load, most of which have the same number of rows.
struct Inserts<'a> {
    table: &'a str,
    columns: &'a [(String, &'a Values)],
    prepared: Option<(usize, mysql_async::Statement)>,
}

impl SinkConnection {
    pub async fn open(login: &Login) -> Result<Self> {
        let mut session = Session::connect(login).await?;
        session.execute(SETTINGS).await?;
        session.execute(READ_COMMITTED).await?;
        let (folds_names, max_packet_bytes) =
            session.value("SELECT @@lower_case_table_names > 0, @@max_allowed_packet").await?;
        Ok(Self { session, folds_names, max_packet_bytes, collations: None })
    }

    fn failure(&self, error: mysql_async::Error) -> Failure {
        match &error {
            mysql_async::Error::Server(reported) if errors::is_any(&error, errors::CONFLICTS_OF_ROWS) => {
                Failure::Conflict(reported.message.clone())
            }
            mysql_async::Error::Server(reported) if errors::is_bad_row(reported) => {
                Failure::BadRow(reported.message.clone())
            }
            _ => self.error(error).into(),
        }
    }

    fn error(&self, error: mysql_async::Error) -> Error {
        let code = if errors::is_any(&error, errors::DENIALS) {
            Some(Code::PermissionDenied)
        } else if errors::is_table_altered(&error) || errors::is_any(&error, errors::RACES_OF_WRITERS) {
            Some(Code::Conflict)
        } else {
            None
        };
        let error = self.session.error(error);
        code.map_or_else(|| error.clone(), |code| Error::new(code, error.message()))
    }

    async fn insert_lines(&mut self, inserts: &mut Inserts<'_>, lines: &[u8]) -> Outcome<()> {
        let columns = inserts.columns;
        let most_rows = MOST_INSERTED_ROWS.min(MOST_PARAMETERS / columns.len().max(1));
        let mut batch = Batch::default();
        for line in lines.strip_suffix(b"\n").unwrap_or(lines).split(|byte| *byte == b'\n') {
            let row = Vec::from_iter(
                cells(line).zip(columns).map(|(cell, (_, values))| values::to_parameter(cell.as_deref(), values)),
            );
            let bytes: usize = row.iter().map(|value| value.bin_len() as usize + 3).sum();
            // The server would close the connection, and again on every try.
            if bytes > self.max_packet_bytes {
                return Err(Failure::BadRow(format!(
                    "it has more bytes than the server's max_allowed_packet of {}",
                    self.max_packet_bytes
                )));
            }
            if batch.rows == most_rows
                || (batch.rows > 0 && batch.bytes + bytes > MOST_INSERTED_BYTES.min(self.max_packet_bytes))
            {
                self.insert(inserts, std::mem::take(&mut batch)).await?;
            }
            batch.parameters.extend(row);
            batch.rows += 1;
            batch.bytes += bytes;
        }
        self.insert(inserts, batch).await
    }

    async fn insert(&mut self, inserts: &mut Inserts<'_>, batch: Batch) -> Outcome<()> {
        if let Some((_, outdated)) = inserts.prepared.take_if(|(rows, _)| *rows != batch.rows) {
            self.session.close_prepared(outdated).await.map_err(|error| self.error(error))?;
        }
        let prepared = match &inserts.prepared {
            Some((_, prepared)) => prepared.clone(),
            None => {
                let head = format!(
                    "INSERT INTO {} ({}) VALUES",
                    inserts.table,
                    list(inserts.columns.iter().map(|(name, _)| name.clone()))
                );
                let row = format!("({})", vec!["?"; inserts.columns.len()].join(","));
                let sql = format!("{head} {}", vec![row; batch.rows].join(","));
                let prepared =
                    self.session.prepare(Statement::frequent(sql)).await.map_err(|error| self.failure(error))?;
                inserts.prepared = Some((batch.rows, prepared.clone()));
                prepared
            }
        };

        let warnings = self.session.run_with(&prepared, batch.parameters).await.map_err(|error| self.failure(error))?;
        if warnings == 0 {
            return Ok(());
        }
        // Even a strict server only notes that it has rounded a number or cut some spaces.
        let notes: Vec<(String, u16, String)> = self.session.rows("SHOW WARNINGS").await?;
        match notes.into_iter().find(|(_, number, _)| errors::BAD_VALUES.contains(number)) {
            Some((.., message)) => Err(Failure::BadRow(message)),
            None => Ok(()),
        }
    }

    async fn execute_all(&mut self, statements: &[String]) -> Outcome<()> {
        for statement in statements {
            self.execute(statement).await?;
        }
        Ok(())
    }

    async fn has_collation(&mut self, name: &str) -> Result<bool> {
        if self.collations.is_none() {
            let names: Vec<String> =
                self.session.rows("SELECT COLLATION_NAME FROM information_schema.COLLATIONS").await?;
            self.collations = Some(names.into_iter().collect());
        }
        Ok(name == EXACT_COLLATION || self.collations.iter().any(|names| names.contains(name)))
    }

    /// Even `IF NOT EXISTS` needs the right to create the database.
    async fn create_database(&mut self, name: &str) -> Outcome<()> {
        if !self
            .finds(&format!("SELECT 1 FROM information_schema.SCHEMATA WHERE SCHEMA_NAME = {}", literal(name)))
            .await?
        {
            self.execute(&format!("CREATE DATABASE IF NOT EXISTS {} CHARACTER SET utf8mb4", identifier(name))).await?;
        }
        Ok(())
    }

    /// The server checks the rights for a statement when it is prepared.
    async fn is_allowed(&mut self, sql: String) -> Result<bool> {
        match self.session.prepare(Statement::frequent(sql)).await {
            Ok(prepared) => {
                self.session.close_prepared(prepared).await.map(|()| true).map_err(|error| self.error(error))
            }
            Err(error) if errors::is_any(&error, errors::DENIALS) => Ok(false),
            Err(mysql_async::Error::Server(_)) => Ok(true),
            Err(error) => Err(self.error(error)),
        }
    }
}

#[async_trait]
impl Connection for SinkConnection {
    async fn execute(&mut self, sql: &str) -> Outcome<u64> {
        self.session.change(Statement::frequent(sql)).await.map_err(|error| self.failure(error))
    }

    /// Only a prepared query gives a FLOAT with all its digits.
    async fn visit(&mut self, sql: &str, visit: Visitor<'_, Row>) -> Result<()> {
        let prepared = self.session.prepare(Statement::frequent(sql)).await.map_err(|error| self.error(error))?;
        let read = async {
            let mut result = self.session.run_prepared(&prepared).await?;
            while let Some(row) = result.next().await? {
                let columns = row.columns();
                let texts =
                    row.unwrap().into_iter().zip(&*columns).map(|(value, column)| values::to_text(value, column));
                if let Err(error) = visit(texts.collect()) {
                    return Ok(Err(error));
                }
            }
            Ok(Ok(()))
        };
        read.await.map_err(|error| self.error(error))??;
        self.session.close_prepared(prepared).await.map_err(|error| self.error(error))
    }

    async fn load(&mut self, table: &str, columns: &[(String, &Values)], lines: Vec<u8>) -> Outcome<()> {
        let mut inserts = Inserts { table, columns, prepared: None };
        let outcome = self.insert_lines(&mut inserts, &lines).await;
        if let Some((_, prepared)) = inserts.prepared.filter(|_| !matches!(outcome, Err(Failure::Other(_)))) {
            self.session.close_prepared(prepared).await.map_err(|error| self.error(error))?;
        }
        outcome
    }

    /// With this, a transaction also begins after each statement that commits by itself.
    async fn begin(&mut self) -> Result<()> {
        self.session.execute(Statement::frequent("SET autocommit = 0")).await
    }

    /// MySQL has no constraint that can be deferred.
    async fn defer_constraints(&mut self, _: bool) -> Outcome<()> {
        Ok(())
    }

    /// InnoDB checks each row by itself, so the keys are checked here once all rows are in.
    async fn insert_together(&mut self, inserts: &[String], dangling: &[String]) -> Outcome<()> {
        self.execute("SET foreign_key_checks = 0").await?;
        let outcome = self.execute_all(inserts).await;
        if !matches!(outcome, Err(Failure::Other(_))) {
            self.execute("SET foreign_key_checks = 1").await?;
        }
        outcome?;
        for query in dangling {
            if self.finds(query).await? {
                return Err(Failure::Conflict("a row refers to one that is not there".to_owned()));
            }
        }
        Ok(())
    }

    async fn delete_together(&mut self, deletes: &[String]) -> Outcome<()> {
        self.execute_all(deletes).await
    }

    async fn become_writer(&mut self, schema: &str, lock: u64) -> Result<()> {
        // A DELETE that names its table by an alias needs some database to be the default.
        self.execute(&format!("USE {}", identifier(schema))).await?;
        for _ in 0..LOCK_TRIES {
            let query = format!("SELECT GET_LOCK('pipeline {lock:x}', 0), IS_USED_LOCK('pipeline {lock:x}')");
            match self.session.value::<(Option<u8>, Option<u64>)>(query).await? {
                (Some(1), _) => return Ok(()),
                (_, Some(holder)) => match self.session.change(format!("KILL {holder}")).await {
                    Err(error) if !errors::is_any(&error, &[errors::NO_SUCH_SESSION]) => return Err(self.error(error)),
                    _ => {}
                },
                (_, None) => {}
            }
            tokio::time::sleep(LOCK_PAUSE).await;
        }
        Err(Error::new(
            Code::Busy,
            format!("an earlier session of this pipeline on {} has not ended yet", self.session.login),
        ))
    }

    async fn identity(&mut self) -> Result<String> {
        self.session.database_identity().await
    }

    async fn describe(&mut self, names: &[TableName]) -> Result<BTreeMap<TableName, Target>> {
        Catalog { session: &mut self.session, folds_names: self.folds_names, wanted: names }.describe().await
    }

    async fn list_tables(&mut self, schema: &str, prefix: &str) -> Result<Vec<String>> {
        let mut names: Vec<String> = self
            .session
            .rows(format!("SELECT TABLE_NAME FROM information_schema.TABLES WHERE TABLE_SCHEMA = {}", literal(schema)))
            .await?;
        names.retain(|name| name.starts_with(prefix));
        Ok(names)
    }

    async fn native_type(&mut self, native: &NativeType, key: KeyShare) -> Result<Option<SqlType>> {
        let Some(ty) = types::parse(&native.declaration).filter(|_| native.product == PRODUCT) else { return Ok(None) };
        let (name, collation) = types::split(&ty.declaration);
        let is_usable = match &ty.values {
            // MySQL's catalog shows a character of four bytes as a question mark.
            Values::Enum(labels) | Values::Set(labels) => !labels.iter().any(|label| label.contains('?')),
            Values::Uuid | Values::Other { .. } => self.session.is_mariadb(),
            _ => key == KeyShare::None || !types::is_long(name),
        };
        Ok(match collation {
            _ if !is_usable => None,
            Some(collation) if !self.has_collation(collation).await? => {
                types::parse(&with_collation(name, Some(EXACT_COLLATION))).filter(|_| collation.starts_with("utf8mb4"))
            }
            _ => Some(ty),
        })
    }

    async fn check_rights(&mut self, rights: &[Right]) -> Result<Vec<Problem>> {
        let account: String = self.session.value("SELECT CURRENT_USER()").await?;
        let (user, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
        let account = format!("{}@{}", identifier(user), identifier(host));

        let mut problems = Vec::new();
        for right in rights {
            let (schema, probe) = match right {
                Right::Create(name) | Right::Write(name) => (&name.schema, ddl::table(name)),
                Right::Temporary(schema) => (schema, ddl::table(&TableName::new(schema, "changes"))),
            };
            let mut statements = vec![
                format!("SELECT 1 FROM {probe}"),
                format!("INSERT INTO {probe} VALUES ()"),
                format!("DELETE FROM {probe}"),
            ];
            let mut privileges = "SELECT, INSERT, UPDATE, DELETE, CREATE, ALTER, INDEX, DROP, TRIGGER".to_owned();
            match right {
                Right::Create(_) => statements.push(format!("CREATE TABLE {probe} (id int PRIMARY KEY)")),
                Right::Write(_) => {}
                Right::Temporary(_) => {
                    statements = vec![
                        format!("CREATE TEMPORARY TABLE {probe} (id int PRIMARY KEY)"),
                        format!("DROP TABLE {probe}"),
                    ];
                    privileges += ", CREATE TEMPORARY TABLES";
                }
            }
            for statement in statements {
                if !self.is_allowed(statement).await? {
                    let problem = Problem::error(format!(
                        "{account} lacks a right that the sink needs in {}",
                        self.session.login
                    ));
                    problems.push(problem.fix(format!("GRANT {privileges} ON {}.* TO {account};", identifier(schema))));
                    break;
                }
            }
        }
        Ok(problems)
    }

    async fn create_table(&mut self, table: &NewTable) -> Outcome<()> {
        self.create_database(&table.name.schema).await?;
        self.execute(&ddl::create(self.session.product, table)).await.map(drop)
    }

    async fn alter_table(&mut self, name: &TableName, target: &Target, alterations: &[Alteration]) -> Outcome<()> {
        let shown = self
            .session
            .texts(format!("SHOW CREATE TABLE {}", ddl::table(name)))
            .await?
            .pop()
            .and_then(|mut row| row.pop());
        self.execute_all(&ddl::alter(self.session.product, name, target, alterations, &shown.unwrap_or_default())).await
    }

    async fn rename_table(&mut self, from: &TableName, to: &TableName) -> Outcome<()> {
        self.create_database(&to.schema).await?;
        self.execute(&format!("RENAME TABLE {} TO {}", ddl::table(from), ddl::table(to))).await.map(drop)
    }

    async fn create_stage(&mut self, name: &TableName, columns: &[NewColumn], life: StageLife) -> Result<String> {
        let stage = ddl::stage(self.session.product, name, columns);
        match life {
            StageLife::Session => drop(self.execute(&format!("CREATE TEMPORARY {stage}")).await?),
            // In this session, the statement would commit the transaction.
            StageLife::Durable => {
                let mut other = Box::new(Self::open(&self.session.login).await?);
                let outcome = other.execute(&format!("CREATE {stage}")).await;
                other.close().await;
                outcome?;
            }
        }
        Ok(ddl::table(name))
    }

    /// A TRUNCATE would commit the transaction.
    async fn empty_stage(&mut self, stage: &str) -> Result<()> {
        self.execute(&format!("DELETE FROM {stage}")).await?;
        Ok(())
    }

    async fn drop_session_stage(&mut self, stage: &str) -> Result<()> {
        self.execute(&format!("DROP TEMPORARY TABLE {stage}")).await?;
        Ok(())
    }

    /// Each statement fixes the order of its tables instead.
    async fn analyze_stage(&mut self, _: &str) -> Result<()> {
        Ok(())
    }

    /// The number is the stage's primary key.
    async fn index_stage(&mut self, _: &TableName) -> Result<()> {
        Ok(())
    }

    async fn raise_sequence(&mut self, sequence: &str, _: i64) -> Result<()> {
        Err(Error::new(Code::Internal, format!("MySQL has no sequence {sequence}")))
    }

    async fn close(self: Box<Self>) {
        self.session.close().await;
    }
}
