//! A guess at whether a value of the file, with nothing expanded, holds a secret.

use std::sync::LazyLock;

use regex::Regex;

/// Matches a `${...}`, and captures its default.
static REFERENCE: LazyLock<Regex> = LazyLock::new(|| pattern(r"\$\{[^}]*?(?::-([^}]+))?\}"));

/// Matches the keys whose whole value is a secret.
static SECRET_KEY: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?i)password|secret|token|credential|user[-.]info|api-?key|header\.authorization|ssl\.key\.pem|account\.key|connection-string|sse\.key",
    )
});

/// Matches a secret in JAAS and JDBC settings, in a URL, in a header, and as the key of a mask. A `\0` stands for a reference.
static SECRET_PART: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"(?is)password\s*=\s*["']?[^"'\s;&\x00]|://[^/@]*:[^/@\x00]+@|authorization\s*:[^;\x00]+(;|$)|HMAC_SHA256\s*\([^']*,\s*'[^'\x00]+'\s*\)"#,
    )
});

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is a constant")
}

/// Whether the value holds a secret itself, or in a default, and not only a reference to one.
pub fn is_written_out(key: &str, text: &str) -> bool {
    let default = |found: &regex::Captures| found.get(1).map_or("\0", |default| default.as_str()).to_owned();
    let text = REFERENCE.replace_all(text, default);
    SECRET_PART.is_match(&text) || (SECRET_KEY.is_match(key) && !text.is_empty() && !text.contains('\0'))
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
