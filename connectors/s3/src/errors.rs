//! Tells what a failed request to an object store means.

use object_store::RetryError;
use object_store::client::HttpError;
use pipeline_api::{Code, Error, find_cause, root_cause};

use crate::address::Store;

/// Turns the client's error into the pipeline's. The message keeps only the status or the error code of a reply, since
/// the rest may repeat keys and tokens.
pub fn failure(store: Store, cause: &object_store::Error) -> Error {
    // Our own error comes back through the client if a login has failed, for example.
    if let Some(own) = find_cause::<Error>(cause) {
        return own.clone();
    }
    if store == Store::S3 && is_wrong_region(cause) {
        return wrong_region(cause);
    }

    let Some(status) = status(cause) else { return failure_without_reply(store, cause) };
    if cause.to_string().contains("Error performing token request") {
        // Azure's metadata service answers 404 and 410 while it is being updated.
        let passes = classify(status, None) == Code::Busy || (store == Store::Azure && matches!(status, 404 | 410));
        let message = format!("cannot get a token for {}: its issuer answered with status {status}", store.name());
        return Error::new(if passes { Code::Busy } else { Code::LoginRefused }, message);
    }
    let reply_code = element(cause, "Code");
    let answer = match reply_code {
        Some(reply_code) => format!("{} answered {reply_code}", store.name()),
        None => format!("{} answered with status {status}", store.name()),
    };
    let code = classify(status, reply_code);
    let message = match reply_code {
        Some("NoSuchBucket") => "there is no such bucket. Create it".to_owned(),
        Some("ContainerNotFound") => "there is no such container. Create it".to_owned(),
        _ if code == Code::NotFound => "there is no such object".to_owned(),
        _ if code == Code::Busy => answer,
        _ if store == Store::S3 => format!("{answer}. Check the endpoint, the region, the keys and their rights"),
        _ => format!("{answer}. Check the endpoint, the login and its rights"),
    };
    Error::new(code, message)
}

/// Whether the store has answered with an error that other keys might not get.
pub fn is_refusal(cause: &object_store::Error) -> bool {
    let Some(status) = status(cause) else { return false };
    let code = classify(status, element(cause, "Code"));
    matches!(status, 400 | 401 | 403) && !matches!(code, Code::Busy | Code::NotFound) && !is_wrong_region(cause)
}

/// The HTTP status of the reply, if there was one.
pub fn status(cause: &object_store::Error) -> Option<u16> {
    find_cause::<RetryError>(cause)?.status().map(|status| status.as_u16())
}

/// The word in an element of the reply's XML body, such as `AccessDenied` in `Code`.
fn element<'a>(cause: &'a object_store::Error, name: &str) -> Option<&'a str> {
    let body = find_cause::<RetryError>(cause)?.body()?;
    let (_, rest) = body.split_once(format!("<{name}>").as_str())?;
    let (word, _) = rest.split_once('<')?;
    let is_word = word.chars().all(|character| character.is_ascii_alphanumeric() || ".-_".contains(character));
    is_word.then_some(word)
}

fn classify(status: u16, reply_code: Option<&str>) -> Code {
    // Each store has error codes of its own for a fault that passes, but they agree on the HTTP status.
    if matches!(status, 408 | 429 | 500 | 502..=599) {
        return Code::Busy;
    }
    match reply_code.unwrap_or_default() {
        "InternalError" | "ServiceUnavailable" | "SlowDown" | "RequestTimeout" | "OperationAborted" => Code::Busy,
        // The next try gets a new token.
        "ExpiredToken" => Code::Busy,
        "NoSuchBucket" | "NoSuchKey" | "ContainerNotFound" | "BlobNotFound" => Code::NotFound,
        "InvalidAccessKeyId" | "SignatureDoesNotMatch" | "InvalidToken" | "AuthenticationFailed" => Code::LoginRefused,
        "AccessDenied" => Code::PermissionDenied,
        "" if status == 404 => Code::NotFound,
        _ if status == 401 => Code::LoginRefused,
        _ if status == 403 => Code::PermissionDenied,
        _ => Code::ServerRefused,
    }
}

/// S3 redirects to nowhere if it is asked in another region than the bucket's, and refuses a signature that was made
/// for another region than its own.
fn is_wrong_region(cause: &object_store::Error) -> bool {
    // The client keeps no status for such a redirect, and its only other error without one is that of the connection.
    let is_bare_redirect = find_cause::<RetryError>(cause).is_some()
        && status(cause).is_none()
        && find_cause::<HttpError>(cause).is_none();
    match element(cause, "Code") {
        Some("PermanentRedirect" | "IllegalLocationConstraintException" | "InvalidRegion") => true,
        Some("AuthorizationHeaderMalformed") => element(cause, "Region").is_some(),
        _ => is_bare_redirect,
    }
}

fn wrong_region(cause: &object_store::Error) -> Error {
    let region = element(cause, "Region").map_or("another region".to_owned(), |name| format!("region {name:.40}"));
    let message = format!(
        "the bucket is in {region}. Set its region in `catalog.properties.client.region` for tables, in \
         `state.s3.region` for the state, or in AWS_REGION"
    );
    Error::new(Code::ServerSetting, message)
}

fn failure_without_reply(store: Store, cause: &object_store::Error) -> Error {
    let name = store.name();
    let reason = root_cause(cause);
    // The HTTP client has no kind of error for this, and its TLS library differs between systems.
    if reason.contains("certificate verify failed") {
        let message = format!(
            "the certificate of {name} is not trusted, or is for another host. Name its authority in SSL_CERT_FILE"
        );
        return Error::new(Code::Tls, message);
    }

    // A delete goes in a batch, which succeeds. Only the client's words have the answer: Azure's status, or S3's code.
    if reason.contains(" request failed for key ")
        && let Some((_, answer)) = reason.trim_end_matches(')').rsplit_once("(code: ")
    {
        let code = match answer.parse() {
            Ok(status) => classify(status, None),
            Err(_) => classify(200, Some(answer)),
        };
        let advice =
            if code == Code::Busy { "" } else { ". Check that the login may delete, and that nothing locks it" };
        return Error::new(code, format!("{name} answered {answer:.60}{advice}"));
    }

    let code = match cause {
        object_store::Error::Generic { .. } => {
            return Error::new(Code::Unreachable, format!("{name} did not answer: {reason}"));
        }
        object_store::Error::NotFound { .. } => Code::NotFound,
        object_store::Error::PermissionDenied { .. } => Code::PermissionDenied,
        object_store::Error::Unauthenticated { .. } => Code::LoginRefused,
        object_store::Error::InvalidPath { .. } => Code::InvalidFile,
        _ => Code::ServerRefused,
    };
    Error::new(code, cause.to_string())
}
