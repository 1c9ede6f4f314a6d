//! Asks a token endpoint for a token, by OAuth's client credentials grant.

use std::fmt::Display;
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use pipeline_api::{Code, Error, Result, Secret, root_cause};
use reqwest::redirect::Policy;
use reqwest::{Certificate, Client, StatusCode, Url};
use serde_json::Value;

use crate::client::REQUEST_TIMEOUT;

/// A token that does not say when it expires is taken to last this long.
const ASSUMED_LIFETIME: Duration = Duration::from_secs(300);
const MAX_LIFETIME: Duration = Duration::from_secs(86_400);

/// The values of `error` that OAuth defines. Nothing else of a refusal is shown, since it may repeat the secret.
const REASONS: &[&str] = &[
    "access_denied",
    "invalid_client",
    "invalid_grant",
    "invalid_request",
    "invalid_scope",
    "unauthorized_client",
    "unsupported_grant_type",
];

#[derive(Debug)]
pub struct OauthClient {
    pub endpoint: Url,
    pub id: String,
    pub secret: Secret,
    pub scope: Option<String>,
    /// The id and the secret are escaped as in a form. OAuth says so, but many endpoints do not undo it.
    pub encodes_login: bool,
    /// A PEM file of the only authorities to trust.
    pub ca: Option<PathBuf>,
}

pub struct Grant {
    pub token: Secret,
    pub lifetime: Duration,
}

impl OauthClient {
    pub async fn request_token(&self) -> Result<Grant> {
        let mut form = vec![("grant_type", "client_credentials")];
        if let Some(scope) = &self.scope {
            form.push(("scope", scope.as_str()));
        }
        let request = self
            .http_client()?
            .post(self.endpoint.clone())
            .basic_auth(self.encoded(&self.id), Some(self.encoded(self.secret.expose())))
            .header("Accept", "application/json")
            .form(&form);

        let response = request.send().await.map_err(|cause| self.no_reply(&cause))?;
        let status = response.status();
        let bytes = response.bytes().await.map_err(|cause| self.no_reply(&cause))?;
        tracing::debug!("the token endpoint answered {status}");

        let body: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        if !status.is_success() {
            return Err(self.refusal(status, &body));
        }
        self.read_grant(&body)
    }

    fn http_client(&self) -> Result<Client> {
        // A redirect could take the secret to an address that the file does not name.
        let mut builder = Client::builder().timeout(REQUEST_TIMEOUT).redirect(Policy::none());
        if let Some(path) = &self.ca {
            let action = "read `properties.https.ca.location`";
            let pem = std::fs::read(path).map_err(|cause| Error::io(action, path, cause))?;
            let authorities = Certificate::from_pem_bundle(&pem).unwrap_or_default();
            if authorities.is_empty() {
                return Err(Error::io(action, path, "it has no PEM certificate"));
            }
            builder = builder.tls_certs_only(authorities);
        }
        builder.build().map_err(|cause| self.error(Code::Tls, root_cause(&cause)))
    }

    fn encoded(&self, text: &str) -> String {
        if self.encodes_login {
            url::form_urlencoded::byte_serialize(text.as_bytes()).collect()
        } else {
            text.to_owned()
        }
    }

    fn read_grant(&self, body: &Value) -> Result<Grant> {
        let token = body["access_token"].as_str().unwrap_or_default();
        if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            let error = self.error(Code::BadReply, "its answer has no usable `access_token`");
            return Err(error.with_fix("check `properties.sasl.oauthbearer.token.endpoint.url`"));
        }

        // `expires_in` comes first, because it holds even if the two clocks differ.
        let lifetime = stated_lifetime(body).or_else(|| jwt_lifetime(token)).unwrap_or(ASSUMED_LIFETIME);
        if lifetime.is_zero() {
            let error = self.error(Code::BadReply, "its token has expired already");
            return Err(error.with_fix("check its clock, and this machine's"));
        }
        Ok(Grant { token: Secret::from(token.to_owned()), lifetime: lifetime.min(MAX_LIFETIME) })
    }

    fn refusal(&self, status: StatusCode, body: &Value) -> Error {
        let reason = body["error"].as_str().filter(|reason| REASONS.contains(reason));
        let answer = match reason {
            Some(reason) => format!("{status}, {reason}"),
            None => status.to_string(),
        };
        match status.as_u16() {
            408 | 429 | 500.. => self.error(Code::Busy, answer),
            _ if reason == Some("invalid_scope") => {
                self.error(Code::LoginRefused, answer).with_fix("check `properties.sasl.oauthbearer.scope`")
            }
            400 | 401 | 403 => self
                .error(Code::LoginRefused, answer)
                .with_fix("check the client's id and secret, and that it may use the client credentials grant"),
            _ => self
                .error(Code::ServerRefused, answer)
                .with_fix("check `properties.sasl.oauthbearer.token.endpoint.url`"),
        }
    }

    fn no_reply(&self, cause: &reqwest::Error) -> Error {
        // reqwest has no kind of error for a refused certificate, so only the TLS library's words tell.
        let cause = root_cause(cause);
        if cause.contains("certificate") {
            return self.error(Code::Tls, cause).with_fix("name its authority in `properties.https.ca.location`");
        }
        self.error(Code::Unreachable, cause)
    }

    /// The address is shown without its query, which may hold a key.
    fn error(&self, code: Code, cause: impl Display) -> Error {
        let origin = self.endpoint.origin().ascii_serialization();
        Error::new(code, format!("Kafka's token endpoint at {origin}{}: {cause}", self.endpoint.path()))
    }
}

/// Some endpoints write the number as text.
fn stated_lifetime(body: &Value) -> Option<Duration> {
    let stated = &body["expires_in"];
    let seconds = stated.as_u64().or_else(|| stated.as_str()?.parse().ok())?;
    Some(Duration::from_secs(seconds))
}

/// The time until a JWT's `exp`. The signature is the broker's to check.
fn jwt_lifetime(token: &str) -> Option<Duration> {
    let payload = URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    let claims: Value = serde_json::from_slice(&payload).ok()?;
    let now = SystemTime::now().duration_since(UNIX_EPOCH).ok()?;
    Some(Duration::from_secs(claims["exp"].as_u64()?).saturating_sub(now))
}
