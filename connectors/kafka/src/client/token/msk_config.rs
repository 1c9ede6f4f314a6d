//! Translates the options of Amazon's Java library for MSK into an AWS identity.

use pipeline_api::{Options, Problem};
use pipeline_iam::AwsLogin;
use pipeline_iam::msk::MskTokens;

use crate::client::jaas::{JAAS, Jaas};

/// `login` is what the block's `aws.` keys say. The login line adds to it.
pub fn read(options: &mut Options, mut login: AwsLogin, jaas: Option<&Jaas>, brokers: &str) -> MskTokens {
    let Some(jaas) = jaas else { return MskTokens::new(login, brokers, None) };
    let settings = [
        ("awsProfileName", &mut login.profile),
        ("awsRoleArn", &mut login.role_arn),
        ("awsRoleSessionName", &mut login.role_session_name),
        ("awsRoleExternalId", &mut login.external_id),
        ("awsRoleAccessKeyId", &mut login.access_key_id),
        ("awsRoleSecretAccessKey", &mut login.secret_access_key),
        ("awsRoleSessionToken", &mut login.session_token),
    ];
    for (name, setting) in settings {
        let Some(value) = jaas.get(name) else { continue };
        if setting.replace(value).is_some() {
            let problem = Problem::error(format!("`{name}` is also given by one of the `aws.` keys"));
            options.report(JAAS, problem.fix("remove one of the two"));
        }
    }

    if jaas.options.keys().any(|name| name.starts_with("awsRole")) && login.role_arn.is_none() {
        let problem = Problem::error("the login line has options of a role, and names no role");
        options.report(JAAS, problem.fix("add awsRoleArn, or remove them"));
    }
    if jaas.options.contains_key("awsRoleAccessKeyId") != jaas.options.contains_key("awsRoleSecretAccessKey") {
        let problem = Problem::error("awsRoleAccessKeyId and awsRoleSecretAccessKey go together");
        options.report(JAAS, problem.fix("set both"));
    }
    MskTokens::new(login, brokers, jaas.get("awsStsRegion"))
}
