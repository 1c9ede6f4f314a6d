//! A schema registry, by Confluent's REST API. Its answers are cached, since an id never changes.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pipeline_api::{Code, Error, KeyHelp, KeyKind, Options, Problem, Result, Secret, root_cause};
use pipeline_formats::{AvroSchema, DeclaredFormat, DeclaredTable, ProtobufSchema, SchemaText, WriterSchema};
use reqwest::{Client, Method, RequestBuilder, StatusCode, Url};
use serde_json::{Value, json};

const URL: &str = "avro-confluent.url";
const LOGIN: &str = "avro-confluent.basic-auth.user-info";
const HELP: KeyHelp = &[
    (URL, "The address of the schema registry."),
    (LOGIN, "The registry's login, as `USER:PASSWORD`."),
    ("avro-confluent.basic-auth.credentials-source", "It can only be `USER_INFO`."),
];
const TIMEOUT: Duration = Duration::from_secs(15);
/// The registry's `error_code` for an id that it does not know.
const SCHEMA_NOT_FOUND: u32 = 40403;
/// A registry's replica may lag behind the one that gave out an id, so it is asked again after each of these.
const WAITS_FOR_NEW_ID: [Duration; 3] =
    [Duration::from_millis(200), Duration::from_millis(800), Duration::from_secs(2)];
/// An id that it still does not know is asked for again after this long.
const UNKNOWN_ID_EXPIRY: Duration = Duration::from_secs(10);
const MAX_REFERENCES: usize = 1000;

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
    /// Reads the registry that a source's tables need. Protobuf needs none if the file names its schema.
    pub fn read_for(options: &mut Options, tables: &[DeclaredTable]) -> Option<Self> {
        let may_use_it = options.has(URL) && tables.iter().any(|table| table.format == DeclaredFormat::Protobuf);
        let is_needed = may_use_it || tables.iter().any(DeclaredTable::needs_registry);
        Self::read(options, if is_needed { RegistryUse::Needed } else { RegistryUse::Unused })
    }

    /// The keys are checked even where the registry is unused, but the result is then `None`.
    pub fn read(options: &mut Options, usage: RegistryUse) -> Option<Self> {
        options.explain(HELP);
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

/// A record's schema, or why it has none. Other records are not affected.
pub type FoundSchema = Result<Arc<WriterSchema>, String>;

/// A schema with those that it refers to, each after its own references. It is the last.
struct Registered {
    schema_type: String,
    texts: Vec<SchemaText>,
}

enum Known {
    Registered(Registered),
    UnknownSince(Instant),
}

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
    texts: HashMap<u32, Known>,
    /// By an id, and for Protobuf the place of a message in its file.
    schemas: HashMap<(u32, Vec<usize>), FoundSchema>,
}

impl Registered {
    fn parse(&self, indexes: &[usize]) -> Result<WriterSchema, String> {
        match self.schema_type.as_str() {
            "AVRO" => {
                let schema = AvroSchema::parse(self.texts.iter().map(|schema| schema.text.as_str()));
                schema.map(WriterSchema::Avro).ok_or_else(|| "it is not JSON".to_owned())
            }
            "PROTOBUF" => ProtobufSchema::parse(self.texts.clone(), indexes).map(WriterSchema::Protobuf),
            other => Err(format!("it is {other:.20}, and neither Avro nor Protobuf")),
        }
    }
}

impl Registry {
    pub fn new(config: &RegistryConfig) -> Result<Self> {
        // With these settings, only the set-up of TLS can fail.
        let client = Client::builder().timeout(TIMEOUT).build();
        let client = client.map_err(|cause| Error::new(Code::Tls, cause.to_string()))?;
        Ok(Self { config: config.clone(), client, ids: HashMap::new(), texts: HashMap::new(), schemas: HashMap::new() })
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

    /// The schema that a record names. The outer error is the registry's. The call blocks if the schema is new.
    pub fn schema_of(&mut self, record: &[u8]) -> Result<FoundSchema> {
        let Some((id, mut body)) = WriterSchema::split_frame(record) else {
            return Ok(Err("the record does not start with a schema's id, as Confluent's do".to_owned()));
        };
        self.learn(id)?;
        let Some(Known::Registered(registered)) = self.texts.get(&id) else {
            return Ok(Err("the registry has no schema with the record's id".to_owned()));
        };
        let is_protobuf = registered.schema_type == "PROTOBUF";
        let Some(indexes) = (if is_protobuf { ProtobufSchema::take_indexes(&mut body) } else { Some(Vec::new()) })
        else {
            return Ok(Err("the record does not name a message of its Protobuf schema".to_owned()));
        };
        let parse = |(id, indexes): &(u32, Vec<usize>)| {
            registered.parse(indexes).map(Arc::new).map_err(|cause| format!("schema {id} cannot be used: {cause}"))
        };
        Ok(self.schemas.entry((id, indexes)).or_insert_with_key(parse).clone())
    }

    /// This blocks, because the source decodes without awaiting.
    fn learn(&mut self, id: u32) -> Result<()> {
        match self.texts.get(&id) {
            Some(Known::Registered(_)) => return Ok(()),
            Some(Known::UnknownSince(time)) if time.elapsed() < UNKNOWN_ID_EXPIRY => return Ok(()),
            _ => {}
        }
        let runtime = tokio::runtime::Handle::current();
        let known = tokio::task::block_in_place(|| runtime.block_on(self.fetch(id)))?;
        self.texts.insert(id, known);
        Ok(())
    }

    async fn fetch(&self, id: u32) -> Result<Known> {
        let mut waits = WAITS_FOR_NEW_ID.into_iter();
        loop {
            let Reply { status, body } = self.call(Method::GET, &["schemas", "ids", &id.to_string()], None).await?;
            if status.is_success() {
                let schema_type = body["schemaType"].as_str().unwrap_or("AVRO").to_owned();
                return Ok(Known::Registered(Registered { schema_type, texts: self.with_references(body).await? }));
            }
            if body["error_code"] != SCHEMA_NOT_FOUND {
                return Err(self.error(Code::ServerRefused, format!("{status} for schema {id}. Check `{URL}`")));
            }
            let Some(wait) = waits.next() else { return Ok(Known::UnknownSince(Instant::now())) };
            tokio::time::sleep(wait).await;
        }
    }

    /// Takes the registry's reply for a schema, and returns [`Registered::texts`].
    async fn with_references(&self, schema: Value) -> Result<Vec<SchemaText>> {
        let mut texts = Vec::new();
        let mut seen = HashSet::new();
        let mut path = vec![("registered.proto".to_owned(), schema)];
        while let Some((name, schema)) = path.pop() {
            let mut references = schema["references"].as_array().into_iter().flatten();
            let Some(reference) = references.find(|reference| seen.insert(reference["name"].to_string())).cloned()
            else {
                texts.push(SchemaText { name, text: schema["schema"].as_str().unwrap_or_default().to_owned() });
                continue;
            };
            if seen.len() > MAX_REFERENCES {
                return Err(self.error(Code::TooLarge, format!("a schema refers to over {MAX_REFERENCES} others")));
            }
            let subject = reference["subject"].as_str().unwrap_or_default();
            let version = reference["version"].to_string();
            // A version that has been deleted still serves the schemas that refer to it.
            let request = self.request(Method::GET, &["subjects", subject, "versions", &version], None);
            let reply = self.send(request.query(&[("deleted", "true")])).await?;
            if !reply.status.is_success() {
                return Err(self.subject_refused(subject, &reply));
            }
            path.extend([(name, schema), (reference["name"].as_str().unwrap_or_default().to_owned(), reply.body)]);
        }
        Ok(texts)
    }

    async fn call(&self, method: Method, path: &[&str], body: Option<Value>) -> Result<Reply> {
        tracing::debug!("sending {method} /{} to the schema registry", path.join("/"));
        self.send(self.request(method, path, body)).await
    }

    /// Fails for the statuses that mean the same on every path, and leaves the others to the caller.
    async fn send(&self, request: RequestBuilder) -> Result<Reply> {
        let started = Instant::now();
        let response = request.send().await.map_err(|cause| self.no_reply(&cause))?;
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
