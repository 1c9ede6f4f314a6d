//! Tells what a failed login means. A message never has the text of a reply, since that may repeat keys and tokens.

use object_store::RetryError;
use pipeline_core::{Code, Error, Result, find_cause, root_cause};
use reqsign_aws_v4::Credential;
use reqsign_core::ErrorKind;

/// STS sends these with status 400, although they pass.
const PASSING: [&str; 3] = ["Throttling", "RequestLimitExceeded", "IDPCommunicationError"];

/// Turns the error of a provider of keys into the pipeline's.
pub fn failure(cause: &object_store::Error) -> Error {
    if let Some(own) = find_cause::<Error>(cause) {
        return own.clone();
    }

    let what = "cannot get AWS keys from the environment, the container or the machine";
    let Some(status) = find_cause::<RetryError>(cause).and_then(RetryError::status) else {
        return Error::new(Code::Unreachable, format!("{what}: {}", root_cause(cause)));
    };
    let status = status.as_u16();
    let body = find_cause::<RetryError>(cause).and_then(RetryError::body).unwrap_or_default();
    if matches!(status, 408 | 429 | 500..=599) || PASSING.iter().any(|code| body.contains(&format!("<Code>{code}"))) {
        return Error::new(Code::Busy, format!("{what}: the server answered {status}"));
    }
    let message = format!("{what}: the server answered {status}. Check the role, or set keys or a profile");
    Error::new(Code::LoginRefused, message)
}

/// Takes the outcome of one of `reqsign`'s providers. `what` says what has failed, and `advice` what to do about it.
pub fn keys_or_error(
    outcome: reqsign_core::Result<Option<Credential>>,
    what: &str,
    advice: &str,
) -> Result<Credential> {
    let cause = match outcome {
        Ok(Some(keys)) => return Ok(keys),
        Ok(None) => return Err(Error::new(Code::LoginRefused, format!("{what}. {advice}"))),
        Err(cause) => cause,
    };

    let reply_code = cause.context().iter().find_map(|line| line.strip_prefix("error_code: "));
    let reason = match (reply_code, cause.kind()) {
        (Some(code), _) => format!("AWS answered {code:.60}"),
        (None, ErrorKind::Unexpected) => "AWS did not answer, or not as expected".to_owned(),
        (None, kind) => kind.to_string(),
    };
    if cause.is_retryable() || reply_code.is_some_and(|code| PASSING.contains(&code)) {
        Err(Error::new(Code::Unreachable, format!("{what}: {reason}")))
    } else {
        Err(Error::new(Code::LoginRefused, format!("{what}: {reason}. {advice}")))
    }
}
