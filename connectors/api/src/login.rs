use std::fmt;
use std::time::Duration;

use crate::{Error, Options, Secret};

/// The connection is encrypted, and the certificate is not checked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SslMode {
    Disable,
    Prefer,
    Require,
}

/// How to reach a database server. It displays as `PostgreSQL at HOST:PORT`.
#[derive(Debug, Clone)]
pub struct Login {
    product: &'static str,
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: Secret,
    pub ssl: SslMode,
    pub connect_timeout: Duration,
}

impl Login {
    pub fn read(options: &mut Options, product: &'static str, default_port: u16) -> Self {
        use SslMode::{Disable, Prefer, Require};
        // A URL here could carry a password into every message that names the server.
        let is_host = |host: &str| !host.is_empty() && !host.contains(['/', '@', ' ']);
        let ssl_modes = [("disable", Disable), ("allow", Prefer), ("prefer", Prefer), ("require", Require)];
        options.require("hostname", "localhost").require("username", "cdc").refuse(&["ssl.ca", "ssl.cert", "ssl.key"]);
        let host =
            options.text_where("hostname", is_host, "write a host's name or address alone, with no URL around it");
        Self {
            product,
            host: host.unwrap_or_default(),
            port: options.number("port", 1..=65535).map_or(default_port, |port| port as u16),
            user: options.text("username").unwrap_or_default(),
            password: options.secret("password").unwrap_or_default(),
            ssl: options.choice("ssl.mode", &ssl_modes).unwrap_or(Prefer),
            connect_timeout: options.duration("connect.timeout").unwrap_or(Duration::from_secs(30)),
        }
    }

    pub fn timed_out(&self) -> Error {
        Error::transient(format!("{self} did not answer within `connect.timeout`"))
    }

    pub fn lacks_tls(&self) -> Error {
        Error::fatal(format!("{self} does not offer TLS, which `ssl.mode: require` demands. Switch TLS on there"))
    }
}

impl fmt::Display for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}:{}", self.product, self.host, self.port)
    }
}
