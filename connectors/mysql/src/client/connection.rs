//! Opens the driver's connection, with the settings that MySQL and MariaDB have in common.

use std::time::Duration;

use mysql_async::{Conn, DriverError, OptsBuilder, SslOpts};
use pipeline_api::{Login, Result, Secret, SslMode};

use super::{errors, tls};

/// These fix the text of values and literals, and keep the server from giving up on a reader whose sinks are stalled.
const SETTINGS: &str = "SET NAMES utf8mb4, time_zone = '+00:00', sql_mode = 'ALLOW_INVALID_DATES', autocommit = 1, \
    sql_select_limit = 18446744073709551615, sql_big_selects = 1, net_write_timeout = 31536000, wait_timeout = 2147483, \
    lock_wait_timeout = 2";
const REPEATABLE_READ: &str = "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ";

const KEEPALIVE: Duration = Duration::from_secs(10);
/// A row event can be larger than the server's own limit.
const MAX_PACKET_BYTES: usize = 1 << 30;

pub async fn open(login: &Login) -> Result<Conn> {
    let tls = tls::options(login)?;
    let password = login.password().await?;
    tracing::debug!("connecting to {login}, and sending {SETTINGS}; {REPEATABLE_READ}");
    tokio::time::timeout(login.connect_timeout, connect(login, &password, tls))
        .await
        .map_err(|_| login.timed_out())?
        .map_err(|error| errors::to_error(login, error))
}

async fn connect(login: &Login, password: &Secret, tls: SslOpts) -> mysql_async::Result<Conn> {
    if login.ssl == SslMode::Disable {
        return Conn::new(driver_options(login, password, None)).await;
    }
    match Conn::new(driver_options(login, password, Some(tls))).await {
        Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer)) if login.ssl == SslMode::Prefer => {
            tracing::debug!("{login} does not offer TLS, so the connection is made without it");
            Conn::new(driver_options(login, password, None)).await
        }
        outcome => outcome,
    }
}

fn driver_options(login: &Login, password: &Secret, tls: Option<SslOpts>) -> OptsBuilder {
    // The server asks for a token as it is. It never gets a password that way, and gets nothing that way without TLS.
    let may_send_in_clear = login.tokens.is_some() && tls.is_some();
    OptsBuilder::default()
        .ip_or_hostname(&login.host)
        .tcp_port(login.port)
        .user(Some(&login.user))
        .pass(Some(password.expose()))
        .enable_cleartext_plugin(may_send_in_clear)
        .prefer_socket(false)
        .tcp_keepalive(Some(KEEPALIVE))
        .stmt_cache_size(0)
        .max_allowed_packet(Some(MAX_PACKET_BYTES))
        .ssl_opts(tls)
        .init(vec![SETTINGS, REPEATABLE_READ])
}
