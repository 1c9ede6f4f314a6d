//! A schema registry, by Confluent's REST API. What it has answered once is kept, since ids never change.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use pipeline_api::{Error, Options, Problem, Result, Secret};
use pipeline_formats::AvroSchema;
use reqwest::{Client, Method, StatusCode, Url};
use serde_json::{Value, json};

const URL: &str = "avro-confluent.url";
const LOGIN: &str = "avro-confluent.basic-auth.user-info";
const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, Clone)]
pub struct RegistryConfig {
    url: Url,
    /// `USER:PASSWORD`.
    login: Option<Secret>,
}

impl RegistryConfig {
    pub fn read(options: &mut Options, is_needed: bool) -> Option<Self> {
        if is_needed {
            options.require(URL, "http://localhost:8081");
        } else if options.has(URL) {
            options.report(URL, Problem::note(format!("`{URL}` has no effect without that format")));
        }
        options.choice("avro-confluent.basic-auth.credentials-source", &[("USER_INFO", ())]);
        let parse = |text: &str| {
            let url = Url::parse(text).ok().filter(|url| {
                url.scheme().starts_with("http") && url.username().is_empty() && url.password().is_none()
            });
            url.ok_or_else(|| format!("write an http or https address, and put its login in `{LOGIN}`"))
        };
        let url = options.parsed(URL, pipeline_api::KeyKind::Text, parse);
        let login = options.secret(LOGIN);
        Some(Self { url: url.filter(|_| is_needed)?, login })
    }
}

pub struct Registry {
    config: RegistryConfig,
    client: Client,
    /// By subject and schema.
    ids: HashMap<(String, String), u32>,
    /// `None` for an id that is not of an Avro schema.
    schemas: HashMap<u32, Option<Arc<AvroSchema>>>,
}

impl Registry {
    pub fn new(config: &RegistryConfig) -> Result<Self> {
        let client = Client::builder().timeout(TIMEOUT).build().map_err(|cause| Error::fatal(cause.to_string()))?;
        Ok(Self { config: config.clone(), client, ids: HashMap::new(), schemas: HashMap::new() })
    }

    fn failed(&self, may_pass: bool, cause: impl std::fmt::Display) -> Error {
        let message = format!("the schema registry at {}: {cause}", self.config.url);
        if may_pass { Error::transient(message) } else { Error::fatal(message) }
    }

    async fn call(&self, method: Method, path: &[&str], body: Option<Value>) -> Result<(StatusCode, Value)> {
        let mut url = self.config.url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        let mut request = self.client.request(method, url);
        if let Some((user, password)) =
            self.config.login.as_ref().map(|login| login.expose().split_once(':').unwrap_or((login.expose(), "")))
        {
            request = request.basic_auth(user, Some(password));
        }
        if let Some(body) = body {
            request = request.header("Content-Type", "application/vnd.schemaregistry.v1+json").body(body.to_string());
        }
        let reply = async {
            let response = request.send().await?;
            Ok((response.status(), response.bytes().await?))
        };
        let (status, body) = reply.await.map_err(|cause: reqwest::Error| {
            let root = pipeline_api::root_cause(&cause);
            self.failed(!root.contains("certificate"), root)
        })?;
        match status.as_u16() {
            401 | 403 => Err(self.failed(false, format!("{status}. Check `{LOGIN}`"))),
            408 | 429 | 500.. => Err(self.failed(true, status)),
            _ => Ok((status, serde_json::from_slice(&body).unwrap_or_default())),
        }
    }

    /// Makes sure that it answers and takes the login.
    pub async fn check(&self) -> Result<()> {
        let (status, _) = self.call(Method::GET, &["schemas", "types"], None).await?;
        if status.is_success() { Ok(()) } else { Err(self.failed(false, format!("{status}. Check `{URL}`"))) }
    }

    pub async fn register(&mut self, subject: String, schema: String) -> Result<u32> {
        let key = (subject, schema);
        if let Some(id) = self.ids.get(&key) {
            return Ok(*id);
        }
        let (status, answer) =
            self.call(Method::POST, &["subjects", &key.0, "versions"], Some(json!({"schema": key.1}))).await?;
        let Some(id) = answer["id"].as_u64().and_then(|id| id.try_into().ok()).filter(|_| status.is_success()) else {
            let fix =
                if status == StatusCode::CONFLICT { ". Relax that subject's compatibility, and run again" } else { "" };
            return Err(self.failed(
                false,
                format!(
                    "subject {} was refused: {status} {:.500}{fix}",
                    key.0,
                    answer["message"].as_str().unwrap_or_default()
                ),
            ));
        };
        self.ids.insert(key, id);
        Ok(id)
    }

    /// For a source, which reads without awaiting.
    pub fn schema(&mut self, id: u32) -> Result<Option<Arc<AvroSchema>>> {
        if !self.schemas.contains_key(&id) {
            let number = id.to_string();
            let runtime = tokio::runtime::Handle::current();
            let (status, answer) = tokio::task::block_in_place(|| {
                runtime.block_on(self.call(Method::GET, &["schemas", "ids", &number], None))
            })?;
            if !status.is_success() && answer["error_code"] != 40403 {
                return Err(self.failed(false, format!("{status} for schema {id}. Check `{URL}`")));
            }
            let text =
                answer["schema"].as_str().filter(|_| answer["schemaType"].as_str().is_none_or(|kind| kind == "AVRO"));
            self.schemas.insert(id, text.and_then(AvroSchema::parse).map(Arc::new));
        }
        Ok(self.schemas[&id].clone())
    }

    /// A record as Debezium's JSON. The inner error is the record's own.
    pub fn decode(&mut self, record: &[u8]) -> Result<Result<Vec<u8>, &'static str>> {
        let Some(([0, id @ ..], rest)) = record.split_first_chunk::<5>() else {
            return Ok(Err("the record does not start as Confluent's Avro does"));
        };
        let schema =
            self.schema(u32::from_be_bytes(*id))?.ok_or("the registry has no Avro schema with the record's id");
        Ok(schema.and_then(|schema| {
            schema
                .to_debezium_json(rest)
                .ok_or("the record does not fit its Avro schema, or has a time that is finer than microseconds")
        }))
    }
}
