//! Turns the errors of other crates into ours.
//!
//! The Iceberg and Parquet crates call our storage, and wrap its errors in their own. Our error travels inside theirs
//! as a source, so that its code still says whether a retry may help.

use openssl::error::ErrorStack;
use pipeline_api::{Code, Error, Result, TableId, find_cause};

/// OpenSSL's `ERR_LIB_SSL`.
const SSL_LIBRARY: i32 = 20;
/// OpenSSL's `SSL_R_CERTIFICATE_VERIFY_FAILED`.
const VERIFY_FAILED: i32 = 134;
/// OpenSSL reports an alert from the other side as the alert's number plus this.
const ALERT_OFFSET: i32 = 1000;
/// The TLS alerts about a certificate that is missing, bad, unsupported, revoked, expired, unknown or unobtainable.
const CERTIFICATE_ALERTS: [i32; 10] = [41, 42, 43, 44, 45, 46, 111, 113, 114, 116];

/// Wraps an error about the file at `path`, so that it can pass through the Iceberg crate.
pub fn wrap(path: &str, error: Error) -> iceberg::Error {
    iceberg::Error::new(iceberg::ErrorKind::Unexpected, path).with_source(error)
}

pub trait OrCode<T> {
    /// Converts another crate's error. If that has [wrapped](wrap) one of ours, our code stays. Otherwise it gets
    /// `code`.
    fn or_code(self, code: Code) -> Result<T>;
}

impl<T, E: std::error::Error + 'static> OrCode<T> for Result<T, E> {
    fn or_code(self, code: Code) -> Result<T> {
        self.map_err(|cause| match find_cause::<Error>(&cause) {
            None => Error::new(code, cause.to_string()),
            Some(own) => {
                // The Iceberg crate prints a label before a source, where our messages have a colon after the path.
                let message = cause.to_string().replace(&format!(", source: {own}"), &format!(": {own}"));
                Error::new(own.code(), message)
            }
        })
    }
}

/// Says in which table an error happened. One that other tables cannot share is also narrowed to that table.
pub fn in_table(error: Error, id: &TableId) -> Error {
    let error = error.within(format!("Iceberg table {id}"));
    match error.code() {
        Code::UnsupportedTable
        | Code::SchemaChange
        | Code::DestinationTaken
        | Code::DestinationRolledBack
        | Code::DestinationChanged
        | Code::DestinationDamaged => error.of_table(id),
        _ => error,
    }
}

/// Whether a connection has failed because one side refused the other's certificate, which no retry changes.
pub fn is_certificate_refused(cause: &(dyn std::error::Error + 'static)) -> bool {
    let Some(stack) = find_cause::<ErrorStack>(cause) else {
        return false;
    };
    stack.errors().iter().any(|error| {
        let reason = error.reason_code();
        let is_about_certificate = reason == VERIFY_FAILED || CERTIFICATE_ALERTS.contains(&(reason - ALERT_OFFSET));
        error.library_code() == SSL_LIBRARY && is_about_certificate
    })
}

#[cfg(test)]
mod tests {
    use parquet::errors::ParquetError;

    use super::*;

    fn slow_down() -> iceberg::Error {
        wrap("s3://lake/file", Error::new(Code::Busy, "S3 answered SlowDown"))
    }

    #[test]
    fn a_wrapped_error_reads_as_its_path_and_its_message() {
        let error = Err::<(), _>(slow_down()).or_code(Code::Io).unwrap_err();
        assert_eq!(error.message(), "Unexpected => s3://lake/file: S3 answered SlowDown");
    }

    #[test]
    fn a_passing_fault_is_still_retried_after_parquet_and_iceberg_have_wrapped_it() {
        let outer = iceberg::Error::from(ParquetError::External(Box::new(slow_down())));
        assert_eq!(Err::<(), _>(outer).or_code(Code::Io).unwrap_err().code(), Code::Busy);
    }
}
