//! Sessions, their settings, and which errors are worth a retry.

use std::time::Duration;

use mysql_async::prelude::{FromRow, Queryable};
use mysql_async::{ClientIdentity, Conn, DriverError, OptsBuilder, SslOpts};
use openssl::pkcs12::Pkcs12;
use openssl::pkey::PKey;
use openssl::stack::Stack;
use openssl::x509::X509;
use pipeline_api::{Code, Error, Login, Result, SslMode, TableId};

use crate::position::offset::Head;

/// Fixes how values and literals are spelt, and keeps the server from giving up on a reader whose sinks are stalled.
const SETTINGS: &str = "SET NAMES utf8mb4, time_zone = '+00:00', sql_mode = 'ALLOW_INVALID_DATES', autocommit = 1, \
    sql_select_limit = 18446744073709551615, sql_big_selects = 1, net_write_timeout = 31536000, wait_timeout = 2147483, \
    lock_wait_timeout = 2";
/// The binlog has a generated invisible primary key whether or not the catalog is set to show it.
const SHOW_GENERATED_KEYS: &str = "/*!80030 SET show_gipk_in_create_table_and_information_schema = ON */";
const LONGEST_QUERY: Duration = Duration::from_secs(60);
const REPEATABLE_READ: &str = "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ";

/// The server's codes for a table that is not as a statement expects: altered, dropped, or its database gone.
const ALTERED: &[u16] = &[1049, 1054, 1146, 1412, 1615];
/// No free connection, shutdowns, killed queries, lock waits and lost connections.
const MAY_PASS: &[u16] = &[1040, 1053, 1158, 1159, 1160, 1161, 1203, 1205, 1213, 1317, 1927, 3169, 4031];

pub struct Session {
    pub conn: Conn,
    pub login: Login,
    pub is_mariadb: bool,
    /// Tells this server from any other that its name may lead to.
    pub server: String,
}

pub fn identifier(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

pub fn table_name(id: &TableId) -> String {
    id.parts().iter().map(|part| identifier(part)).collect::<Vec<_>>().join(".")
}

/// Text as a literal that no character in it can end.
pub fn string(text: &str) -> String {
    format!("_utf8mb4 X'{}'", hex::encode(text))
}

pub fn code(error: &mysql_async::Error) -> Option<u16> {
    if let mysql_async::Error::Server(reported) = error { Some(reported.code) } else { None }
}

pub fn is_altered(error: &mysql_async::Error) -> bool {
    code(error).is_some_and(|code| ALTERED.contains(&code))
}

pub fn failed(login: &Login, error: mysql_async::Error) -> Error {
    use mysql_async::Error::{Driver, Io, Server};
    match error {
        Server(reported) if MAY_PASS.contains(&reported.code) => {
            Error::new(Code::Busy, format!("{login}: {}", reported.message))
        }
        Server(reported) if reported.code == 1045 => {
            Error::new(Code::LoginRefused, format!("{login}: {}. Check `username` and `password`", reported.message))
        }
        Server(reported) => Error::new(Code::ServerRefused, format!("{login}: {}", reported.message)),
        Driver(DriverError::NoClientSslFlagFromServer) => login.lacks_tls(),
        Io(cause) => login.lost(cause),
        Driver(DriverError::ConnectionClosed) => {
            Error::new(Code::Unreachable, format!("{login}: the connection was closed"))
        }
        other => Error::new(Code::BadReply, format!("{login}: {other:.200}")),
    }
}

/// With no `ssl.ca`, the connection is encrypted and the certificate is not checked.
fn tls(login: &Login) -> Result<SslOpts> {
    let read = |path: &std::path::Path| std::fs::read(path).map_err(|cause| Error::io("read", path, cause));
    let tls = SslOpts::default().with_danger_accept_invalid_certs(login.ca.is_none()).with_disable_built_in_roots(true);
    let tls = tls.with_danger_skip_domain_validation(login.ssl != SslMode::VerifyFull);
    let tls = tls.with_root_certs(login.ca.iter().map(|ca| read(ca).map(Into::into)).collect::<Result<_>>()?);
    let Some((cert, key)) = &login.identity else { return Ok(tls) };
    // The client takes an identity in no other form.
    let archive = |certs: &[u8], key: &[u8]| {
        let mut certs = X509::stack_from_pem(certs).ok()?.into_iter();
        let mut chain = Stack::new().ok()?;
        let mut archive = Pkcs12::builder();
        let own = certs.next()?;
        let key = PKey::private_key_from_pem_passphrase(key, b"").ok()?;
        certs.try_for_each(|cert| chain.push(cert)).ok()?;
        archive.cert(&own).pkey(&key).ca(chain).build2("").and_then(|archive| archive.to_der()).ok()
    };
    let unfit = || Error::new(Code::Tls, "`ssl.cert` and `ssl.key` are not a PEM certificate and its unencrypted key");
    Ok(tls
        .with_client_identity(Some(ClientIdentity::new(archive(&read(cert)?, &read(key)?).ok_or_else(unfit)?.into()))))
}

impl Session {
    pub async fn connect(login: &Login) -> Result<Self> {
        let tls = tls(login)?;
        let options = |is_encrypted: bool| {
            (OptsBuilder::default().ip_or_hostname(&login.host).tcp_port(login.port))
                .user(Some(&login.user))
                .pass(Some(login.password.expose()))
                .prefer_socket(false)
                .tcp_keepalive(Some(Duration::from_secs(10)))
                .stmt_cache_size(0)
                // A row event can be larger than the server's own limit.
                .max_allowed_packet(Some(1 << 30))
                .ssl_opts(is_encrypted.then(|| tls.clone()))
                .init(vec![SETTINGS, REPEATABLE_READ])
        };
        let connect = async {
            match Conn::new(options(login.ssl != SslMode::Disable)).await {
                Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer))
                    if login.ssl == SslMode::Prefer =>
                {
                    Conn::new(options(false)).await
                }
                connected => connected,
            }
        };
        let conn = tokio::time::timeout(login.connect_timeout, connect).await.map_err(|_| login.timed_out())?;
        let mut session = Self {
            conn: conn.map_err(|error| failed(login, error))?,
            login: login.clone(),
            is_mariadb: false,
            server: String::new(),
        };
        session.is_mariadb = session.value::<String>("SELECT @@version").await?.contains("MariaDB");
        session
            .execute(if session.is_mariadb { "SET max_statement_time = 0" } else { "SET max_execution_time = 0" })
            .await?;
        if !session.is_mariadb {
            session.execute(SHOW_GENERATED_KEYS).await?;
        }
        let identity =
            if session.is_mariadb { "SELECT CONCAT('server_id ', @@server_id)" } else { "SELECT @@server_uuid" };
        session.server = session.value(identity).await?;
        Ok(session)
    }

    /// All sessions of a run must be on one server, because they compare offsets.
    pub async fn connect_to(login: &Login, server: &str) -> Result<Self> {
        let session = Self::connect(login).await?;
        if session.server == server {
            Ok(session)
        } else {
            Err(Error::new(Code::Unreachable, format!("{login} has become another server")))
        }
    }

    /// For short statements. Without a deadline, a connection that has gone silent would hold up the log for ever.
    pub async fn query(&mut self, sql: &str) -> mysql_async::Result<Vec<mysql_async::Row>> {
        let silent = |_| std::io::Error::other(format!("no answer for {LONGEST_QUERY:?}"));
        tokio::time::timeout(LONGEST_QUERY, self.conn.query(sql)).await.map_err(silent)?
    }

    pub async fn execute(&mut self, sql: &str) -> Result<()> {
        self.query(sql).await.map(drop).map_err(|error| failed(&self.login, error))
    }

    pub async fn rows<T: FromRow>(&mut self, sql: &str) -> Result<Vec<T>> {
        let rows = self.query(sql).await.map_err(|error| failed(&self.login, error))?;
        rows.into_iter().map(|row| T::from_row_opt(row).map_err(|_| self.unexpected())).collect()
    }

    pub async fn value<T: FromRow>(&mut self, sql: &str) -> Result<T> {
        self.rows(sql).await?.pop().ok_or_else(|| self.unexpected())
    }

    /// Each row as text, with NULL as an empty string, for statements whose columns vary with the version.
    pub async fn texts(&mut self, sql: &str) -> Result<Vec<Vec<String>>> {
        let text = |value| {
            if let mysql_async::Value::Bytes(bytes) = value {
                String::from_utf8_lossy(&bytes).into_owned()
            } else {
                String::new()
            }
        };
        Ok(self
            .rows::<mysql_async::Row>(sql)
            .await?
            .into_iter()
            .map(|row| row.unwrap().into_iter().map(text).collect())
            .collect())
    }

    /// The end of the binlog, which lies after every commit that is visible now.
    pub async fn head(&mut self) -> Result<Head> {
        let is_renamed = !self.is_mariadb && self.conn.server_version() >= (8, 2, 0);
        let mut status = self
            .texts(if is_renamed { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" })
            .await?
            .pop()
            .unwrap_or_default()
            .into_iter();
        let mut next = || status.next().unwrap_or_default();
        let file = next();
        let offset =
            next().parse().map_err(|_| Error::new(Code::ServerSetting, format!("{} writes no binlog", self.login)))?;
        Ok(Head { file, offset, only_databases: next(), ignored_databases: next(), gtids: next() })
    }

    fn unexpected(&self) -> Error {
        Error::new(Code::BadReply, format!("{} gave an unexpected answer", self.login))
    }

    /// Without a goodbye, the server counts an aborted client.
    pub async fn close(self) {
        let _ = self.conn.disconnect().await;
    }
}
