//! The asynchronous client, for catalog queries and other short statements.

use std::error::Error as _;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use pipeline_api::{Code, Error, Result, Secret, SslMode, find_cause};
use serde::de::DeserializeOwned;
use tokio_postgres::types::{FromSqlOwned, ToSql};
use tokio_postgres::{Client, CopyInSink, Row, SimpleQueryMessage, SimpleQueryStream};
use tokio_util::task::AbortOnDropHandle;

use super::server::Server;
use super::settings::{self, Encoding, KEEPALIVE};
use super::statement::{Statement, logged_sql};
use super::{sql, sqlstate, tls};
use crate::lsn::Lsn;

const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);
/// A standby has the same identity as its primary. A copy that has been promoted has another timeline.
const DATABASE_IDENTITY: &str = "SELECT concat_ws(' ', (pg_control_system()).system_identifier, \
    (pg_control_checkpoint()).timeline_id, current_database())";

type Parameters<'a> = &'a [&'a (dyn ToSql + Sync)];

/// A connection that several tasks may share. One that is shared must never be left in a transaction.
pub struct Session {
    server: Server,
    client: Client,
    /// The server's version, as in `server_version_num`.
    pub version: i32,
    /// The server was in recovery when the session began.
    pub is_standby: bool,
    /// The encoding in which this database's rows come through the log.
    pub encoding: Encoding,
    connection: AbortOnDropHandle<Result<(), tokio_postgres::Error>>,
}

impl Session {
    pub async fn connect(server: &Server) -> Result<Self> {
        let started = Instant::now();
        let password = server.login.password().await?;
        let config = client_config(server, &password);
        let has_begun_tls = Arc::new(AtomicBool::new(false));
        let connector = tls::session_connector(&server.login, has_begun_tls.clone())?;
        let (client, connection) = tokio::time::timeout(server.login.connect_timeout, config.connect(connector))
            .await
            .map_err(|_| server.login.timed_out())?
            .map_err(|error| connect_error(server, &error, &has_begun_tls))?;
        tracing::debug!("opened a session on {server}, database {}, in {:?}", server.database, started.elapsed());

        let mut session = Self {
            server: server.clone(),
            client,
            version: 0,
            is_standby: false,
            encoding: Encoding::Utf8,
            connection: AbortOnDropHandle::new(tokio::spawn(connection)),
        };
        session.execute(settings::SET_SEARCH_PATH).await?;
        session.version = session.value("SELECT current_setting('server_version_num')::int4", &[]).await?;
        session.is_standby = session.value("SELECT pg_is_in_recovery()", &[]).await?;
        let encoding: String = session.value("SELECT current_setting('server_encoding')", &[]).await?;
        session.encoding = Encoding::of_database(&encoding);
        session.execute(settings::SET_CONNECTION_CHECK).await?;
        Ok(session)
    }

    pub async fn query(&self, statement: impl Into<Statement>, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        let sql = logged_sql(statement.into());
        self.send_query(&sql, parameters).await
    }

    /// Runs a query, and reads each row into a `T` by the names of its columns.
    pub async fn select<T: DeserializeOwned>(
        &self,
        statement: impl Into<Statement>,
        parameters: Parameters<'_>,
    ) -> Result<Vec<T>> {
        let sql = logged_sql(statement.into());
        let rows = self.send_query(&format!("SELECT row_to_json(found)::text FROM ({sql}) found"), parameters).await?;
        let read = |row: &Row| serde_json::from_str(row.try_get(0).unwrap_or_default());
        rows.iter().map(read).collect::<Result<_, _>>().map_err(|cause| self.bad_reply(cause))
    }

    /// Runs a query, and returns the first column of its only row.
    pub async fn value<T: FromSqlOwned>(
        &self,
        statement: impl Into<Statement>,
        parameters: Parameters<'_>,
    ) -> Result<T> {
        let rows = self.query(statement, parameters).await?;
        let row = rows.first().ok_or_else(|| self.bad_reply("no row"))?;
        row.try_get(0).map_err(|cause| self.bad_reply(cause))
    }

    /// Runs one or more statements as one transaction.
    pub async fn execute(&self, statement: impl Into<Statement>) -> Result<()> {
        let sql = logged_sql(statement.into());
        self.client.batch_execute(&sql).await.map_err(|error| client_error(&self.server, &error))
    }

    /// Does what [`Session::execute`] does, but returns `false` if the wait for a lock has timed out.
    pub async fn try_execute(&self, statement: impl Into<Statement>) -> Result<bool> {
        let sql = logged_sql(statement.into());
        match self.client.batch_execute(&sql).await {
            Ok(()) => Ok(true),
            Err(error) if error.code().is_some_and(|code| code.code() == sqlstate::LOCK_NOT_AVAILABLE) => Ok(false),
            Err(error) => Err(client_error(&self.server, &error)),
        }
    }

    /// Writes a mark to the WAL and returns its position, which lies after every commit that is visible now.
    ///
    /// On a primary, only a write gives such a position. `pg_current_wal_lsn()` can trail those commits, and an idle log
    /// would never reach `pg_current_wal_insert_lsn()`. On a standby, the end of its log does, and nothing is written.
    pub async fn mark_log(&self) -> Result<Lsn> {
        let mark = sql::log_end("pg_logical_emit_message(true, 'pipeline', '')");
        let statement = Statement::frequent(format!("SELECT {mark}::text"));
        self.value::<String>(statement, &[]).await?.parse()
    }

    /// The position at which the server will write its next WAL record.
    pub async fn log_end(&self) -> Result<Lsn> {
        self.value::<String>(format!("SELECT {}::text", sql::log_end("pg_current_wal_insert_lsn()")), &[])
            .await?
            .parse()
    }

    /// See [`pipeline_api::WrittenTables::database`].
    pub async fn database_identity(&self) -> Result<String> {
        self.value(DATABASE_IDENTITY, &[]).await
    }

    /// Runs statements, and returns how many rows the last has changed. This and the next two methods return the driver's
    /// error, for a caller that expects certain failures. It passes any other to [`Self::error`].
    pub async fn send(&self, sql: &str) -> Result<u64, tokio_postgres::Error> {
        let messages = self.client.simple_query(&logged_sql(Statement::frequent(sql))).await?;
        Ok(if let Some(SimpleQueryMessage::CommandComplete(rows)) = messages.last() { *rows } else { 0 })
    }

    /// Runs a query whose rows then arrive one by one, as text.
    pub async fn stream(&self, sql: &str) -> Result<SimpleQueryStream, tokio_postgres::Error> {
        self.client.simple_query_raw(&logged_sql(Statement::frequent(sql))).await
    }

    pub async fn copy_in(&self, sql: &str) -> Result<CopyInSink<Bytes>, tokio_postgres::Error> {
        self.client.copy_in(&logged_sql(Statement::frequent(sql))).await
    }

    pub fn error(&self, error: &tokio_postgres::Error) -> Error {
        client_error(&self.server, error)
    }

    /// The driver says goodbye once its client is gone.
    pub async fn close(self) {
        drop(self.client);
        let _ = tokio::time::timeout(GOODBYE_TIMEOUT, self.connection).await;
    }

    async fn send_query(&self, sql: &str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        self.client.query(sql, parameters).await.map_err(|error| client_error(&self.server, &error))
    }

    fn bad_reply(&self, cause: impl fmt::Display) -> Error {
        Error::new(Code::BadReply, format!("{} gave an unexpected answer: {cause}", self.server))
    }
}

fn client_config(server: &Server, password: &Secret) -> tokio_postgres::Config {
    let login = &server.login;
    let ssl_mode = match login.ssl {
        SslMode::Disable => tokio_postgres::config::SslMode::Disable,
        SslMode::Prefer => tokio_postgres::config::SslMode::Prefer,
        SslMode::Require | SslMode::VerifyCa | SslMode::VerifyFull => tokio_postgres::config::SslMode::Require,
    };

    let mut config = tokio_postgres::Config::new();
    config.host(&login.host).port(login.port).ssl_mode(ssl_mode);
    config.user(&login.user).password(password.expose());
    config.dbname(&server.database).application_name(&server.application).options(settings::STARTUP_OPTIONS);
    config.keepalives_idle(KEEPALIVE).keepalives_interval(KEEPALIVE).tcp_user_timeout(6 * KEEPALIVE);
    config
}

fn connect_error(server: &Server, error: &tokio_postgres::Error, has_begun_tls: &AtomicBool) -> Error {
    // Before the handshake, the only failure that is not the network's is that the server has declined TLS.
    let is_before_handshake = server.login.ssl >= SslMode::Require && !has_begun_tls.load(Ordering::Acquire);
    if is_before_handshake && !is_connection_failure(error) {
        return server.login.lacks_tls();
    }
    client_error(server, error)
}

fn client_error(server: &Server, error: &tokio_postgres::Error) -> Error {
    if let Some(reported) = error.as_db_error() {
        return sqlstate::to_error(server, reported.code().code(), reported.message());
    }
    let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
    if is_connection_failure(error) {
        server.login.lost(cause)
    } else {
        Error::new(Code::ServerRefused, format!("{server}: {cause}"))
    }
}

fn is_connection_failure(error: &tokio_postgres::Error) -> bool {
    error.is_closed()
        || find_cause::<std::io::Error>(error).is_some()
        || find_cause::<openssl::ssl::Error>(error).is_some()
        || find_cause::<openssl::error::ErrorStack>(error).is_some()
}
