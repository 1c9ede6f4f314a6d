//! The address of a Hive metastore.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use pipeline_api::{KeyKind, Options};
use url::Url;

const DEFAULT_PORT: u16 = 9083;

#[derive(Debug, Clone, Default)]
pub struct HiveConfig {
    /// Each is `HOST:PORT`. They serve the same metastore, and are tried in this order.
    pub addresses: Vec<String>,
    /// The index of the address with which the next client begins. One that takes connections and serves none is so
    /// left behind by a recovery.
    pub first: Arc<AtomicUsize>,
}

impl HiveConfig {
    pub fn read(options: &mut Options, uri_key: &'static str) -> Self {
        options.require(uri_key, "thrift://HOST:9083");
        let addresses = options.parsed(uri_key, KeyKind::Text, parse_addresses).unwrap_or_default();
        Self { addresses, first: Arc::default() }
    }
}

fn parse_addresses(text: &str) -> Result<Vec<String>, String> {
    let addresses: Option<Vec<String>> = text.split(',').map(parse_address).collect();
    addresses.ok_or_else(|| "write thrift://HOST:PORT, or several with commas between them".to_owned())
}

fn parse_address(text: &str) -> Option<String> {
    let url = Url::parse(text.trim()).ok()?;
    if url.scheme() != "thrift" || !url.username().is_empty() || url.password().is_some() {
        return None;
    }
    Some(format!("{}:{}", url.host_str()?, url.port().unwrap_or(DEFAULT_PORT)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn several_addresses_are_read_and_a_login_is_refused() {
        assert_eq!(parse_addresses("thrift://a:1, thrift://[::1]").unwrap(), ["a:1", "[::1]:9083"]);
        assert!(parse_addresses("thrift://me:secret@a:1").is_err());
        assert!(parse_addresses("http://a:1").is_err());
    }
}
