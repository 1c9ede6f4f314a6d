//! Translates Java's security properties into librdkafka's, and checks that none is given in vain.

use std::collections::BTreeMap;

use pipeline_api::{Options, Problem, Secret};

const JAAS: &str = "properties.sasl.jaas.config";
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
pub fn read(options: &mut Options, properties: &mut Properties) {
    read_files(options, properties);
    read_jaas(options, properties);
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

fn read_jaas(options: &mut Options, properties: &mut Properties) {
    let Some(line) = options.secret(JAAS) else { return };
    match parse_jaas(line.expose()) {
        Ok(login) => {
            set(properties, "sasl.username", &login.user);
            set(properties, "sasl.password", &login.password);
        }
        Err(fix) => options.report(JAAS, Problem::error(format!("`{JAAS}` cannot be translated")).fix(fix)),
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

struct Login {
    user: String,
    password: String,
}

/// Parses `MODULE required username="..." password="...";`. The error is a fix, and repeats nothing of the text.
fn parse_jaas(text: &str) -> Result<Login, &'static str> {
    const FIX: &str = "write PlainLoginModule or ScramLoginModule, `required`, and username=\"...\" password=\"...\";";

    let words = shlex::split(text.trim().trim_end_matches(';')).ok_or(FIX)?;
    let [module, _flag, first, second] = &words[..] else { return Err(FIX) };
    if !module.ends_with("PlainLoginModule") && !module.ends_with("ScramLoginModule") {
        return Err(FIX);
    }

    let value = |name: &str| first.strip_prefix(name).or(second.strip_prefix(name)).map(str::to_owned).ok_or(FIX);
    Ok(Login { user: value("username=")?, password: value("password=")? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jaas_line_gives_its_login_as_java_reads_it() {
        let line = |options: &str| {
            parse_jaas(&format!("org.apache.kafka.common.security.scram.ScramLoginModule required\n {options};"))
                .map(|login| [login.user, login.password])
        };
        assert_eq!(line(r#"username="a b" password="p\"w;$#""#), Ok(["a b".to_owned(), "p\"w;$#".to_owned()]));
        assert_eq!(line("password='x' username='y' "), Ok(["y".to_owned(), "x".to_owned()]));
        assert!(line(r#"username="a" password="b" tokenauth="true""#).is_err());
        assert!(parse_jaas("com.sun.security.auth.module.Krb5LoginModule required useKeyTab=true a=b;").is_err());
    }
}
