//! Tells from the file whether the brokers take tokens, and of which kind. It knows Java's names and librdkafka's.

use std::collections::BTreeMap;

use pipeline_api::{KeyKind, Options, Problem, Secret};

use super::cache::{Issuer, Tokens};
use super::{msk_config, oauth_config};
use crate::client::jaas::{JAAS, Jaas, Module};

const MECHANISM: &str = "properties.sasl.mechanism";
const MECHANISM_ALIAS: &str = "properties.sasl.mechanisms";
const OAUTHBEARER: &str = "OAUTHBEARER";
const AWS_MSK_IAM: &str = "AWS_MSK_IAM";
const OAUTH_PREFIX: &str = "properties.sasl.oauthbearer.";
/// With these, librdkafka makes unsigned tokens by itself, for a broker that is set up for trials.
const UNSIGNED_TOKENS: &str = "properties.enable.sasl.oauthbearer.unsecure.jwt";
const UNSIGNED_CLAIMS: &str = "properties.sasl.oauthbearer.config";

const HANDLERS: [&str; 2] =
    ["properties.sasl.login.callback.handler.class", "properties.sasl.client.callback.handler.class"];
const JVM_TUNING: &[&str] = &[
    "properties.sasl.login.connect.timeout.ms",
    "properties.sasl.login.read.timeout.ms",
    "properties.sasl.login.refresh.buffer.seconds",
    "properties.sasl.login.refresh.min.period.seconds",
    "properties.sasl.login.refresh.window.factor",
    "properties.sasl.login.refresh.window.jitter",
    "properties.sasl.login.retry.backoff.max.ms",
    "properties.sasl.login.retry.backoff.ms",
    "properties.sasl.oauthbearer.scope.claim.name",
    "properties.sasl.oauthbearer.sub.claim.name",
];

#[derive(Debug, Clone, Copy, PartialEq)]
enum TokenKind {
    Oauth,
    Msk,
}

/// Whether [`read`] takes care of this key.
pub fn reads(key: &str) -> bool {
    let is_for_oauth = key.starts_with(OAUTH_PREFIX) && key != UNSIGNED_CLAIMS;
    is_for_oauth || key == oauth_config::CA || HANDLERS.contains(&key) || JVM_TUNING.contains(&key)
}

/// Returns `None` if the login needs no token. `properties` must hold all the others already.
pub fn read(
    options: &mut Options,
    properties: &mut BTreeMap<String, Secret>,
    jaas: Option<&Jaas>,
    brokers: &str,
) -> Option<Tokens> {
    let mut handlers = Vec::new();
    for key in HANDLERS {
        handlers.extend(options.parsed(key, KeyKind::Text, parse_handler));
    }
    let oauth = oauth_config::read(options, jaas);
    let aws = pipeline_iam::read_keys(options);
    options.ignore(JVM_TUNING);
    options.refuse(&[OAUTH_PREFIX]);

    let mechanism = properties.get("sasl.mechanism").or(properties.get("sasl.mechanisms"));
    let mechanism = mechanism.map(|name| name.expose().to_owned());
    let mechanism_is_unresolved = mechanism.is_none() && (options.has(MECHANISM) || options.has(MECHANISM_ALIAS));
    let handler_is_unresolved = handlers.is_empty() && HANDLERS.iter().any(|key| options.has(key));
    if mechanism_is_unresolved || handler_is_unresolved || (jaas.is_none() && options.has(JAAS)) {
        return None;
    }

    let module = jaas.map(|jaas| jaas.module);
    let kind = match mechanism.as_deref() {
        Some(AWS_MSK_IAM) => Some(TokenKind::Msk),
        Some(OAUTHBEARER) if handlers.contains(&TokenKind::Msk) || module == Some(Module::Iam) => Some(TokenKind::Msk),
        Some(OAUTHBEARER) if options.has(UNSIGNED_TOKENS) && !options.has(oauth_config::ENDPOINT) => return None,
        Some(OAUTHBEARER) => Some(TokenKind::Oauth),
        _ => None,
    };
    refuse_unused(options, kind, jaas);

    let tokens = match kind? {
        TokenKind::Oauth => oauth.into_tokens(options)?,
        TokenKind::Msk => {
            require_tls(options, properties);
            Tokens::new(Issuer::Msk(msk_config::read(options, aws, jaas, brokers)), Vec::new())
        }
    };
    properties.remove("sasl.mechanisms");
    properties.insert("sasl.mechanism".to_owned(), OAUTHBEARER.to_owned().into());
    Some(tokens)
}

/// No Java class can run here, so a handler only tells which kind of token is meant.
fn parse_handler(class: &str) -> Result<TokenKind, String> {
    match class.trim().rsplit('.').next() {
        Some("OAuthBearerLoginCallbackHandler") => Ok(TokenKind::Oauth),
        Some("IAMClientCallbackHandler" | "IAMOAuthBearerLoginCallbackHandler") => Ok(TokenKind::Msk),
        _ => {
            Err("only Kafka's OAuthBearerLoginCallbackHandler and the handlers of MSK's IAM are translated".to_owned())
        }
    }
}

/// Reports the settings that belong to another login than the one that the mechanism names.
fn refuse_unused(options: &mut Options, kind: Option<TokenKind>, jaas: Option<&Jaas>) {
    let oauth_fix = format!("for OAuth, set `{MECHANISM}: {OAUTHBEARER}`; or remove it");
    let msk_fix = format!("for MSK's IAM, set `{MECHANISM}: {AWS_MSK_IAM}`; or remove it");
    if kind != Some(TokenKind::Oauth) {
        refuse_first(options, oauth_config::KEYS, &oauth_fix);
    }
    if kind != Some(TokenKind::Msk) {
        pipeline_iam::refuse_keys(options, &msk_fix);
    }
    match kind {
        Some(_) => refuse_first(options, &["properties.sasl.username", "properties.sasl.password"], "remove it"),
        None => refuse_first(options, &HANDLERS, &format!("set `{MECHANISM}: {OAUTHBEARER}`, or remove it")),
    }

    let Some(jaas) = jaas else { return };
    let is_for_aws = jaas.module == Module::Iam || jaas.options.keys().any(|name| name.starts_with("aws"));
    let (is_used, fix) = match jaas.module {
        Module::Password => (kind.is_none(), format!("set `{MECHANISM}` to PLAIN or to one of SCRAM's; or remove it")),
        _ if is_for_aws => (kind == Some(TokenKind::Msk), msk_fix),
        _ if jaas.options.is_empty() => (kind.is_some(), oauth_fix),
        _ => (kind == Some(TokenKind::Oauth), oauth_fix),
    };
    if !is_used {
        refuse_first(options, &[JAAS], &fix);
    }
}

fn refuse_first(options: &mut Options, keys: &[&str], fix: &str) {
    if let Some(key) = keys.iter().find(|key| options.has(key)) {
        options.report(key, Problem::error(format!("`{key}` would not be used")).fix(fix));
    }
}

fn require_tls(options: &mut Options, properties: &BTreeMap<String, Secret>) {
    let protocol = properties.get("security.protocol").map_or("", Secret::expose);
    if protocol.eq_ignore_ascii_case("SASL_PLAINTEXT") {
        let problem = Problem::error("with this protocol, an IAM token would be sent unencrypted");
        options.report("properties.security.protocol", problem.fix("set it to SASL_SSL"));
    }
}
