//! Tells what a failed request to S3 means.

use object_store::RetryError;
use pipeline_api::{Code, Error, find_cause, root_cause};

/// Turns the client's error into the pipeline's. The message keeps only the error code of a reply's body, since the rest
/// may repeat keys and tokens.
pub fn failure(cause: &object_store::Error) -> Error {
    // The request was never sent, since its keys or its signature could not be had.
    if let Some(own) = find_cause::<Error>(cause) {
        return own.clone();
    }
    let Some(reply_code) = reply_code(cause) else { return failure_without_code(cause) };

    let code = if is_busy(cause) { Code::Busy } else { classify(reply_code) };
    let message = match reply_code {
        "NoSuchBucket" => "there is no such bucket. Create it".to_owned(),
        "NoSuchKey" => "there is no such object".to_owned(),
        _ if code == Code::Busy => format!("S3 answered {reply_code}"),
        _ => format!("S3 answered {reply_code}. Check the endpoint, the region, the keys and their rights"),
    };
    Error::new(code, message)
}

/// Whether S3 has answered with an error that other keys might not get.
pub fn is_refusal(cause: &object_store::Error) -> bool {
    reply_code(cause).is_some_and(|reply_code| classify(reply_code) != Code::NotFound) && !is_busy(cause)
}

/// Each store has error codes of its own for a fault that passes, but they agree on the HTTP status.
fn is_busy(cause: &object_store::Error) -> bool {
    let status = find_cause::<RetryError>(cause).and_then(RetryError::status);
    status.is_some_and(|status| matches!(status.as_u16(), 408 | 429 | 500 | 502..=599))
}

/// The error code in the XML body of S3's reply, such as `AccessDenied`.
fn reply_code(cause: &object_store::Error) -> Option<&str> {
    let body = find_cause::<RetryError>(cause)?.body()?;
    let (_, rest) = body.split_once("<Code>")?;
    let (code, _) = rest.split_once("</Code>")?;
    Some(code)
}

fn classify(reply_code: &str) -> Code {
    match reply_code {
        "InternalError" | "ServiceUnavailable" | "SlowDown" | "RequestTimeout" | "OperationAborted" => Code::Busy,
        // The next try gets a new token.
        "ExpiredToken" => Code::Busy,
        "NoSuchBucket" | "NoSuchKey" => Code::NotFound,
        "InvalidAccessKeyId" | "SignatureDoesNotMatch" | "InvalidToken" => Code::LoginRefused,
        "AccessDenied" => Code::PermissionDenied,
        _ => Code::ServerRefused,
    }
}

/// Handles a request that got no reply, or a reply with no body, as that to a HEAD request is.
fn failure_without_code(cause: &object_store::Error) -> Error {
    let code = match cause {
        object_store::Error::Generic { .. } => {
            return Error::new(Code::Unreachable, format!("S3 did not answer: {}", root_cause(cause)));
        }
        object_store::Error::NotFound { .. } => Code::NotFound,
        object_store::Error::PermissionDenied { .. } => Code::PermissionDenied,
        object_store::Error::Unauthenticated { .. } => Code::LoginRefused,
        object_store::Error::InvalidPath { .. } => Code::InvalidFile,
        _ => Code::ServerRefused,
    };
    Error::new(code, cause.to_string())
}
