//! What the clients of all stores have in common.

use std::collections::HashMap;
use std::fmt::Display;
use std::time::Duration;

use object_store::RetryConfig;
use pipeline_api::{Code, Error, Result};

/// The client gives up soon, because recovery tries again for as long as it takes and tells the user that it does.
const MOST_RETRIES: usize = 3;
const RETRY_TIMEOUT: Duration = Duration::from_secs(10);

/// What a catalog says about storage, named as in Iceberg's Java library.
pub type Properties = HashMap<String, String>;

pub fn retries() -> RetryConfig {
    RetryConfig { max_retries: MOST_RETRIES, retry_timeout: RETRY_TIMEOUT, ..RetryConfig::default() }
}

pub fn unusable(bucket: &str, cause: impl Display) -> Error {
    Error::new(Code::InvalidFile, format!("the settings for bucket {bucket} do not work: {cause}"))
}

/// The settings go into HTTP headers, where the client may panic on a character that is not printable ASCII.
pub fn check_characters(setting: &str, value: &str) -> Result<()> {
    if value.chars().all(|character| character.is_ascii_graphic()) {
        return Ok(());
    }
    Err(Error::new(Code::InvalidFile, format!("{setting} has a space, a line break or an unusual character in it")))
}
