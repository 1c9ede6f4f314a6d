//! Sessions for SQL, the settings that every session has, and which errors are worth a retry.

use std::error::Error as _;
use std::fmt;
use std::time::Duration;

use openssl::error::ErrorStack;
use openssl::pkey::{PKey, Private};
use openssl::ssl::{SslConnector, SslMethod, SslVerifyMode};
use openssl::x509::store::X509StoreBuilder;
use pipeline_api::{Error, Login, Result, SslMode};
use postgres_openssl::MakeTlsConnector;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Row};
use tokio_util::task::AbortOnDropHandle;

use crate::client::sql;
use crate::config::Server;
use crate::lsn::Lsn;

/// Fixes how values are spelt, whatever the server's or the role's defaults. With `row_security` off, a policy that would
/// hide rows is an error. With `synchronous_commit=local`, a mark in the log waits for no standby. The `lock_timeout`
/// is below the server's usual `deadlock_timeout`, so that we give up before an application's transaction is chosen to.
pub const SETTINGS: &str = "-c DateStyle=ISO,YMD -c TimeZone=UTC -c IntervalStyle=postgres -c extra_float_digits=3 \
    -c bytea_output=hex -c standard_conforming_strings=on -c row_security=off -c synchronous_commit=local \
    -c statement_timeout=0 -c lock_timeout=400ms -c idle_session_timeout=0 -c idle_in_transaction_session_timeout=0 \
    -c default_transaction_read_only=off -c default_transaction_isolation=read\\ committed -c jit=off \
    -c max_parallel_workers_per_gather=0";

/// A key such as `citext` sorts by operators in its extension's schema. Without that schema on the path, `>` would fall
/// back to `text` and disagree with `ORDER BY`.
pub const SET_SEARCH_PATH: &str = "\
    SELECT pg_catalog.set_config('search_path', COALESCE(pg_catalog.string_agg(DISTINCT pg_catalog.quote_ident(nspname), ','), ''), false) \
    FROM pg_catalog.pg_opclass JOIN pg_catalog.pg_namespace n ON n.oid = opcnamespace WHERE nspname <> 'pg_catalog'";

/// Makes a server process that waits or works notice that we have gone. Servers on other systems refuse the setting.
pub const END_WITH_CLIENT: &str =
    "SELECT set_config('client_connection_check_interval', '250ms', false) WHERE version() ~* 'linux'";

pub const KEEPALIVE: Duration = Duration::from_secs(10);

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.login.fmt(f)
    }
}

fn read_key(path: &std::path::Path) -> Result<PKey<Private>> {
    let pem = std::fs::read(path).map_err(|cause| Error::io("read `ssl.key`", path, cause))?;
    // With no passphrase given, OpenSSL would ask the terminal for one.
    PKey::private_key_from_pem_passphrase(&pem, b"")
        .map_err(|_| Error::io("read `ssl.key`", path, "it is not an unencrypted PEM key"))
}

/// With no `ssl.ca`, the connection is encrypted and the certificate is not checked.
pub fn tls(login: &Login) -> Result<SslConnector> {
    let failed = |cause: ErrorStack| Error::fatal(cause.to_string());
    let mut builder = SslConnector::builder(SslMethod::tls_client()).map_err(failed)?;
    builder.set_verify(if login.ca.is_some() { SslVerifyMode::PEER } else { SslVerifyMode::NONE });
    if let Some(ca) = &login.ca {
        builder.set_cert_store(X509StoreBuilder::new().map_err(failed)?.build());
        builder.set_ca_file(ca).map_err(|cause| Error::io("read `ssl.ca`", ca, cause))?;
    }
    if let Some((cert, key)) = &login.identity {
        builder.set_certificate_chain_file(cert).map_err(|cause| Error::io("read `ssl.cert`", cert, cause))?;
        let private = read_key(key)?;
        builder.set_private_key(&private).map_err(|cause| Error::io("use `ssl.key`", key, cause))?;
    }
    Ok(builder.build())
}

/// An error that the server reported with this SQLSTATE.
pub fn server_error(server: &Server, code: &str, message: &str) -> Error {
    let advice = match code {
        "28P01" => ". Check `username` and `password`",
        "28000" => ". Check `username` and `ssl.mode`, and that pg_hba.conf admits this host",
        "3D000" => ". The first part of each name in `tables` is the database",
        "42501" => ". `pipeline validate --connect` prints the grants that are missing",
        _ => "",
    };
    let message = format!("{server}: {message}{advice}");
    // Lost connections, shutdowns, cancelled queries, no free connection, a slot still held, and deadlocks.
    let may_pass = matches!(code, "57P01" | "57P02" | "57P03" | "57014" | "53300" | "55006" | "55P03" | "40001" | "40P01")
            // A table that was dropped between two statements.
        || matches!(code, "42P01" | "3F000")
        || (code.starts_with("08") && code != "08P01");
    if may_pass { Error::transient(message) } else { Error::fatal(message) }
}

fn client_error(server: &Server, error: &tokio_postgres::Error) -> Error {
    if let Some(reported) = error.as_db_error() {
        return server_error(server, reported.code().code(), reported.message());
    }
    let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
    if cause.contains("does not support TLS") {
        return server.login.lacks_tls();
    }
    let is_io =
        error.source().is_some_and(|source| source.is::<std::io::Error>() || source.is::<openssl::ssl::Error>());
    let is_handshake = error.to_string().contains("TLS handshake");
    if is_io || is_handshake || error.is_closed() {
        server.login.lost(cause)
    } else {
        Error::fatal(format!("{server}: {cause}"))
    }
}

/// A session for catalog queries. Calls from several tasks share it, so none may open a transaction.
pub struct Session {
    server: Server,
    client: Client,
    /// As in `server_version_num`.
    pub version: i32,
    /// See [`crate::types::encoding`].
    pub is_sql_ascii: bool,
    _connection: AbortOnDropHandle<Result<(), tokio_postgres::Error>>,
}

impl Session {
    pub async fn connect(server: &Server) -> Result<Self> {
        let mut config = tokio_postgres::Config::new();
        config
            .host(&server.login.host)
            .port(server.login.port)
            .user(&server.login.user)
            .password(server.login.password.expose());
        config.dbname(&server.database).application_name(&server.application).options(SETTINGS);
        config.keepalives_idle(KEEPALIVE).keepalives_interval(KEEPALIVE).tcp_user_timeout(6 * KEEPALIVE);
        config.ssl_mode(match server.login.ssl {
            SslMode::Disable => tokio_postgres::config::SslMode::Disable,
            SslMode::Prefer => tokio_postgres::config::SslMode::Prefer,
            _ => tokio_postgres::config::SslMode::Require,
        });
        let mut connector = MakeTlsConnector::new(tls(&server.login)?);
        let checks_name = server.login.ssl == SslMode::VerifyFull;
        connector.set_callback(move |connection, _| {
            connection.set_verify_hostname(checks_name);
            Ok(())
        });
        let (client, connection) = tokio::time::timeout(server.login.connect_timeout, config.connect(connector))
            .await
            .map_err(|_| server.login.timed_out())?
            .map_err(|error| client_error(server, &error))?;
        let mut session = Self {
            server: server.clone(),
            client,
            version: 0,
            is_sql_ascii: false,
            _connection: AbortOnDropHandle::new(tokio::spawn(connection)),
        };
        session.execute(SET_SEARCH_PATH).await?;
        session.version = session.value("SELECT current_setting('server_version_num')::int4", &[]).await?;
        session.is_sql_ascii = session.value("SELECT current_setting('server_encoding') = 'SQL_ASCII'", &[]).await?;
        session.execute(END_WITH_CLIENT).await?;
        Ok(session)
    }

    pub async fn query(&self, sql: &str, parameters: &[&(dyn ToSql + Sync)]) -> Result<Vec<Row>> {
        self.client.query(sql, parameters).await.map_err(|error| client_error(&self.server, &error))
    }

    /// The rows of a query, read by their column names into `T`.
    pub async fn select<T: serde::de::DeserializeOwned>(
        &self,
        sql: &str,
        parameters: &[&(dyn ToSql + Sync)],
    ) -> Result<Vec<T>> {
        let rows = self.query(&format!("SELECT row_to_json(found)::text FROM ({sql}) found"), parameters).await?;
        let read = |row: &Row| serde_json::from_str(row.try_get(0).unwrap_or_default());
        rows.iter().map(read).collect::<Result<_, _>>().map_err(|cause| self.unexpected(cause))
    }

    /// The first column of a query's only row.
    pub async fn value<T: for<'a> tokio_postgres::types::FromSql<'a>>(
        &self,
        sql: &str,
        parameters: &[&(dyn ToSql + Sync)],
    ) -> Result<T> {
        let rows = self.query(sql, parameters).await?;
        rows.first().ok_or_else(|| self.unexpected("no row"))?.try_get(0).map_err(|cause| self.unexpected(cause))
    }

    /// Several statements run as one transaction.
    pub async fn execute(&self, sql: &str) -> Result<()> {
        self.client.batch_execute(sql).await.map_err(|error| client_error(&self.server, &error))
    }

    /// Like [`Session::execute`], and returns `false` if a lock was not to be had in time.
    pub async fn try_execute(&self, sql: &str) -> Result<bool> {
        match self.client.batch_execute(sql).await {
            Ok(()) => Ok(true),
            Err(error) if error.code().is_some_and(|code| code.code() == crate::client::locks::TIMED_OUT) => Ok(false),
            Err(error) => Err(client_error(&self.server, &error)),
        }
    }

    pub async fn mark_log(&self) -> Result<Lsn> {
        self.value::<String>(sql::MARK_LOG, &[]).await?.parse()
    }

    fn unexpected(&self, cause: impl fmt::Display) -> Error {
        Error::fatal(format!("{} gave an unexpected answer: {cause}", self.server))
    }
}
