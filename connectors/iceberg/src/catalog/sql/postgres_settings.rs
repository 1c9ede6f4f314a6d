//! Completes a PostgreSQL URL as libpq does: from the `PG*` variables, and from the password file.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use pipeline_api::{Code, Error, Result, SslMode};
use tokio_postgres::Config;
use tokio_postgres::config::{ChannelBinding, SslMode as ClientSslMode};

use super::postgres_tls::TlsSettings;
use super::postgres_url::PostgresUrl;

const DEFAULT_PORT: u16 = 5432;
/// Where a server on this machine may have its socket.
const SOCKET_FOLDERS: [&str; 3] = ["/var/run/postgresql", "/private/tmp", "/tmp"];

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

pub fn tls_settings(url: &PostgresUrl) -> Result<TlsSettings> {
    let mode = match url.parameter("sslmode") {
        Some(name) => parse_ssl_mode(&name).ok_or_else(|| {
            Error::new(Code::InvalidFile, format!("error with configuration: unknown value {name:?} for `ssl_mode`"))
        })?,
        None => variable("PGSSLMODE").and_then(|name| parse_ssl_mode(&name)).unwrap_or(SslMode::Prefer),
    };
    Ok(TlsSettings {
        mode,
        authority: url.parameter("sslrootcert").or_else(|| variable("PGSSLROOTCERT")),
        certificate: url.parameter("sslcert").or_else(|| variable("PGSSLCERT")),
        key: url.parameter("sslkey").or_else(|| variable("PGSSLKEY")),
    })
}

fn parse_ssl_mode(name: &str) -> Option<SslMode> {
    match name.to_ascii_lowercase().as_str() {
        // With `allow`, libpq would try again with TLS if the server refused a plain connection. This client does not.
        "disable" | "allow" => Some(SslMode::Disable),
        "prefer" => Some(SslMode::Prefer),
        "require" => Some(SslMode::Require),
        "verify-ca" => Some(SslMode::VerifyCa),
        "verify-full" => Some(SslMode::VerifyFull),
        _ => None,
    }
}

pub fn client_config(url: &PostgresUrl, ssl_mode: SslMode) -> Config {
    let port = url.port().or_else(|| variable("PGPORT")?.parse().ok()).unwrap_or(DEFAULT_PORT);
    let host = url.host().or_else(|| variable("PGHOSTADDR")).or_else(|| variable("PGHOST"));
    let host = host.unwrap_or_else(|| default_host(port));
    let database = url.database().or_else(|| variable("PGDATABASE"));
    let user = url.user().or_else(|| variable("PGUSER"));

    let password = url.password().or_else(|| variable("PGPASSWORD")).or_else(|| {
        let user = user.clone().or_else(|| variable("USER")).unwrap_or_default();
        stored_password([&host, &port.to_string(), database.as_deref().unwrap_or_default(), &user])
    });

    let mut config = Config::new();
    // Without a password an empty one is sent, so that the server's own refusal is what the user reads.
    config.host(&host).port(port).password(password.unwrap_or_default());
    if let Some(user) = &user {
        config.user(user);
    }
    if let Some(database) = &database {
        config.dbname(database);
    }
    if let Some(name) = variable("PGAPPNAME") {
        config.application_name(&name);
    }
    let options: Vec<String> = variable("PGOPTIONS").into_iter().chain(url.parameter("options")).collect();
    if !options.is_empty() {
        config.options(options.join(" "));
    }

    config.ssl_mode(match ssl_mode {
        SslMode::Disable => ClientSslMode::Disable,
        SslMode::Prefer => ClientSslMode::Prefer,
        SslMode::Require | SslMode::VerifyCa | SslMode::VerifyFull => ClientSslMode::Require,
    });
    // A login that is bound to the TLS channel would fail behind a proxy that ends TLS.
    config.channel_binding(ChannelBinding::Disable);
    config
}

fn default_host(port: u16) -> String {
    let socket = format!(".s.PGSQL.{port}");
    let folder = SOCKET_FOLDERS.into_iter().find(|folder| Path::new(folder).join(&socket).exists());
    folder.unwrap_or("localhost").to_owned()
}

/// Looks in `PGPASSFILE` and then in `~/.pgpass`. `wanted` has the host, the port, the database and the user.
fn stored_password(wanted: [&str; 4]) -> Option<String> {
    let named = std::env::var_os("PGPASSFILE").map(PathBuf::from);
    let usual = std::env::home_dir().map(|home| home.join(".pgpass"));
    for path in named.into_iter().chain(usual) {
        let Some(text) = read_password_file(&path) else {
            continue;
        };
        if let Some(password) = text.lines().find_map(|line| password_in_line(line, wanted)) {
            return Some(password.to_owned());
        }
    }
    None
}

fn read_password_file(path: &Path) -> Option<String> {
    let is_open_to_others = std::fs::metadata(path).ok()?.permissions().mode() & 0o077 != 0;
    if is_open_to_others {
        tracing::warn!("the password file {} is not used, since others have rights to it", path.display());
        return None;
    }
    std::fs::read_to_string(path).ok()
}

/// A line has four fields that must each be the wanted value or `*`, and then the password. Colons stand between them.
fn password_in_line<'a>(line: &'a str, wanted: [&str; 4]) -> Option<&'a str> {
    let mut rest = line;
    for value in wanted {
        let escaped = value.replace('\\', r"\\").replace(':', r"\:");
        rest = rest.strip_prefix("*:").or_else(|| rest.strip_prefix(&escaped)?.strip_prefix(':'))?;
    }
    Some(rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_of_the_password_file_must_match_in_every_field() {
        let wanted = ["::1", "5432", "lake", "me"];
        assert_eq!(password_in_line(r"\:\:1:*:lake:me:secret", wanted), Some("secret"));
        assert_eq!(password_in_line("*:*:lakes:me:secret", wanted), None);
        assert_eq!(password_in_line("#*:*:*:*:secret", wanted), None);
    }
}
