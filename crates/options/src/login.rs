//! The options with which every database source and sink reaches its server.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use pipeline_core::{Code, Error, Result};

use crate::{KeyHelp, Options, Problem, Secret};

const HELP: KeyHelp = &[
    ("hostname", "The server's name or address."),
    ("username", "The user to log in as."),
    ("password", "The password of `username`. Write it as `${VARIABLE}` or `${file:PATH}`."),
    ("connect.timeout", "How long a connection may take to open. The default is `30s`."),
    (
        "ssl.mode",
        "`disable`, `prefer`, `require`, `verify-ca` or `verify-full`. Only the last two check the server's \
         certificate. The default is `prefer`, which `allow` equals.",
    ),
    (
        "ssl.ca",
        "A PEM file of the authorities to trust. It makes `verify-full` the default, and `require` act as \
         `verify-ca`.",
    ),
    ("ssl.cert", "The client's certificate, as PEM. Without `ssl.ca`, it makes `require` the default."),
    ("ssl.key", "The unencrypted key of `ssl.cert`, as PEM."),
];

/// OpenSSL's reasons for a handshake that has failed over a certificate.
const SERVER_CERTIFICATE_REFUSED: &str = "certificate verify failed";
const CLIENT_CERTIFICATE_REFUSED: [&str; 3] = ["alert unknown ca", "alert bad certificate", "alert certificate"];

/// The modes are libpq's. Each is stricter than the one before.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SslMode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// Makes the short-lived tokens that a hosted server takes in place of a password.
#[async_trait]
pub trait TokenSource: fmt::Debug + Send + Sync {
    async fn token(&self) -> Result<Secret>;

    /// What to do if the server refuses a token.
    fn advice(&self) -> &'static str;
}

/// How to reach a database server. It displays as `PostgreSQL at HOST:PORT`.
#[derive(Debug, Clone)]
pub struct Login {
    product: &'static str,
    pub host: String,
    pub port: u16,
    pub user: String,
    password: Secret,
    /// If there are tokens, `ssl` is at least [`SslMode::Require`], since the server asks for them in clear.
    pub tokens: Option<Arc<dyn TokenSource>>,
    pub ssl: SslMode,
    /// The PEM file of the authorities to trust, if the mode verifies.
    pub ca: Option<PathBuf>,
    /// The PEM files of the client's certificate and of its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub connect_timeout: Duration,
}

impl Login {
    pub fn read(options: &mut Options, product: &'static str, default_port: u16) -> Self {
        options.explain(HELP);
        // A URL here could carry a password into every message that names the server.
        let is_host = |host: &str| !host.is_empty() && !host.contains(['/', '@', ' ']);
        options.require("hostname", "localhost").require("username", "cdc");
        let [ca, cert, key] = ["ssl.ca", "ssl.cert", "ssl.key"].map(|key| options.path(key));
        let host =
            options.text_where("hostname", is_host, "write a host's name or address alone, with no URL around it");
        Self {
            product,
            host: host.unwrap_or_default(),
            port: options.number("port", 1..=65535).map_or(default_port, |port| port as u16),
            user: options.text("username").unwrap_or_default(),
            password: options.secret("password").unwrap_or_default(),
            tokens: None,
            ssl: read_ssl_mode(options),
            ca,
            identity: cert.zip(key),
            connect_timeout: options.duration("connect.timeout").unwrap_or(Duration::from_secs(30)),
        }
    }

    /// The password for one connection, which may be a new token.
    pub async fn password(&self) -> Result<Secret> {
        match &self.tokens {
            Some(tokens) => tokens.token().await.map_err(|error| error.within(self)),
            None => Ok(self.password.clone()),
        }
    }

    /// What to do if the server refuses the login.
    pub fn advice(&self) -> &'static str {
        match &self.tokens {
            Some(tokens) => tokens.advice(),
            None => "Check `username` and `password`",
        }
    }

    pub fn timed_out(&self) -> Error {
        Error::new(Code::Unreachable, format!("{self} did not answer within `connect.timeout`"))
    }

    pub fn lacks_tls(&self) -> Error {
        Error::new(Code::Tls, format!("{self} does not offer TLS, which `ssl.mode` demands. Switch TLS on there"))
    }

    /// The error for a connection that has failed. It is retried unless one side has refused the other's certificate.
    ///
    /// The drivers pass OpenSSL's reason on as text alone, so that is what this goes by.
    pub fn lost(&self, cause: impl fmt::Display) -> Error {
        let cause = cause.to_string();
        let message = format!("{self}: {cause}");
        if cause.contains(SERVER_CERTIFICATE_REFUSED) {
            let advice = format!("Check `ssl.ca`, and that the server's certificate is for {}", self.host);
            Error::new(Code::Tls, format!("{message}. {advice}"))
        } else if CLIENT_CERTIFICATE_REFUSED.iter().any(|alert| cause.contains(alert)) {
            Error::new(Code::Tls, format!("{message}. Check `ssl.cert` and `ssl.key`"))
        } else {
            Error::new(Code::Unreachable, message)
        }
    }
}

fn read_ssl_mode(options: &mut Options) -> SslMode {
    use SslMode::{Disable, Prefer, Require, VerifyCa, VerifyFull};
    let modes = [
        ("disable", Disable),
        ("allow", Prefer),
        ("prefer", Prefer),
        ("require", Require),
        ("verify-ca", VerifyCa),
        ("verify-full", VerifyFull),
    ];
    let [has_ca, has_cert, has_key] = ["ssl.ca", "ssl.cert", "ssl.key"].map(|key| options.has(key));
    let default = match (has_ca, has_cert) {
        (true, _) => VerifyFull,
        (false, true) => Require,
        (false, false) => Prefer,
    };
    let mode = options.choice("ssl.mode", &modes).unwrap_or(default);

    if has_cert != has_key {
        options.report(
            if has_cert { "ssl.cert" } else { "ssl.key" },
            Problem::error("`ssl.cert` and `ssl.key` go together").fix("set both"),
        );
    }
    if mode >= VerifyCa && !has_ca {
        options.report(
            "ssl.mode",
            Problem::error("this mode needs `ssl.ca`").fix("name a PEM file of the authorities to trust"),
        );
    } else if mode < Require && (has_ca || has_cert) {
        options.report(
            "ssl.mode",
            Problem::error("with this mode, the certificates might not be used").fix("set `ssl.mode: verify-full`"),
        );
    }
    if has_ca { mode.max(VerifyCa) } else { mode }
}

impl fmt::Display for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}:{}", self.product, self.host, self.port)
    }
}
