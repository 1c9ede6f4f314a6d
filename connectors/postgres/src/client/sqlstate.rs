//! The SQLSTATE codes of the server's errors, and what each means for the pipeline.

use pipeline_api::{Code, Error};

use super::server::Server;

/// A statement has waited longer than `lock_timeout`.
pub const LOCK_NOT_AVAILABLE: &str = "55P03";
pub const UNDEFINED_TABLE: &str = "42P01";
pub const INVALID_SCHEMA_NAME: &str = "3F000";
pub const SYNTAX_ERROR: &str = "42601";
pub const READ_ONLY_TRANSACTION: &str = "25006";

const RESTRICT_VIOLATION: &str = "23001";
const FOREIGN_KEY_VIOLATION: &str = "23503";
const UNIQUE_VIOLATION: &str = "23505";
const EXCLUSION_VIOLATION: &str = "23P01";
const NOT_NULL_VIOLATION: &str = "23502";
const CHECK_VIOLATION: &str = "23514";
/// A trigger has raised an exception.
const RAISED_EXCEPTION: &str = "P0001";
/// For example, a value is too large for an index.
const PROGRAM_LIMIT_EXCEEDED: &str = "54000";
const DATA_EXCEPTION_CLASS: &str = "22";
const DUPLICATE_SCHEMA: &str = "42P06";
const DUPLICATE_TABLE: &str = "42P07";

const ADMIN_SHUTDOWN: &str = "57P01";
const CRASH_SHUTDOWN: &str = "57P02";
const CANNOT_CONNECT_NOW: &str = "57P03";
const QUERY_CANCELED: &str = "57014";
const IDLE_SESSION_TIMEOUT: &str = "57P05";
const IDLE_IN_TRANSACTION_TIMEOUT: &str = "25P03";
const TRANSACTION_TIMEOUT: &str = "25P04";
const INSUFFICIENT_RESOURCES: &str = "53000";
const DISK_FULL: &str = "53100";
const OUT_OF_MEMORY: &str = "53200";
const TOO_MANY_CONNECTIONS: &str = "53300";
/// Another server process still has the slot.
const OBJECT_IN_USE: &str = "55006";
const SERIALIZATION_FAILURE: &str = "40001";
const DEADLOCK_DETECTED: &str = "40P01";
const PROTOCOL_VIOLATION: &str = "08P01";
const INVALID_PASSWORD: &str = "28P01";
const INVALID_AUTHORIZATION: &str = "28000";
const UNKNOWN_DATABASE: &str = "3D000";
const INSUFFICIENT_PRIVILEGE: &str = "42501";

/// Every SQLSTATE about a failed connection starts with this.
const CONNECTION_EXCEPTION_CLASS: &str = "08";

/// Whether a row was refused because of another row.
pub fn is_conflict_of_rows(sqlstate: &str) -> bool {
    matches!(sqlstate, RESTRICT_VIOLATION | FOREIGN_KEY_VIOLATION | UNIQUE_VIOLATION | EXCLUSION_VIOLATION)
}

/// Whether a row was refused for its own values.
pub fn is_bad_row(sqlstate: &str) -> bool {
    sqlstate.starts_with(DATA_EXCEPTION_CLASS)
        || matches!(sqlstate, NOT_NULL_VIOLATION | CHECK_VIOLATION | RAISED_EXCEPTION | PROGRAM_LIMIT_EXCEEDED)
}

/// Whether a CREATE has failed because another session was first.
pub fn is_duplicate(sqlstate: &str) -> bool {
    matches!(sqlstate, UNIQUE_VIOLATION | DUPLICATE_SCHEMA | DUPLICATE_TABLE)
}

/// The error for a failure that the server has reported.
pub fn to_error(server: &Server, sqlstate: &str, message: &str) -> Error {
    let code = code(sqlstate);
    if code == Code::LoginRefused && server.login.tokens.is_some() {
        return Error::new(code, format!("{server}: {message}. {}", server.login.advice()));
    }
    // RDS checks IAM tokens through PAM, and takes no password from a role that has `rds_iam`.
    if code == Code::LoginRefused && message.starts_with("PAM ") {
        let advice = "Check `username` and `password`. On RDS, a member of rds_iam needs `authentication: rds-iam`";
        return Error::new(code, format!("{server}: {message}. {advice}"));
    }
    Error::new(code, format!("{server}: {message}{}", advice(sqlstate)))
}

fn code(sqlstate: &str) -> Code {
    match sqlstate {
        ADMIN_SHUTDOWN | CRASH_SHUTDOWN => Code::Unreachable,
        IDLE_SESSION_TIMEOUT | IDLE_IN_TRANSACTION_TIMEOUT | TRANSACTION_TIMEOUT => Code::Unreachable,
        CANNOT_CONNECT_NOW | QUERY_CANCELED | OBJECT_IN_USE | LOCK_NOT_AVAILABLE => Code::Busy,
        INSUFFICIENT_RESOURCES | DISK_FULL | OUT_OF_MEMORY | TOO_MANY_CONNECTIONS => Code::Busy,
        SERIALIZATION_FAILURE | DEADLOCK_DETECTED => Code::Conflict,
        // We name only tables that the catalog has shown, so this one was dropped between two statements.
        UNDEFINED_TABLE | INVALID_SCHEMA_NAME => Code::Conflict,
        INVALID_PASSWORD | INVALID_AUTHORIZATION => Code::LoginRefused,
        UNKNOWN_DATABASE => Code::NotFound,
        INSUFFICIENT_PRIVILEGE => Code::PermissionDenied,
        PROTOCOL_VIOLATION => Code::ServerRefused,
        _ if sqlstate.starts_with(CONNECTION_EXCEPTION_CLASS) => Code::Unreachable,
        _ => Code::ServerRefused,
    }
}

fn advice(sqlstate: &str) -> &'static str {
    match sqlstate {
        INVALID_PASSWORD => ". Check `username` and `password`",
        INVALID_AUTHORIZATION => ". Check `username` and `ssl.mode`, and that pg_hba.conf admits this host",
        UNKNOWN_DATABASE => ". The first part of each name in `tables` is the database",
        INSUFFICIENT_PRIVILEGE => ". `pipeline validate --connect` prints the grants that are missing",
        _ => "",
    }
}
