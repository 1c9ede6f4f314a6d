//! Parses Java's login line, `MODULE required NAME="VALUE" ...;`.

use std::collections::BTreeMap;

use pipeline_api::{Options, Problem};

pub const JAAS: &str = "properties.sasl.jaas.config";
/// An option of OAuth's module that starts with this is a SASL extension.
pub const EXTENSION_PREFIX: &str = "extension_";

const OAUTH_OPTIONS: &[&str] = &["clientId", "clientSecret", "scope"];
const IAM_OPTIONS: &[&str] = &[
    "awsProfileName",
    "awsRoleArn",
    "awsRoleSessionName",
    "awsRoleExternalId",
    "awsRoleAccessKeyId",
    "awsRoleSecretAccessKey",
    "awsRoleSessionToken",
    "awsStsRegion",
];
/// These only tune Amazon's Java library.
const IAM_TUNING: &[&str] = &["awsDebugCreds", "awsMaxRetries", "awsMaxBackOffTimeMs"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Module {
    /// PLAIN's module, or SCRAM's.
    Password,
    Oauth,
    Iam,
}

pub struct Jaas {
    pub module: Module,
    /// Any of the values may be a secret.
    pub options: BTreeMap<String, String>,
}

impl Jaas {
    pub fn read(options: &mut Options) -> Option<Self> {
        let line = options.secret(JAAS)?;
        match parse(line.expose()) {
            Ok(jaas) => {
                for name in IAM_TUNING {
                    if jaas.options.contains_key(*name) {
                        options.report(JAAS, Problem::note(format!("`{name}` has no effect here")));
                    }
                }
                Some(jaas)
            }
            Err(fix) => {
                options.report(JAAS, Problem::error(format!("`{JAAS}` cannot be translated")).fix(fix));
                None
            }
        }
    }

    pub fn get(&self, name: &str) -> Option<String> {
        self.options.get(name).cloned()
    }
}

/// The error is a fix, and repeats nothing of the text.
fn parse(text: &str) -> Result<Jaas, String> {
    const FIX: &str = "write PlainLoginModule, ScramLoginModule, OAuthBearerLoginModule or IAMLoginModule, then \
        `required`, then options such as username=\"...\" password=\"...\";";

    let words = shlex::split(text.trim().trim_end_matches(';')).ok_or(FIX)?;
    let [class, _flag, pairs @ ..] = &words[..] else { return Err(FIX.to_owned()) };
    // Flink moves these classes to packages of its own, so only the last part of the name counts.
    let module = match class.rsplit('.').next() {
        Some(name) if name.ends_with("PlainLoginModule") || name.ends_with("ScramLoginModule") => Module::Password,
        Some("OAuthBearerLoginModule") => Module::Oauth,
        Some("IAMLoginModule") => Module::Iam,
        _ => return Err(FIX.to_owned()),
    };

    let mut options = BTreeMap::new();
    for pair in pairs {
        let (name, value) = pair.split_once('=').ok_or(FIX)?;
        options.insert(name.to_owned(), value.to_owned());
    }

    let names: Vec<&str> = options.keys().map(String::as_str).collect();
    let is_for_oauth = |name: &&str| OAUTH_OPTIONS.contains(name) || name.starts_with(EXTENSION_PREFIX);
    let is_for_iam = |name: &&str| IAM_OPTIONS.contains(name) || IAM_TUNING.contains(name);
    let has_known_options = match module {
        Module::Password => names == ["password", "username"],
        Module::Oauth => names.iter().all(is_for_oauth) || names.iter().all(is_for_iam),
        Module::Iam => names.iter().all(is_for_iam),
    };
    match module {
        _ if has_known_options => Ok(Jaas { module, options }),
        Module::Password => Err("give this module username=\"...\" password=\"...\", and no other option".to_owned()),
        Module::Oauth => Err(format!("give this module only {} and extension_NAME", OAUTH_OPTIONS.join(", "))),
        Module::Iam => Err(format!("give this module only {}", IAM_OPTIONS.join(", "))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jaas_line_gives_its_login_as_java_reads_it() {
        let line = |options: &str| {
            parse(&format!("org.apache.kafka.common.security.scram.ScramLoginModule required\n {options};"))
                .map(|jaas| [jaas.options["username"].clone(), jaas.options["password"].clone()])
        };
        assert_eq!(line(r#"username="a b" password="p\"w;$#""#), Ok(["a b".to_owned(), "p\"w;$#".to_owned()]));
        assert_eq!(line("password='x' username='y' "), Ok(["y".to_owned(), "x".to_owned()]));
        assert!(line(r#"username="a" password="b" tokenauth="true""#).is_err());
        assert!(parse("com.sun.security.auth.module.Krb5LoginModule required useKeyTab=true a=b;").is_err());
    }

    #[test]
    fn a_module_for_tokens_takes_its_own_options() {
        let module = |text: &str| parse(text).ok().map(|jaas| jaas.module);
        assert_eq!(module("software.amazon.msk.auth.iam.IAMLoginModule required;"), Some(Module::Iam));
        assert_eq!(module("a.OAuthBearerLoginModule required clientId='a' extension_pool='b';"), Some(Module::Oauth));
        assert_eq!(module("a.OAuthBearerLoginModule required awsProfileName='a';"), Some(Module::Oauth));
        assert_eq!(module("a.IAMLoginModule required clientId='a';"), None);
    }
}
