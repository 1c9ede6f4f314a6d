//! Makes a client of any kind from the file's settings and the caller's.

use pipeline_api::{Code, Error, Result};
use rdkafka::ClientConfig;
use rdkafka::config::FromClientConfigAndContext;

use super::cluster::Cluster;
use super::context::Context;

/// A setting's name and its value.
pub type Setting<'a> = (&'a str, &'a str);

/// The file's properties override `defaults`, and `fixed` overrides both.
pub fn create<Client: FromClientConfigAndContext<Context>>(
    cluster: &Cluster,
    defaults: &[Setting],
    fixed: &[Setting],
) -> Result<Client> {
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

    settings
        .create_with_context(Context::new(&cluster.brokers))
        .map_err(|error| Error::new(Code::InvalidFile, format!("the Kafka client's properties do not work: {error}")))
}

/// Settings are applied in no fixed order, so two names for one setting must become one.
fn canonical(name: &str) -> &str {
    match name {
        "compression.codec" => "compression.type",
        "queue.buffering.max.ms" => "linger.ms",
        name => name,
    }
}
