//! Makes a client of any kind from the file's settings and the caller's.

use std::ops::Deref;

use pipeline_api::{Code, Error, Result};
use rdkafka::ClientConfig;
use rdkafka::admin::AdminClient;
use rdkafka::bindings::rd_kafka_t;
use rdkafka::config::FromClientConfigAndContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::producer::{BaseProducer, Producer};

use super::cluster::Cluster;
use super::context::Context;
use super::token::Renewal;

/// A setting's name and its value.
pub type Setting<'a> = (&'a str, &'a str);

/// A producer, a consumer or an admin client.
pub trait KafkaClient: FromClientConfigAndContext<Context> {
    /// librdkafka's own client, which lives as long as this one.
    fn native(&self) -> *mut rd_kafka_t;
}

impl KafkaClient for BaseProducer<Context> {
    fn native(&self) -> *mut rd_kafka_t {
        self.client().native_ptr()
    }
}

impl KafkaClient for BaseConsumer<Context> {
    fn native(&self) -> *mut rd_kafka_t {
        self.client().native_ptr()
    }
}

impl KafkaClient for AdminClient<Context> {
    fn native(&self) -> *mut rd_kafka_t {
        self.inner().native_ptr()
    }
}

/// A client whose token, if it needs one, is renewed for as long as it lives.
pub struct LoggedIn<Client> {
    /// It comes first, so that it is dropped before the client that it points to.
    _renewal: Option<Renewal>,
    client: Client,
}

impl<Client> Deref for LoggedIn<Client> {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

/// The file's properties override `defaults`, and `fixed` overrides both. The call blocks if a token must be fetched.
pub fn create<Client: KafkaClient>(
    cluster: &Cluster,
    defaults: &[Setting],
    fixed: &[Setting],
) -> Result<LoggedIn<Client>> {
    let mut settings = ClientConfig::new();
    settings.set("bootstrap.servers", &cluster.brokers);
    settings.set("client.id", cluster.with_shard_label(&cluster.base_name()));
    for (name, value) in defaults {
        settings.set(canonical(name), *value);
    }
    for (name, value) in &cluster.properties {
        settings.set(canonical(name), value.expose());
    }
    for (name, value) in fixed {
        settings.set(canonical(name), *value);
    }

    let client: Client =
        settings.create_with_context(Context::new(&cluster.brokers, cluster.tokens.clone())).map_err(|error| {
            Error::new(Code::InvalidFile, format!("the Kafka client's properties do not work: {error}"))
        })?;
    let renewal = match &cluster.tokens {
        // SAFETY: the two stay together in a `LoggedIn`, which drops the renewal first.
        Some(tokens) => Some(unsafe { Renewal::start(client.native(), tokens.clone()) }?),
        None => None,
    };
    Ok(LoggedIn { _renewal: renewal, client })
}

/// Settings are applied in no fixed order, so two names for one setting must become one.
fn canonical(name: &str) -> &str {
    match name {
        "compression.codec" => "compression.type",
        "queue.buffering.max.ms" => "linger.ms",
        name => name,
    }
}
