//! The `aws.` options of a block that logs in with IAM.

use pipeline_api::{KeyHelp, Options, Problem};
use pipeline_aws::AwsLogin;

const REGION: &str = "aws.region";
const KEY_ID: &str = "aws.access-key-id";
const SECRET_KEY: &str = "aws.secret-access-key";
const SESSION_TOKEN: &str = "aws.session-token";
const PROFILE: &str = "aws.profile";
const ROLE: &str = "aws.role-arn";
const SESSION_NAME: &str = "aws.role-session-name";
const EXTERNAL_ID: &str = "aws.external-id";
const STS_ENDPOINT: &str = "aws.sts-endpoint";

const HELP: KeyHelp = &[
    (REGION, "For IAM: the server's region. The default is the one in its host name, or else `AWS_REGION`."),
    (KEY_ID, "For IAM: an access key. The default is to find one as AWS's own tools do."),
    (SECRET_KEY, "The secret of `aws.access-key-id`."),
    (SESSION_TOKEN, "The session token of `aws.access-key-id`, if that key is temporary."),
    (PROFILE, "For IAM: a profile in AWS's configuration files. The default is `AWS_PROFILE`."),
    (ROLE, "For IAM: a role to assume, and to log in as."),
    (SESSION_NAME, "The session name under which the role is assumed."),
    (EXTERNAL_ID, "The external id that the role's trust policy asks for."),
    (STS_ENDPOINT, "The address at which the role is assumed. The default is that of the region's STS."),
];

/// The first key of each pair is of no use without the second.
const NEEDS: [(&str, &str); 5] =
    [(KEY_ID, SECRET_KEY), (SECRET_KEY, KEY_ID), (SESSION_TOKEN, KEY_ID), (SESSION_NAME, ROLE), (EXTERNAL_ID, ROLE)];

pub fn read_keys(options: &mut Options) -> AwsLogin {
    options.explain(HELP);
    for (key, needed) in NEEDS {
        if options.has(key) && !options.has(needed) {
            options.report(key, Problem::error(format!("`{key}` needs `{needed}`")).fix("set both, or neither"));
        }
    }

    let is_region =
        |name: &str| !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    AwsLogin {
        region: options.text_where(REGION, is_region, "write a region's name, such as eu-west-1"),
        access_key_id: read_secret(options, KEY_ID),
        secret_access_key: read_secret(options, SECRET_KEY),
        session_token: read_secret(options, SESSION_TOKEN),
        profile: options.text(PROFILE),
        role_arn: options.text(ROLE),
        role_session_name: options.text(SESSION_NAME),
        external_id: read_secret(options, EXTERNAL_ID),
        sts_endpoint: options.text(STS_ENDPOINT),
    }
}

/// Reports the first of the keys that a block has although it does not log in with IAM. `fix` says how it would.
pub fn refuse_keys(options: &mut Options, fix: &str) {
    if let Some((key, _)) = HELP.iter().find(|(key, _)| options.has(key)) {
        options.report(key, Problem::error(format!("`{key}` would not be used")).fix(fix));
    }
}

fn read_secret(options: &mut Options, key: &'static str) -> Option<String> {
    options.secret(key).map(|secret| secret.expose().to_owned())
}
