//! The settings of every connection, whatever the server's or the role's defaults are.

use std::time::Duration;

/// The options that a connection starts with.
///
/// - The first six fix the text form of values, which [`crate::types::decode`] relies on.
/// - With `row_security` off, a policy that would hide rows is an error.
/// - With `synchronous_commit=local`, a mark in the log waits for no standby.
/// - The `lock_timeout` is below the server's usual `deadlock_timeout`. So in a deadlock we give up before the server
///   can pick an application's transaction as the victim.
pub const STARTUP_OPTIONS: &str = "-c DateStyle=ISO,YMD -c TimeZone=UTC -c IntervalStyle=postgres -c extra_float_digits=3 \
    -c bytea_output=hex -c standard_conforming_strings=on -c row_security=off -c synchronous_commit=local \
    -c statement_timeout=0 -c lock_timeout=400ms -c idle_session_timeout=0 -c idle_in_transaction_session_timeout=0 \
    -c default_transaction_read_only=off -c default_transaction_isolation=read\\ committed -c jit=off \
    -c max_parallel_workers_per_gather=0";

/// A key such as `citext` sorts by operators in its extension's schema. Without that schema on the path, `>` would fall
/// back to `text` and disagree with `ORDER BY`.
pub const SET_SEARCH_PATH: &str = "\
    SELECT pg_catalog.set_config('search_path', COALESCE(pg_catalog.string_agg(DISTINCT pg_catalog.quote_ident(nspname), ','), ''), false) \
    FROM pg_catalog.pg_opclass JOIN pg_catalog.pg_namespace n ON n.oid = opcnamespace WHERE nspname <> 'pg_catalog'";

/// Makes a busy or waiting server process notice that we have gone. Only servers on Linux accept the setting.
pub const SET_CONNECTION_CHECK: &str =
    "SELECT set_config('client_connection_check_interval', '250ms', false) WHERE version() ~* 'linux'";

/// Only servers from version 17 on have this setting, and an older one would refuse it among the startup options.
pub const SET_NO_TRANSACTION_TIMEOUT: &str = "SELECT set_config('transaction_timeout', '0', false) \
    WHERE current_setting('server_version_num')::int >= 170000";

/// Makes a SQL_ASCII database send its bytes unchecked, and any other send UTF-8. It returns the encoding that it has set.
pub const SET_CLIENT_ENCODING: &str = "SELECT set_config('client_encoding', \
    CASE current_setting('server_encoding') WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END, false)";

/// The idle time before the first TCP keepalive, and the time between later ones.
pub const KEEPALIVE: Duration = Duration::from_secs(10);

/// The encoding in which the server sends the values of rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    /// The server converts all text to UTF-8.
    Utf8,
    /// The text may hold any bytes, so it must be checked. See [`crate::types::encoding`].
    SqlAscii,
}

impl Encoding {
    /// The encoding that we get from a database which stores its text in the named one.
    pub fn of_database(name: &str) -> Self {
        if name == "SQL_ASCII" { Self::SqlAscii } else { Self::Utf8 }
    }
}
