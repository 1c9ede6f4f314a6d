//! Java's security properties in librdkafka's names, and the check that none is given in vain.

use std::collections::BTreeMap;

use pipeline_api::{Options, Problem, Secret};

const JAAS: &str = "properties.sasl.jaas.config";
const HOST_CHECK: &str = "properties.ssl.endpoint.identification.algorithm";
const TRUST_TYPE: &str = "properties.ssl.truststore.type";
const KEYSTORE_TYPE: &str = "properties.ssl.keystore.type";
/// Each with librdkafka's name. A relative path starts at the file's folder.
const FILES: [(&str, &str); 5] = [
    ("properties.ssl.truststore.location", "ssl.ca.location"),
    ("properties.ssl.ca.location", "ssl.ca.location"),
    ("properties.ssl.certificate.location", "ssl.certificate.location"),
    ("properties.ssl.key.location", "ssl.key.location"),
    ("properties.ssl.keystore.location", "ssl.keystore.location"),
];

pub fn is_read(key: &str) -> bool {
    [JAAS, HOST_CHECK, TRUST_TYPE, KEYSTORE_TYPE].contains(&key) || FILES.iter().any(|(file, _)| *file == key)
}

/// Adds to the other properties.
pub fn read(options: &mut Options, properties: &mut BTreeMap<String, Secret>) {
    let mut set = |name: &str, value: String| properties.insert(name.to_owned(), value.into());
    for (key, name) in FILES {
        let path = options.path(key);
        // librdkafka's word for the system's own authorities.
        let spell = |path: std::path::PathBuf| {
            if path == options.folder().join("probe") {
                "probe".to_owned()
            } else {
                path.to_string_lossy().into_owned()
            }
        };
        path.map(|path| set(name, spell(path)));
    }
    match options.secret(JAAS).map(|line| parse_jaas(line.expose())) {
        Some(Ok([user, password])) => drop((set("sasl.username", user), set("sasl.password", password))),
        Some(Err(fix)) => options.report(JAAS, Problem::error(format!("`{JAAS}` cannot be translated")).fix(fix)),
        None => {}
    }
    let checks = [("https", "https"), ("none", "none"), ("", "none")];
    options.choice(HOST_CHECK, &checks).map(|check| set("ssl.endpoint.identification.algorithm", check.to_owned()));
    options.choice(KEYSTORE_TYPE, &[("PKCS12", ())]);
    if options.choice(TRUST_TYPE, &[("PEM", ())]).is_none() && options.has(FILES[0].0) && !options.has(TRUST_TYPE) {
        let problem = Problem::error("a Java truststore cannot be read");
        options.report(
            FILES[0].0,
            problem.fix(format!("export it with `keytool -list -rfc`, and set `{TRUST_TYPE}: PEM`")),
        );
    }

    let protocol =
        properties.get("security.protocol").map(|protocol| protocol.expose().to_lowercase()).unwrap_or_default();
    let is_unresolved = protocol.is_empty() && options.has("properties.security.protocol");
    for (layer, fix) in [("ssl", "SSL or SASL_SSL"), ("sasl", "SASL_SSL")] {
        let given = options
            .keys_with_prefix("properties.")
            .into_iter()
            .find(|key| key.starts_with(&format!("properties.{layer}.")));
        if let Some(key) = given.filter(|_| !protocol.contains(layer) && !is_unresolved) {
            options.report(
                key,
                Problem::error(format!("`{key}` would not be used"))
                    .fix(format!("set `properties.security.protocol` to {fix}")),
            );
        }
    }
    if !properties.contains_key("ssl.ca.location") && !properties.contains_key("ssl.ca.pem") && protocol.contains("ssl")
    {
        // The OpenSSL that is linked in does not know where this system keeps its authorities.
        properties.insert("ssl.ca.location".to_owned(), "probe".to_owned().into());
    }
}

/// The user and the password of `MODULE required username="..." password="...";`. No error repeats any of it.
fn parse_jaas(text: &str) -> Result<[String; 2], String> {
    let unfit =
        || "write PlainLoginModule or ScramLoginModule, `required`, and username=\"...\" password=\"...\";".to_owned();
    let words = shlex::split(text.trim().trim_end_matches(';')).ok_or_else(unfit)?;
    let is_known = words
        .first()
        .is_some_and(|module| module.ends_with("PlainLoginModule") || module.ends_with("ScramLoginModule"));
    let value =
        |name: &str| words.iter().skip(2).find_map(|word| word.strip_prefix(name)).map(str::to_owned).ok_or_else(unfit);
    if is_known && words.len() == 4 { Ok([value("username=")?, value("password=")?]) } else { Err(unfit()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jaas_line_gives_its_login_as_java_reads_it() {
        let line = |options: &str| {
            parse_jaas(&format!("org.apache.kafka.common.security.scram.ScramLoginModule required\n {options};"))
        };
        assert_eq!(line(r#"username="a b" password="p\"w;$#""#), Ok(["a b".to_owned(), "p\"w;$#".to_owned()]));
        assert_eq!(line("password='x' username='y' "), Ok(["y".to_owned(), "x".to_owned()]));
        assert!(line(r#"username="a" password="b" tokenauth="true""#).is_err());
        assert!(parse_jaas("com.sun.security.auth.module.Krb5LoginModule required useKeyTab=true a=b;").is_err());
    }
}
