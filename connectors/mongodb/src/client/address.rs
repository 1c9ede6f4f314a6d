//! The keys that say where a replica set is, and how to log in.

use std::path::PathBuf;
use std::time::Duration;

use mongodb::options::{ClientOptions, ConnectionString, ReadPreference, Tls};
use pipeline_api::{KeyKind, Options, Problem, Secret};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone)]
pub struct Address {
    uri: Secret,
    username: Option<String>,
    password: Option<Secret>,
    /// Where the relative paths of the URI's TLS files start.
    folder: PathBuf,
}

impl Address {
    pub fn read(options: &mut Options) -> Self {
        options.require("uri", "mongodb://localhost:27017");
        // The getter would quote a value that it refuses, and this one may hold a password.
        let uri = options.parsed("uri", KeyKind::Text, |text| Ok(text.trim().to_owned()));
        let address = Self {
            uri: uri.clone().unwrap_or_default().into(),
            username: options.text("username"),
            password: options.secret("password").filter(|password| !password.expose().is_empty()),
            folder: options.folder().to_owned(),
        };
        if uri.is_some()
            && let Err(problem) = address.check(options.has("username"))
        {
            options.report("uri", problem);
        }
        address
    }

    fn check(&self, has_username: bool) -> Result<(), Problem> {
        let text = self.uri.expose();
        let uri = ConnectionString::parse(text).map_err(|cause| {
            let may_have_secret = text.contains('@') || text.to_lowercase().contains("password");
            let cause = if may_have_secret { String::new() } else { format!(": {}", cause.kind) };
            Problem::error(format!("`uri` is not a connection string{cause}")).fix(
                "write it as `mongodb://HOST:PORT/?OPTIONS`, and give the login as `username` and `password` beside it",
            )
        })?;
        if uri.read_preference.is_some_and(|preference| preference != ReadPreference::Primary) {
            return Err(
                Problem::error("the source reads only from the primary").fix("take `readPreference` out of `uri`")
            );
        }
        let has_user = has_username || uri.credential.is_some_and(|credential| credential.username.is_some());
        if self.password.is_some() && !has_user {
            return Err(Problem::error("there is a `password` but no user").fix("add `username`"));
        }
        Ok(())
    }

    /// This asks DNS for the hosts of a `mongodb+srv` URI.
    pub(super) async fn client_options(&self) -> mongodb::error::Result<ClientOptions> {
        let mut uri = ConnectionString::parse(self.uri.expose())?;
        if let Some(username) = &self.username {
            let credential = uri.credential.get_or_insert_default();
            credential.username = Some(username.clone());
            // The driver applies these only to a user that stands in the URI.
            credential.source =
                credential.source.take().or_else(|| self.auth_source()).or(uri.default_database.clone());
        }
        if let Some(password) = &self.password {
            uri.credential.get_or_insert_default().password = Some(password.expose().to_owned());
        }

        let mut options = ClientOptions::parse(uri).await?;
        options.app_name.get_or_insert_with(|| "pipeline".to_owned());
        options.connect_timeout.get_or_insert(CONNECT_TIMEOUT);
        options.server_selection_timeout.get_or_insert(CONNECT_TIMEOUT);
        if let Some(Tls::Enabled(tls)) = &mut options.tls {
            for path in [&mut tls.ca_file_path, &mut tls.cert_key_file_path].into_iter().flatten() {
                *path = self.folder.join(&path);
            }
        }
        Ok(options)
    }

    fn auth_source(&self) -> Option<String> {
        let (_, query) = self.uri.expose().split_once('?')?;
        let mut pairs = url::form_urlencoded::parse(query.as_bytes());
        pairs.find(|(key, _)| key.eq_ignore_ascii_case("authSource")).map(|(_, value)| value.into_owned())
    }
}
