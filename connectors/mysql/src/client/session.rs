//! One connection to the server. The driver's connection is private to this file, so no statement goes unlogged.
//!
//! A method that returns the driver's error is for callers that expect certain errors. They pass any other to
//! [`Session::error`].

use std::time::{Duration, Instant};

use mysql_async::prelude::{FromRow, Queryable};
use mysql_async::{BinaryProtocol, BinlogStream, BinlogStreamRequest, Conn, QueryResult, Row, Value};
use pipeline_api::{Code, Error, Login, Result};

use super::statement::{Statement, logged_sql};
use super::{connection, errors};

/// The binlog has a generated invisible primary key whether or not the catalog is set to show it.
const SHOW_GENERATED_KEYS: &str = "/*!80030 SET show_gipk_in_create_table_and_information_schema = ON */";
const QUERY_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Product {
    Mysql,
    Mariadb,
}

pub struct Session {
    connection: Conn,
    pub login: Login,
    pub product: Product,
    /// The server's identity, which tells it from any other server that the host name may lead to.
    pub server: String,
}

impl Session {
    pub async fn connect(login: &Login) -> Result<Self> {
        let started = Instant::now();
        let connection = connection::open(login).await?;
        let mut session = Self { connection, login: login.clone(), product: Product::Mysql, server: String::new() };

        let version: String = session.value("SELECT @@version").await?;
        if version.contains("MariaDB") {
            session.product = Product::Mariadb;
            session.execute("SET max_statement_time = 0").await?;
            session.server = session.value("SELECT CONCAT('server_id ', @@server_id)").await?;
        } else {
            session.execute("SET max_execution_time = 0").await?;
            session.execute(SHOW_GENERATED_KEYS).await?;
            session.server = session.value("SELECT @@server_uuid").await?;
        }
        tracing::debug!("opened a session on {login}, version {version}, in {:?}", started.elapsed());
        Ok(session)
    }

    /// Connects, and fails unless it has reached `server`. All sessions of a run must be on one server, because they
    /// compare offsets.
    pub async fn connect_to(login: &Login, server: &str) -> Result<Self> {
        let session = Self::connect(login).await?;
        if session.server != server {
            return Err(Error::new(Code::Unreachable, format!("{login} has become another server")));
        }
        Ok(session)
    }

    pub fn is_mariadb(&self) -> bool {
        self.product == Product::Mariadb
    }

    /// Whether the server is MySQL, of this version or a later one.
    pub fn is_mysql_since(&self, major: u16, minor: u16, patch: u16) -> bool {
        self.product == Product::Mysql && self.connection.server_version() >= (major, minor, patch)
    }

    /// The number by which `KILL` names this session.
    pub fn connection_id(&self) -> u32 {
        self.connection.id()
    }

    /// Runs a short statement. Without a deadline, a connection that has gone silent would stall the log for ever.
    pub async fn query(&mut self, statement: impl Into<Statement>) -> mysql_async::Result<Vec<Row>> {
        match tokio::time::timeout(QUERY_TIMEOUT, self.query_without_deadline(statement)).await {
            Ok(outcome) => outcome,
            Err(_) => Err(std::io::Error::other(format!("no answer for {QUERY_TIMEOUT:?}")).into()),
        }
    }

    pub async fn query_without_deadline(&mut self, statement: impl Into<Statement>) -> mysql_async::Result<Vec<Row>> {
        let sql = logged_sql(statement.into());
        self.connection.query(sql).await
    }

    pub async fn execute(&mut self, statement: impl Into<Statement>) -> Result<()> {
        self.query(statement).await.map_err(|error| self.error(error))?;
        Ok(())
    }

    /// Runs a query, and reads each row into a `T`.
    pub async fn rows<T: FromRow>(&mut self, statement: impl Into<Statement>) -> Result<Vec<T>> {
        let rows = self.query(statement).await.map_err(|error| self.error(error))?;
        self.parse_rows(rows)
    }

    /// Runs a query, and returns its only row.
    pub async fn value<T: FromRow>(&mut self, statement: impl Into<Statement>) -> Result<T> {
        self.rows(statement).await?.pop().ok_or_else(|| self.bad_reply())
    }

    /// Returns each row as text, with NULL as an empty string. It is for statements whose columns vary with the version.
    pub async fn texts(&mut self, statement: impl Into<Statement>) -> Result<Vec<Vec<String>>> {
        let rows: Vec<Row> = self.rows(statement).await?;
        Ok(rows.into_iter().map(row_to_texts).collect())
    }

    pub fn parse_rows<T: FromRow>(&self, rows: Vec<Row>) -> Result<Vec<T>> {
        rows.into_iter().map(|row| T::from_row_opt(row).map_err(|_| self.bad_reply())).collect()
    }

    pub async fn prepare(&mut self, statement: Statement) -> mysql_async::Result<mysql_async::Statement> {
        self.connection.prep(logged_sql(statement)).await
    }

    /// Runs a prepared query, whose rows then arrive one by one. It has no deadline.
    pub async fn run_prepared(
        &mut self,
        prepared: &mysql_async::Statement,
    ) -> mysql_async::Result<QueryResult<'_, 'static, BinaryProtocol>> {
        self.connection.exec_iter(prepared, ()).await
    }

    /// Runs a prepared statement, and returns how many warnings it has caused. It has no deadline.
    pub async fn run_with(
        &mut self,
        prepared: &mysql_async::Statement,
        parameters: Vec<Value>,
    ) -> mysql_async::Result<u16> {
        self.connection.exec_drop(prepared, parameters).await?;
        Ok(self.connection.get_warnings())
    }

    /// Runs a statement, and returns how many rows it has changed. It has no deadline.
    pub async fn change(&mut self, statement: impl Into<Statement>) -> mysql_async::Result<u64> {
        self.query_without_deadline(statement).await?;
        Ok(self.connection.affected_rows())
    }

    /// See [`pipeline_api::WrittenTables::database`]. Two MariaDB servers that do not replicate may have one `server_id`.
    pub async fn database_identity(&mut self) -> Result<String> {
        let place: String = self.value("SELECT CONCAT_WS(' ', @@hostname, @@port, @@datadir)").await?;
        Ok(format!("{} {place}", self.server))
    }

    pub async fn close_prepared(&mut self, prepared: mysql_async::Statement) -> mysql_async::Result<()> {
        self.connection.close(prepared).await
    }

    /// Asks for the binlog. The connection serves nothing else from then on.
    pub async fn into_binlog_stream(self, request: BinlogStreamRequest<'_>) -> Result<BinlogStream> {
        self.connection.get_binlog_stream(request).await.map_err(|error| errors::to_error(&self.login, error))
    }

    /// Says goodbye, since the server would otherwise count an aborted client.
    pub async fn close(self) {
        let _ = self.connection.disconnect().await;
    }

    /// Turns the driver's error into one of ours.
    pub fn error(&self, error: mysql_async::Error) -> Error {
        errors::to_error(&self.login, error)
    }

    fn bad_reply(&self) -> Error {
        Error::new(Code::BadReply, format!("{} gave an unexpected answer", self.login))
    }
}

fn row_to_texts(row: Row) -> Vec<String> {
    let to_text = |value| match value {
        Some(Value::Bytes(bytes)) => String::from_utf8_lossy(&bytes).into_owned(),
        _ => String::new(),
    };
    row.unwrap_raw().into_iter().map(to_text).collect()
}
