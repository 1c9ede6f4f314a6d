//! A guess at whether a value of the file, with nothing expanded, holds a secret.

use std::sync::LazyLock;

use regex::Regex;

const SECRET_KEYS: &str =
    r"(?i)password|secret|token|credential|user[-.]info|api-?key|header\.authorization|ssl\.key\.pem";
/// In JAAS and JDBC, in a URL, in a header, and as the key of a mask. A `\0` stands for a reference.
const SECRET_PARTS: &str = r#"(?is)password\s*=\s*["']?[^"'\s;&\x00]|://[^/@]*:[^/@\x00]+@|authorization\s*:[^;\x00]+(;|$)|HMAC_SHA256\s*\([^']*,\s*'[^'\x00]+'\s*\)"#;

static PATTERNS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
    [r"\$\{[^}]*?(?::-([^}]+))?\}", SECRET_KEYS, SECRET_PARTS]
        .map(|pattern| Regex::new(pattern).expect("it is a constant"))
});

pub fn is_written_out(key: &str, text: &str) -> bool {
    let [reference, secret_key, secret_part] = &*PATTERNS;
    let default = |found: &regex::Captures| found.get(1).map_or("\0", |default| default.as_str()).to_owned();
    let text = reference.replace_all(text, default);
    secret_part.is_match(&text) || (secret_key.is_match(key) && !text.is_empty() && !text.contains('\0'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_counts_unless_it_is_itself_a_reference() {
        for (key, text) in [
            ("password", "SECRET"),
            ("catalog.properties.header.Authorization", "Bearer SECRET"),
            ("properties.sasl.jaas.config", r#"Module required username="${USER}" password="SECRET";"#),
            ("catalog.properties.uri", "jdbc:postgresql://db/c?user=u&password=SECRET&ssl=true"),
            ("catalog.properties.uri", "http://${USER}:SECRET@catalog"),
            ("sink.custom-header", "Authorization:Bearer SECRET;region:${REGION}"),
            ("projection", "HMAC_SHA256(LOWER(email), 'SECRET') AS email, '${REGION}' AS region"),
        ] {
            let verdicts = ["hunter2", "${KEY:-hunter2}", "${KEY}", "${KEY:-}", "${file:key}"]
                .map(|secret| is_written_out(key, &text.replace("SECRET", secret)));
            assert_eq!(verdicts, [true, true, false, false, false], "{text}");
        }
        assert!(!is_written_out("catalog.properties.header.X-Iceberg-Access-Delegation", "vended-credentials"));
    }
}
