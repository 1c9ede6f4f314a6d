//! The numbers of the server's errors, and what each means for the pipeline.

use mysql_async::{DriverError, ServerError};
use pipeline_api::{Code, Error, Login};

pub const DATABASE_ACCESS_DENIED: u16 = 1044;
pub const TABLE_ACCESS_DENIED: u16 = 1142;
pub const COLUMN_ACCESS_DENIED: u16 = 1143;
pub const NO_SUCH_TABLE: u16 = 1146;
/// A statement has waited longer than `lock_wait_timeout`.
pub const LOCK_WAIT_TIMEOUT: u16 = 1205;
/// The user lacks a global privilege.
pub const PRIVILEGE_DENIED: u16 = 1227;
/// The server cannot send its binlog from the position that was asked for, or cannot go on sending it.
pub const BINLOG_READ_FAILED: u16 = 1236;
pub const MARIADB_STATEMENT_TIMEOUT: u16 = 1969;
pub const MYSQL_STATEMENT_TIMEOUT: u16 = 3024;

pub const NO_SUCH_SESSION: u16 = 1094;

pub const DENIALS: &[u16] =
    &[DATABASE_ACCESS_DENIED, TABLE_ACCESS_DENIED, COLUMN_ACCESS_DENIED, PRIVILEGE_DENIED, NOT_SESSION_OWNER];
/// A unique key or a foreign key has refused a row because of another.
pub const CONFLICTS_OF_ROWS: &[u16] = &[1062, 1169, 1216, 1217, 1451, 1452, 1586, 1761, 1762, 3008];
/// A value is NULL, out of range, cut, unreadable, not JSON, or not in its character set.
pub const BAD_VALUES: &[u16] = &[1048, 1263, 1264, 1265, 1292, 1366, 1406, 1416, 3140, 3157, 3854, 3988];
/// A row is too large, fits no partition, or is refused by a trigger, a spatial reference or a CHECK.
const BAD_ROWS: &[u16] = &[1118, 1526, 1644, 3643, 3819, 4025];
/// Another session has just created the table, or the server is read-only, as it is for a while in a failover.
pub const RACES_OF_WRITERS: &[u16] = &[1050, 1290, 1792, 1836];

const NOT_SESSION_OWNER: u16 = 1095;
const OUT_OF_MEMORY: u16 = 1037;
const TOO_MANY_CONNECTIONS: u16 = 1040;
const OUT_OF_RESOURCES: u16 = 1041;
const LOGIN_DENIED: u16 = 1045;
const UNKNOWN_DATABASE: u16 = 1049;
const SERVER_SHUTDOWN: u16 = 1053;
const UNKNOWN_COLUMN: u16 = 1054;
const CANNOT_CREATE_THREAD: u16 = 1135;
const CONNECTION_ABORTED: u16 = 1152;
const NETWORK_READ_FAILED: u16 = 1158;
const NETWORK_READ_TIMEOUT: u16 = 1159;
const NETWORK_WRITE_FAILED: u16 = 1160;
const NETWORK_WRITE_TIMEOUT: u16 = 1161;
const NEW_CONNECTION_ABORTED: u16 = 1184;
const TOO_MANY_USER_CONNECTIONS: u16 = 1203;
const DEADLOCK: u16 = 1213;
/// The account has reached one of its own limits, such as `MAX_USER_CONNECTIONS`.
const USER_LIMIT_REACHED: u16 = 1226;
const QUERY_INTERRUPTED: u16 = 1317;
const TABLE_DEFINITION_CHANGED: u16 = 1412;
const NEEDS_REPREPARE: u16 = 1615;
const CONNECTION_KILLED: u16 = 1927;
const OFFLINE_MODE: u16 = 3032;
const SERVER_UNAVAILABLE: u16 = 3168;
const SESSION_KILLED: u16 = 3169;
const IDLE_TIMEOUT: u16 = 4031;

/// The errors that may pass by themselves.
const TRANSIENT: &[u16] = &[
    TOO_MANY_CONNECTIONS,
    TOO_MANY_USER_CONNECTIONS,
    USER_LIMIT_REACHED,
    OUT_OF_MEMORY,
    OUT_OF_RESOURCES,
    CANNOT_CREATE_THREAD,
    SERVER_SHUTDOWN,
    SERVER_UNAVAILABLE,
    OFFLINE_MODE,
    CONNECTION_ABORTED,
    NEW_CONNECTION_ABORTED,
    NETWORK_READ_FAILED,
    NETWORK_READ_TIMEOUT,
    NETWORK_WRITE_FAILED,
    NETWORK_WRITE_TIMEOUT,
    IDLE_TIMEOUT,
    LOCK_WAIT_TIMEOUT,
    DEADLOCK,
    QUERY_INTERRUPTED,
    CONNECTION_KILLED,
    SESSION_KILLED,
];

/// Whether the server has reported the error, with one of these numbers.
pub fn is_any(error: &mysql_async::Error, numbers: &[u16]) -> bool {
    matches!(error, mysql_async::Error::Server(reported) if numbers.contains(&reported.code))
}

/// Whether a row was refused for its own values.
pub fn is_bad_row(reported: &ServerError) -> bool {
    reported.state.starts_with("22") || BAD_VALUES.contains(&reported.code) || BAD_ROWS.contains(&reported.code)
}

/// Whether a table is not as the statement expects, because it was altered or dropped, or its database is gone.
pub fn is_table_altered(error: &mysql_async::Error) -> bool {
    is_any(error, &[UNKNOWN_DATABASE, UNKNOWN_COLUMN, NO_SUCH_TABLE, TABLE_DEFINITION_CHANGED, NEEDS_REPREPARE])
}

/// Whether a statement has failed because its table has been altered, or because another session has locked it.
pub fn is_table_altered_or_locked(error: &mysql_async::Error) -> bool {
    is_table_altered(error) || is_any(error, &[LOCK_WAIT_TIMEOUT])
}

/// The error for a failure of the server, the network or the driver.
pub fn to_error(login: &Login, error: mysql_async::Error) -> Error {
    use mysql_async::Error::{Driver, Io, Server};
    match error {
        Server(reported) => server_error(login, &reported),
        Io(cause) => login.lost(cause),
        Driver(DriverError::NoClientSslFlagFromServer) => login.lacks_tls(),
        Driver(DriverError::CleartextPluginDisabled) => {
            let message = format!("{login} asks for this user's password in clear, which is not supported");
            Error::new(Code::LoginRefused, message)
                .with_fix("for an IAM user of RDS, set `authentication: rds-iam` in place of `password`")
        }
        Driver(DriverError::ConnectionClosed) => {
            Error::new(Code::Unreachable, format!("{login}: the connection was closed"))
        }
        other => Error::new(Code::BadReply, format!("{login}: {other:.200}")),
    }
}

fn server_error(login: &Login, reported: &ServerError) -> Error {
    let message = format!("{login}: {}", reported.message);
    match reported.code {
        LOGIN_DENIED => Error::new(Code::LoginRefused, format!("{message}. {}", login.advice())),
        number if TRANSIENT.contains(&number) => Error::new(Code::Busy, message),
        // Later releases have further numbers for offline mode, which say who has set it and why.
        _ if reported.message.contains("in offline mode") => Error::new(Code::Busy, message),
        _ => Error::new(Code::ServerRefused, message),
    }
}
