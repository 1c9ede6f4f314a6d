//! The URL of a SQL catalog on PostgreSQL, as JDBC and libpq write it.

use std::collections::BTreeMap;
use std::fmt;

use percent_encoding::percent_decode_str;
use pipeline_api::Secret;
use url::Url;

/// The `jdbc.user` and `jdbc.password` options, which win over what the URL says.
pub struct JdbcLogin {
    pub user: Option<Secret>,
    pub password: Option<Secret>,
}

#[derive(Clone)]
pub struct PostgresUrl {
    url: Url,
    parameters: BTreeMap<String, String>,
}

/// A URL may hold a password, so none of it is shown.
impl fmt::Debug for PostgresUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("***")
    }
}

impl PostgresUrl {
    /// The parameters that a URL may have, beside JDBC's `ssl`.
    pub const PARAMETERS: [&str; 7] = ["user", "password", "sslmode", "sslrootcert", "sslcert", "sslkey", "options"];

    /// Returns `None` if the text is not a URL of PostgreSQL.
    pub fn parse(text: &str, login: JdbcLogin) -> Option<Self> {
        let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "postgresql" | "postgres"))?;
        let mut parameters: BTreeMap<String, String> = url.query_pairs().into_owned().collect();
        if let Some(user) = login.user {
            parameters.insert("user".to_owned(), user.expose().to_owned());
        }
        if let Some(password) = login.password {
            parameters.insert("password".to_owned(), password.expose().to_owned());
        }

        // A certificate is checked only where the mode says so, and either of these two means that the user wants a
        // check.
        let wants_ssl = parameters.remove("ssl").is_some_and(|value| value != "false");
        if wants_ssl || parameters.contains_key("sslrootcert") {
            let mode = parameters.entry("sslmode".to_owned()).or_insert_with(|| "verify-full".to_owned());
            if mode == "require" {
                *mode = "verify-ca".to_owned();
            }
        }
        Some(Self { url, parameters })
    }

    /// The connection would pass over such a parameter, although it might be one that asks for more safety.
    pub fn has_unknown_parameter(&self) -> bool {
        self.parameters.keys().any(|name| !Self::PARAMETERS.contains(&name.as_str()))
    }

    pub(super) fn parameter(&self, name: &str) -> Option<String> {
        self.parameters.get(name).cloned()
    }

    /// A name, an IP address, or the folder of a Unix socket.
    pub(super) fn host(&self) -> Option<String> {
        decode(self.url.host_str()?.trim_matches(['[', ']']))
    }

    pub(super) fn port(&self) -> Option<u16> {
        self.url.port()
    }

    pub(super) fn database(&self) -> Option<String> {
        decode(self.url.path().trim_start_matches('/'))
    }

    pub(super) fn user(&self) -> Option<String> {
        self.parameter("user").or_else(|| decode(self.url.username()))
    }

    pub(super) fn password(&self) -> Option<String> {
        self.parameter("password").or_else(|| decode(self.url.password()?))
    }
}

/// An empty part counts as absent.
fn decode(part: &str) -> Option<String> {
    if part.is_empty() { None } else { Some(percent_decode_str(part).decode_utf8_lossy().into_owned()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> PostgresUrl {
        PostgresUrl::parse(text, JdbcLogin { user: None, password: Some("a b&c".to_owned().into()) }).unwrap()
    }

    #[test]
    fn the_login_options_win_over_the_url() {
        let url = parse("postgresql://me%40home:old@[::1]:5433/lake");
        assert_eq!(url.user().as_deref(), Some("me@home"));
        assert_eq!(url.password().as_deref(), Some("a b&c"));
        assert_eq!(url.host().as_deref(), Some("::1"));
        assert_eq!(url.database().as_deref(), Some("lake"));
    }

    #[test]
    fn asking_for_ssl_or_naming_an_authority_turns_the_check_of_certificates_on() {
        let mode = |query: &str| parse(&format!("postgresql://localhost/lake?{query}")).parameter("sslmode");
        assert_eq!(mode("ssl=true").as_deref(), Some("verify-full"));
        assert_eq!(mode("sslrootcert=ca.pem&sslmode=require").as_deref(), Some("verify-ca"));
        assert_eq!(mode("sslmode=require").as_deref(), Some("require"));
        assert_eq!(mode("ssl=false"), None);
    }
}
