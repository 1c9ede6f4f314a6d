//! The tokens that RDS and Aurora take in place of a password.

use std::sync::Arc;

use async_trait::async_trait;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use pipeline_api::{KeyHelp, Login, Options, Problem, Result, Secret, SslMode, TokenSource, Value};

use crate::keys::{read_keys, refuse_keys};
use crate::signer::{Signer, region_of_host};

const AUTHENTICATION: &str = "authentication";
const HELP: KeyHelp = &[(
    AUTHENTICATION,
    "`password`, the default, or `rds-iam`, which signs a new IAM token for each connection to RDS or Aurora. It \
     needs TLS, and makes `require` the least `ssl.mode`.",
)];

/// SigV4 escapes all but these.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// Makes `login` use tokens, if the block asks for that.
pub fn read(options: &mut Options, login: &mut Login) {
    options.explain(HELP);
    let aws = read_keys(options);
    match options.choice(AUTHENTICATION, &[("password", false), ("rds-iam", true)]) {
        Some(true) => {}
        // The value is wrong, which has been reported, or its `${...}` has no value here.
        None if options.has(AUTHENTICATION) => return,
        _ => return refuse_keys(options, "set `authentication: rds-iam`, or remove it"),
    }

    if options.has("password") {
        let problem = Problem::error("`password` would not be used with `authentication: rds-iam`");
        options.report("password", problem.fix("remove it"));
    }
    let names_mode = options.node("ssl.mode").is_some_and(|node| matches!(node.value, Value::Text { .. }));
    if names_mode && login.ssl < SslMode::Require {
        let problem = Problem::error("with this mode, an IAM token might be sent unencrypted");
        options.report("ssl.mode", problem.fix("set `ssl.mode: verify-full`, with Amazon's certificates as `ssl.ca`"));
    }
    login.ssl = login.ssl.max(SslMode::Require);

    let region = aws.region.clone().or_else(|| region_of_host(&login.host));
    login.tokens = Some(Arc::new(RdsTokens {
        signer: Signer::new(aws, region),
        address: format!("{}:{}", login.host.to_lowercase(), login.port),
        user: login.user.clone(),
    }));
}

#[derive(Debug)]
struct RdsTokens {
    signer: Signer,
    /// The server's host and port.
    address: String,
    user: String,
}

#[async_trait]
impl TokenSource for RdsTokens {
    /// A token is the signed URL without its scheme.
    async fn token(&self) -> Result<Secret> {
        let user = utf8_percent_encode(&self.user, ESCAPED).to_string();
        let url = format!("https://{}/?Action=connect&DBUser={user}", self.address);
        let signed = self.signer.sign(&url, "rds-db").await?;
        Ok(Secret::from(format!("{}/?{}", self.address, signed.query().unwrap_or_default())))
    }

    fn advice(&self) -> &'static str {
        "Check that IAM authentication is on for the server and for `username`, that the AWS identity is allowed \
         `rds-db:connect` as that user, and that `hostname`, `port` and `aws.region` are the server's own"
    }
}
