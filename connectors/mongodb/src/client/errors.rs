//! Gives the driver's errors our codes.

use std::fmt::Display;

use mongodb::error::ErrorKind;
use pipeline_api::{Code, Error};
use pipeline_cdc::SKIP_LOG;

/// The server's codes are those of `error_codes.yml` in its source.
fn code_of(server_code: i32) -> Code {
    match server_code {
        // HostUnreachable, HostNotFound, NetworkTimeout and SocketException.
        6 | 7 | 89 | 9001 => Code::Unreachable,
        // An election or a shutdown: the member is not the primary, or has interrupted the command or lost its cursor.
        43 | 91 | 133 | 134 | 189 | 237 | 10107 | 11600 | 11601 | 11602 | 13435 | 13436 => Code::Busy,
        // Timeouts, a key for the cluster time that is not there yet, and too many requests.
        24 | 50 | 211 | 234 | 262 | 462 => Code::Busy,
        // The collection has been dropped, renamed or replaced, or a capped one has overtaken its reader.
        26 | 136 | 166 | 175 | 361 => Code::Conflict,
        // Unauthorized, also as Atlas says it.
        13 | 8000 => Code::PermissionDenied,
        18 => Code::LoginRefused,
        // ChangeStreamHistoryLost.
        286 => Code::LogLost,
        _ => Code::ServerRefused,
    }
}

/// `server` names the replica set, without its login.
pub fn describe(server: &str, cause: &mongodb::error::Error) -> Error {
    let (code, cause) = match &*cause.kind {
        ErrorKind::Command(refusal) => (code_of(refusal.code), shorten(&refusal.message)),
        ErrorKind::Authentication { .. } => (Code::LoginRefused, "the login was refused".to_owned()),
        ErrorKind::InvalidTlsConfig { message, .. } => (Code::Tls, format!("a TLS file cannot be used: {message}")),
        ErrorKind::ServerSelection { message, .. }
            if message.contains("SSL routines") && message.contains("certificate") =>
        {
            (Code::Tls, first_member_error(message))
        }
        ErrorKind::ServerSelection { message, .. } => (Code::Unreachable, first_member_error(message)),
        kind @ (ErrorKind::Io(_) | ErrorKind::ConnectionPoolCleared { .. } | ErrorKind::DnsResolve { .. }) => {
            (Code::Unreachable, kind.to_string())
        }
        kind @ ErrorKind::IncompatibleServer { .. } => (Code::ServerSetting, kind.to_string()),
        kind @ ErrorKind::InvalidArgument { .. } => (Code::InvalidFile, kind.to_string()),
        kind => (Code::BadReply, kind.to_string()),
    };

    let error = Error::new(code, format!("{server}: {cause}"));
    match code {
        Code::LoginRefused => error.with_fix("check `username` and `password`, and `authSource` in `uri`"),
        Code::Tls => {
            error.with_fix("name the server's authority with `tlsCAFile` in `uri`, and use a host of its certificate")
        }
        Code::PermissionDenied => error.with_fix(
            "log in as a user with the role `read` on the database, or `readAnyDatabase` if `tables` spans several",
        ),
        Code::LogLost => {
            Error::new(code, format!("{server}: the oplog no longer reaches back to the pipeline's position"))
                .with_fix(format!("{SKIP_LOG}. `replSetResizeOplog` makes the server keep more"))
        }
        _ => error,
    }
}

/// A refusal may repeat the whole command, with the keys in it.
fn shorten(message: &str) -> String {
    let start = message.split(" to execute command").next().unwrap_or(message);
    format!("{start:.300}")
}

/// The driver describes every member at length. The first one's error tells most.
fn first_member_error(topology: &str) -> String {
    match topology.split_once("Error: ") {
        Some((_, rest)) => {
            let cause = rest.split(", labels:").next().unwrap_or(rest).trim_start_matches("Kind: ");
            format!("no primary can be reached: {cause:.300}")
        }
        None => "it has no primary, or `replicaSet` in `uri` names another set".to_owned(),
    }
}

pub fn bad_reply(cause: impl Display) -> Error {
    Error::new(Code::BadReply, format!("a reply of MongoDB cannot be read: {cause}"))
}
