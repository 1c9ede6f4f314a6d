//! Signs a URL with AWS's Signature Version 4.
//!
//! object_store and `reqsign` sign URLs only as S3 wants them, with `UNSIGNED-PAYLOAD` in place of the body's hash.
//! Every other service wants the hash of the empty body.

use std::time::Duration;

use object_store::aws::AwsCredential;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqsign_core::time::Timestamp;
use ring::{digest, hmac};
use url::{Position, Url};

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub fn sign_url(
    keys: &AwsCredential,
    mut url: Url,
    service: &str,
    region: &str,
    valid_for: Duration,
    now: Timestamp,
) -> Url {
    let moment = now.format_iso8601();
    let scope = format!("{}/{region}/{service}/aws4_request", now.format_date());

    let mut pairs: Vec<(String, String)> =
        url.query_pairs().map(|(name, value)| (escape(&name), escape(&value))).collect();
    let mut add = |name: &str, value: &str| pairs.push((name.to_owned(), escape(value)));
    add("X-Amz-Algorithm", ALGORITHM);
    add("X-Amz-Credential", &format!("{}/{scope}", keys.key_id));
    add("X-Amz-Date", &moment);
    add("X-Amz-Expires", &valid_for.as_secs().to_string());
    add("X-Amz-SignedHeaders", "host");
    if let Some(token) = &keys.token {
        add("X-Amz-Security-Token", token);
    }
    pairs.sort();
    let query = pairs.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join("&");

    let path = if url.path().is_empty() { "/" } else { url.path() };
    let path = path.split('/').map(escape).collect::<Vec<_>>().join("/");
    let host = &url[Position::BeforeHost..Position::AfterPort];
    let request = format!("GET\n{path}\n{query}\nhost:{host}\n\nhost\n{}", hash(""));
    let to_sign = format!("{ALGORITHM}\n{moment}\n{scope}\n{}", hash(&request));

    let mut key = format!("AWS4{}", keys.secret_key).into_bytes();
    for part in scope.split('/') {
        key = sign(&key, part);
    }
    let signed_query = format!("{query}&X-Amz-Signature={}", hex::encode(sign(&key, &to_sign)));
    url.set_query(Some(&signed_query));
    url
}

fn escape(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

fn hash(text: &str) -> String {
    hex::encode(digest::digest(&digest::SHA256, text.as_bytes()))
}

fn sign(key: &[u8], text: &str) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes()).as_ref().to_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The signature is the one that botocore gives for the same request.
    #[test]
    fn a_token_for_rds_is_signed_as_amazons_library_signs_it() {
        let keys = AwsCredential { key_id: "ID".into(), secret_key: "secret".into(), token: Some("a/b+c=".into()) };
        let url = Url::parse("https://db.example.com:5432/?Action=connect&DBUser=ann%20lee").unwrap();
        let now = Timestamp::from_second(1_700_000_000).unwrap();
        let signed = sign_url(&keys, url, "rds-db", "eu-west-1", Duration::from_secs(900), now);
        let signature = signed.as_str().rsplit_once("&X-Amz-Signature=").unwrap().1;
        assert_eq!(signature, "ec4f95b0f064006ecfdee9a8fedbe92e1933d19b1379d3b42f5b04fa73c9b7be");
    }
}
