//! A schema registry, by Confluent's REST API. Its answers are cached, since an id never changes.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pipeline_api::{Code, Error, KeyKind, Options, Problem, Result, Secret, root_cause};
use pipeline_formats::AvroSchema;
use reqwest::{Client, Method, RequestBuilder, StatusCode, Url};
use serde_json::{Value, json};

const URL: &str = "avro-confluent.url";
const LOGIN: &str = "avro-confluent.basic-auth.user-info";
const TIMEOUT: Duration = Duration::from_secs(15);
/// The registry's `error_code` for an id that it does not know.
const SCHEMA_NOT_FOUND: u32 = 40403;

/// Whether the block that is being read has a format which needs a registry.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RegistryUse {
    Needed,
    Unused,
}

#[derive(Debug, Clone)]
pub struct RegistryConfig {
    url: Url,
    /// The login is written as `USER:PASSWORD`.
    login: Option<Secret>,
}

impl RegistryConfig {
    /// The keys are checked even where the registry is unused, but the result is then `None`.
    pub fn read(options: &mut Options, usage: RegistryUse) -> Option<Self> {
        if usage == RegistryUse::Needed {
            options.require(URL, "http://localhost:8081");
        } else if options.has(URL) {
            options.report(URL, Problem::note(format!("`{URL}` has no effect without that format")));
        }
        options.choice("avro-confluent.basic-auth.credentials-source", &[("USER_INFO", ())]);
        let url = options.parsed(URL, KeyKind::Text, parse_url);
        let login = options.secret(LOGIN);

        match usage {
            RegistryUse::Needed => Some(Self { url: url?, login }),
            RegistryUse::Unused => None,
        }
    }
}

/// Messages show the URL, so it must not hold a login.
fn parse_url(text: &str) -> Result<Url, String> {
    match Url::parse(text) {
        Ok(url) if url.scheme().starts_with("http") && url.username().is_empty() && url.password().is_none() => Ok(url),
        _ => Err(format!("write an http or https address, and put its login in `{LOGIN}`")),
    }
}

/// Why one record cannot be decoded. Other records are not affected.
pub type RecordFault = &'static str;

#[derive(PartialEq, Eq, Hash)]
struct Registration {
    subject: String,
    schema: String,
}

struct Reply {
    status: StatusCode,
    /// The body is null if it was not JSON.
    body: Value,
}

pub struct Registry {
    config: RegistryConfig,
    client: Client,
    ids: HashMap<Registration, u32>,
    /// An id that is not that of an Avro schema has `None`.
    schemas: HashMap<u32, Option<Arc<AvroSchema>>>,
}

impl Registry {
    pub fn new(config: &RegistryConfig) -> Result<Self> {
        // With these settings, only the set-up of TLS can fail.
        let client = Client::builder().timeout(TIMEOUT).build();
        let client = client.map_err(|cause| Error::new(Code::Tls, cause.to_string()))?;
        Ok(Self { config: config.clone(), client, ids: HashMap::new(), schemas: HashMap::new() })
    }

    /// Makes sure that the registry answers and accepts the login.
    pub async fn check(&self) -> Result<()> {
        let status = self.call(Method::GET, &["schemas", "types"], None).await?.status;
        if !status.is_success() {
            return Err(self.error(Code::ServerRefused, format!("{status}. Check `{URL}`")));
        }
        Ok(())
    }

    /// Returns the id of a schema, which becomes a version of the subject unless it is one already.
    pub async fn register(&mut self, subject: String, schema: String) -> Result<u32> {
        let registration = Registration { subject, schema };
        if let Some(id) = self.ids.get(&registration) {
            return Ok(*id);
        }

        let body = json!({"schema": registration.schema});
        let reply = self.call(Method::POST, &["subjects", &registration.subject, "versions"], Some(body)).await?;
        match reply.body["id"].as_u64().map(u32::try_from) {
            Some(Ok(id)) if reply.status.is_success() => {
                tracing::debug!("the schema of subject {} has id {id}", registration.subject);
                self.ids.insert(registration, id);
                Ok(id)
            }
            _ => Err(self.subject_refused(&registration.subject, &reply)),
        }
    }

    /// Gives a record as Debezium's JSON. The outer error is the registry's. The call blocks if the schema is new.
    pub fn decode(&mut self, record: &[u8]) -> Result<Result<Vec<u8>, RecordFault>> {
        let Some(([0, id @ ..], avro)) = record.split_first_chunk::<5>() else {
            return Ok(Err("the record does not start as Confluent's Avro does"));
        };
        let Some(schema) = self.schema(u32::from_be_bytes(*id))? else {
            return Ok(Err("the registry has no Avro schema with the record's id"));
        };
        let json = schema.to_debezium_json(avro);
        Ok(json.ok_or("the record does not fit its Avro schema, or has a time that is finer than microseconds"))
    }

    /// The schema that a record names, if it starts as Confluent's Avro does. The call blocks if the schema is new.
    pub fn schema_of(&mut self, record: &[u8]) -> Result<Option<Arc<AvroSchema>>> {
        match record.first_chunk::<5>() {
            Some([0, id @ ..]) => self.schema(u32::from_be_bytes(*id)),
            _ => Ok(None),
        }
    }

    /// This blocks, because the source decodes without awaiting.
    fn schema(&mut self, id: u32) -> Result<Option<Arc<AvroSchema>>> {
        if let Some(schema) = self.schemas.get(&id) {
            return Ok(schema.clone());
        }
        let runtime = tokio::runtime::Handle::current();
        let schema = tokio::task::block_in_place(|| runtime.block_on(self.fetch_schema(id)))?.map(Arc::new);
        self.schemas.insert(id, schema.clone());
        Ok(schema)
    }

    async fn fetch_schema(&self, id: u32) -> Result<Option<AvroSchema>> {
        let Reply { status, body } = self.call(Method::GET, &["schemas", "ids", &id.to_string()], None).await?;
        if !status.is_success() && body["error_code"] != SCHEMA_NOT_FOUND {
            return Err(self.error(Code::ServerRefused, format!("{status} for schema {id}. Check `{URL}`")));
        }

        let is_avro = body["schemaType"].as_str().is_none_or(|schema_type| schema_type == "AVRO");
        match body["schema"].as_str() {
            Some(text) if is_avro => Ok(AvroSchema::parse(text)),
            _ => Ok(None),
        }
    }

    /// Fails for the statuses that mean the same on every path, and leaves the others to the caller.
    async fn call(&self, method: Method, path: &[&str], body: Option<Value>) -> Result<Reply> {
        tracing::debug!("sending {method} /{} to the schema registry", path.join("/"));
        let started = Instant::now();
        let response = self.request(method, path, body).send().await.map_err(|cause| self.no_reply(&cause))?;
        let status = response.status();
        let bytes = response.bytes().await.map_err(|cause| self.no_reply(&cause))?;
        tracing::debug!("the schema registry answered {status} in {:?}", started.elapsed());

        match status.as_u16() {
            401 => Err(self.error(Code::LoginRefused, format!("{status}. Check `{LOGIN}`"))),
            403 => Err(self.error(Code::PermissionDenied, format!("{status}. Check `{LOGIN}`"))),
            408 | 429 | 500.. => Err(self.error(Code::Busy, status)),
            _ => Ok(Reply { status, body: serde_json::from_slice(&bytes).unwrap_or_default() }),
        }
    }

    fn request(&self, method: Method, path: &[&str], body: Option<Value>) -> RequestBuilder {
        let mut url = self.config.url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }

        let mut request = self.client.request(method, url);
        if let Some(login) = &self.config.login {
            let (user, password) = login.expose().split_once(':').unwrap_or((login.expose(), ""));
            request = request.basic_auth(user, Some(password));
        }
        if let Some(body) = body {
            request = request.header("Content-Type", "application/vnd.schemaregistry.v1+json").body(body.to_string());
        }
        request
    }

    fn no_reply(&self, cause: &reqwest::Error) -> Error {
        // reqwest has no kind of error for a refused certificate, so only the TLS library's words tell.
        let cause = root_cause(cause);
        let code = if cause.contains("certificate") { Code::Tls } else { Code::Unreachable };
        self.error(code, cause)
    }

    fn subject_refused(&self, subject: &str, reply: &Reply) -> Error {
        let reason = reply.body["message"].as_str().unwrap_or_default();
        let message = format!("subject {subject} was refused: {} {reason:.500}", reply.status);
        if reply.status == StatusCode::CONFLICT {
            self.error(Code::SchemaChange, format!("{message}. Relax that subject's compatibility, and run again"))
        } else {
            self.error(Code::ServerRefused, message)
        }
    }

    fn error(&self, code: Code, cause: impl Display) -> Error {
        Error::new(code, format!("the schema registry at {}: {cause}", self.config.url))
    }
}
