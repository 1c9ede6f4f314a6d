//! The SQL catalog's connection to PostgreSQL.
//!
//! The connection is idle between commits, and may be lost meanwhile. So it is checked before each statement, and made
//! again if need be.

use std::io;
use std::time::Duration;

use async_trait::async_trait;
use pipeline_api::{Code, Error, Result, find_cause, root_cause};
use tokio::sync::Mutex;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Config, Row};
use tokio_util::task::AbortOnDropHandle;

use super::database::{Database, reported};
use super::postgres_settings::{client_config, tls_settings};
use super::postgres_tls::{Handshake, TlsSettings, tls_failure};
use super::postgres_url::PostgresUrl;
use crate::error::is_certificate_refused;

/// A server that is starting or full is tried again for this long, with a pause that doubles between the two bounds.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

pub struct PostgresDatabase {
    config: Config,
    tls: TlsSettings,
    /// A statement takes the connection out and puts it back when it has ended. One that is given up thus closes it.
    idle: Mutex<Option<Connection>>,
}

struct Connection {
    client: Client,
    _driver: AbortOnDropHandle<Result<(), tokio_postgres::Error>>,
}

impl PostgresDatabase {
    pub async fn connect(url: &PostgresUrl) -> Result<Self> {
        let tls = tls_settings(url)?;
        let mut database = Self { config: client_config(url, tls.mode), tls, idle: Mutex::default() };
        let connection = database.reuse_or_open(None).await?;
        *database.idle.get_mut() = Some(connection);
        Ok(database)
    }

    async fn reuse_or_open(&self, idle: Option<Connection>) -> Result<Connection> {
        let connecting = async {
            if let Some(connection) = idle
                && connection.client.check_connection().await.is_ok()
            {
                return Ok(connection);
            }
            self.open().await
        };
        let timed_out = |_| Error::new(Code::Unreachable, "pool timed out while waiting for an open connection");
        tokio::time::timeout(CONNECT_TIMEOUT, connecting).await.map_err(timed_out)?
    }

    async fn open(&self) -> Result<Connection> {
        let mut pause = SHORTEST_PAUSE;
        loop {
            tracing::debug!("connecting to the catalog's database");
            let handshake = Handshake::new(&self.tls);
            match self.config.connect(handshake.clone()).await {
                Ok((client, driver)) => {
                    return Ok(Connection { client, _driver: AbortOnDropHandle::new(tokio::spawn(driver)) });
                }
                Err(cause) if is_starting_or_full(&cause) => {}
                // tokio-postgres has no typed error for a server that declines TLS. Before the handshake, that is the
                // only failure which is not the network's.
                Err(cause) if handshake.is_outstanding() && !is_connection_lost(&cause) => {
                    return Err(tls_failure(root_cause(&cause)));
                }
                Err(cause) => return Err(to_error(cause)),
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }
}

#[async_trait]
impl Database for PostgresDatabase {
    async fn execute(&self, sql: &str, parameters: &[String]) -> Result<u64> {
        let mut idle = self.idle.lock().await;
        let connection = self.reuse_or_open(idle.take()).await?;
        let outcome = connection.client.execute_typed(sql, &as_text(parameters)).await;
        *idle = Some(connection);
        outcome.map_err(to_error)
    }

    async fn select(&self, sql: &str, parameters: &[String]) -> Result<Vec<Vec<String>>> {
        let mut idle = self.idle.lock().await;
        let connection = self.reuse_or_open(idle.take()).await?;
        let outcome = connection.client.query_typed(sql, &as_text(parameters)).await;
        *idle = Some(connection);
        outcome.map_err(to_error)?.iter().map(read_row).collect()
    }
}

/// The types are stated, since the server cannot infer one for a parameter that is both assigned and compared.
fn as_text(parameters: &[String]) -> Vec<(&(dyn ToSql + Sync), Type)> {
    parameters.iter().map(|value| (value as &(dyn ToSql + Sync), Type::TEXT)).collect()
}

fn read_row(row: &Row) -> Result<Vec<String>> {
    let unreadable = |cause| Error::new(Code::BadReply, format!("{cause}: {}", root_cause(&cause)));
    (0..row.len()).map(|column| row.try_get(column).map_err(unreadable)).collect()
}

fn is_starting_or_full(cause: &tokio_postgres::Error) -> bool {
    match cause.code() {
        Some(state) => *state == SqlState::CANNOT_CONNECT_NOW || *state == SqlState::TOO_MANY_CONNECTIONS,
        None => find_cause::<io::Error>(cause).is_some_and(|cause| cause.kind() == io::ErrorKind::ConnectionRefused),
    }
}

fn is_connection_lost(cause: &tokio_postgres::Error) -> bool {
    cause.is_closed() || find_cause::<io::Error>(cause).is_some()
}

fn to_error(cause: tokio_postgres::Error) -> Error {
    if let Some(from_handshake) = find_cause::<Error>(&cause) {
        return from_handshake.clone();
    }
    if let Some(failure) = cause.as_db_error() {
        return reported(code_of(failure.code()), failure.message());
    }
    if !is_connection_lost(&cause) {
        return Error::new(Code::BadReply, format!("encountered unexpected or invalid data: {}", root_cause(&cause)));
    }

    // With TLS 1.3, the server refuses the client's certificate only after the handshake.
    let code = if is_certificate_refused(&cause) { Code::Tls } else { Code::Unreachable };
    Error::new(code, format!("error communicating with database: {}", root_cause(&cause)))
}

fn code_of(state: &SqlState) -> Code {
    // These are the classes of failed connections and of shutdowns.
    if state.code().starts_with("08") || state.code().starts_with("57P") {
        return Code::Unreachable;
    }
    match *state {
        SqlState::TOO_MANY_CONNECTIONS => Code::Busy,
        SqlState::UNDEFINED_TABLE | SqlState::INVALID_CATALOG_NAME => Code::NotFound,
        SqlState::INVALID_PASSWORD | SqlState::INVALID_AUTHORIZATION_SPECIFICATION => Code::LoginRefused,
        SqlState::INSUFFICIENT_PRIVILEGE => Code::PermissionDenied,
        _ => Code::ServerRefused,
    }
}
