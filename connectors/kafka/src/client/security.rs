//! Translates Java's security properties into librdkafka's, and checks that none is given in vain.

use std::collections::BTreeMap;

use pipeline_api::{Options, Problem, Secret};

use super::jaas::{JAAS, Jaas, Module};

const HOST_CHECK: &str = "properties.ssl.endpoint.identification.algorithm";
const TRUSTSTORE: &str = "properties.ssl.truststore.location";
const TRUSTSTORE_TYPE: &str = "properties.ssl.truststore.type";
const KEYSTORE_TYPE: &str = "properties.ssl.keystore.type";
const CA_LOCATION: &str = "ssl.ca.location";
/// librdkafka's word for the system's own certificate authorities.
const SYSTEM_AUTHORITIES: &str = "probe";

/// The keys that name a file, each with librdkafka's name for it. A relative path starts at the pipeline file's folder.
const FILES: [(&str, &str); 5] = [
    (TRUSTSTORE, CA_LOCATION),
    ("properties.ssl.ca.location", CA_LOCATION),
    ("properties.ssl.certificate.location", "ssl.certificate.location"),
    ("properties.ssl.key.location", "ssl.key.location"),
    ("properties.ssl.keystore.location", "ssl.keystore.location"),
];

type Properties = BTreeMap<String, Secret>;

/// Whether [`read`] takes care of this key.
pub fn reads(key: &str) -> bool {
    [JAAS, HOST_CHECK, TRUSTSTORE_TYPE, KEYSTORE_TYPE].contains(&key) || FILES.iter().any(|(file, _)| *file == key)
}

/// Adds to `properties`, which must hold all the others already.
pub fn read(options: &mut Options, properties: &mut Properties, jaas: Option<&Jaas>) {
    read_files(options, properties);
    if let Some(jaas) = jaas.filter(|jaas| jaas.module == Module::Password) {
        set(properties, "sasl.username", &jaas.get("username").unwrap_or_default());
        set(properties, "sasl.password", &jaas.get("password").unwrap_or_default());
    }
    if let Some(check) = options.choice(HOST_CHECK, &[("https", "https"), ("none", "none"), ("", "none")]) {
        set(properties, "ssl.endpoint.identification.algorithm", check);
    }
    check_store_types(options);

    let protocol = properties.get("security.protocol").map_or("", Secret::expose).to_lowercase();
    check_protocol(options, &protocol);
    if protocol.contains("ssl") && !properties.contains_key(CA_LOCATION) && !properties.contains_key("ssl.ca.pem") {
        // The OpenSSL that is linked in does not know where this system keeps its authorities.
        set(properties, CA_LOCATION, SYSTEM_AUTHORITIES);
    }
}

fn set(properties: &mut Properties, name: &str, value: &str) {
    properties.insert(name.to_owned(), value.to_owned().into());
}

fn read_files(options: &mut Options, properties: &mut Properties) {
    for (key, name) in FILES {
        let Some(path) = options.path(key) else { continue };
        if path == options.folder().join(SYSTEM_AUTHORITIES) {
            set(properties, name, SYSTEM_AUTHORITIES);
        } else {
            set(properties, name, &path.to_string_lossy());
        }
    }
}

/// librdkafka cannot read JKS, which is what Java takes a truststore to be unless its type is given.
fn check_store_types(options: &mut Options) {
    options.choice(KEYSTORE_TYPE, &[("PKCS12", ())]);
    let is_pem = options.choice(TRUSTSTORE_TYPE, &[("PEM", ())]).is_some();
    if !is_pem && options.has(TRUSTSTORE) && !options.has(TRUSTSTORE_TYPE) {
        let fix = format!("export it with `keytool -list -rfc`, and set `{TRUSTSTORE_TYPE}: PEM`");
        options.report(TRUSTSTORE, Problem::error("a Java truststore cannot be read").fix(fix));
    }
}

/// Reports a setting of TLS or SASL that `protocol` would leave unused.
fn check_protocol(options: &mut Options, protocol: &str) {
    let is_unresolved = protocol.is_empty() && options.has("properties.security.protocol");
    if is_unresolved {
        return;
    }

    let keys = options.keys_with_prefix("properties.");
    for (layer, protocols) in [("ssl", "SSL or SASL_SSL"), ("sasl", "SASL_SSL")] {
        let prefix = format!("properties.{layer}.");
        if !protocol.contains(layer)
            && let Some(key) = keys.iter().find(|key| key.starts_with(&prefix))
        {
            let problem = Problem::error(format!("`{key}` would not be used"));
            options.report(key, problem.fix(format!("set `properties.security.protocol` to {protocols}")));
        }
    }
}
