//! Parses the locations of objects and the addresses of servers.

const SCHEMES: [&str; 3] = ["s3://", "s3a://", "s3n://"];

/// Splits a location into its bucket and its key. Returns `None` if the location is not on S3.
pub fn split(location: &str) -> Option<(&str, &str)> {
    let rest = SCHEMES.iter().find_map(|scheme| location.strip_prefix(scheme))?;
    Some(rest.split_once('/').unwrap_or((rest, "")))
}

/// Whether the text is an HTTP or HTTPS address with no login in it, so that messages can show it.
pub fn is_web_address(text: &str) -> bool {
    let Ok(url) = url::Url::parse(text) else { return false };
    let has_login = !url.username().is_empty() || url.password().is_some();
    matches!(url.scheme(), "http" | "https") && !has_login && !text.contains(' ')
}
