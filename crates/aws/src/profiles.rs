//! Reads what a profile in `~/.aws/config` and `~/.aws/credentials` asks for.
//!
//! `reqsign` parses the files. Its own walk along `source_profile` is not used, because that ignores the endpoint of
//! STS, and cannot start from a process, a web identity or the machine's role.

use futures::FutureExt;
use pipeline_core::{Code, Error, Result};
use reqsign_aws_v4::{Credential, Profile, SharedConfig};

use crate::roles::Role;
use crate::system::{self, variable};

const DEFAULT_PROFILE: &str = "default";
/// A longer chain of `source_profile` is taken for a circle.
const MOST_ROLES: usize = 16;

pub struct ProfileLogin {
    pub source: KeySource,
    /// The roles to assume, each with the keys of the one before it.
    pub roles: Vec<Role>,
}

pub enum KeySource {
    Keys(Credential),
    Process {
        profile: String,
        command: String,
    },
    SingleSignOn {
        profile: String,
    },
    WebIdentity {
        role: Role,
        token_file: String,
    },
    /// The environment, the container or the machine.
    Surroundings,
}

/// With no name, this loads the profile in `AWS_PROFILE`, or the default one. One that is missing has no settings.
pub fn load(name: Option<&str>) -> Result<Profile> {
    let name = name.map(str::to_owned).or(variable("AWS_PROFILE")).unwrap_or_else(|| DEFAULT_PROFILE.to_owned());
    let config = SharedConfig::new().with_profile(name);
    let context = system::context();
    // The context reads files without waiting, so the future is ready at once.
    match config.load(&context).now_or_never() {
        Some(Ok(profile)) => Ok(profile),
        _ => {
            let message = "the AWS config or credentials file cannot be parsed. Check it with `aws configure list`";
            Err(Error::new(Code::LoginRefused, message))
        }
    }
}

pub fn resolve(name: Option<&str>) -> Result<ProfileLogin> {
    let mut profile = load(name)?;
    let mut roles = Vec::new();
    let source = loop {
        // A source profile with keys ends the chain, even if it has a role too. So a profile can be its own source.
        if !roles.is_empty()
            && let Some(keys) = keys_in(&profile)
        {
            break KeySource::Keys(keys);
        }
        let Some(role) = role_in(&profile) else { break source_without_role(&profile)? };
        if profile.get("mfa_serial").is_some() {
            return Err(unusable(&profile, "needs an MFA code, which the pipeline cannot ask for. Use another one"));
        }
        if let Some(file) = profile.get("web_identity_token_file") {
            break KeySource::WebIdentity { role, token_file: file.to_owned() };
        }

        roles.insert(0, role);
        if profile.get("credential_source").is_some() {
            break KeySource::Surroundings;
        }
        if roles.len() > MOST_ROLES {
            return Err(unusable(&profile, "is in a circle of `source_profile` settings. Give one of them keys"));
        }
        let Some(next) = profile.get("source_profile").map(str::to_owned) else {
            return Err(unusable(&profile, "has a `role_arn` and no keys to assume it with. Set `source_profile`"));
        };
        profile = load(Some(next.as_str()))?;
    };
    Ok(ProfileLogin { source, roles })
}

fn source_without_role(profile: &Profile) -> Result<KeySource> {
    let name = profile.name().to_owned();
    if let Some(keys) = keys_in(profile) {
        Ok(KeySource::Keys(keys))
    } else if profile.get("aws_access_key_id").is_some() {
        Err(unusable(profile, "has an access key without its secret. Set `aws_secret_access_key`"))
    } else if profile.get("sso_session").is_some() || profile.get("sso_start_url").is_some() {
        Ok(KeySource::SingleSignOn { profile: name })
    } else if let Some(command) = profile.get("credential_process") {
        Ok(KeySource::Process { profile: name, command: command.to_owned() })
    } else if name == DEFAULT_PROFILE || profile.get("region").is_some() {
        Ok(KeySource::Surroundings)
    } else {
        Err(unusable(profile, "is missing or has no keys. Check its name, and the files in ~/.aws"))
    }
}

fn keys_in(profile: &Profile) -> Option<Credential> {
    let id = profile.get("aws_access_key_id")?;
    let secret = profile.get("aws_secret_access_key")?;
    Some(system::keys(id, secret, profile.get("aws_session_token")))
}

fn role_in(profile: &Profile) -> Option<Role> {
    Some(Role {
        arn: profile.get("role_arn")?.to_owned(),
        session_name: profile.get("role_session_name").map(str::to_owned),
        external_id: profile.get("external_id").map(str::to_owned),
        seconds: profile.get("duration_seconds").and_then(|text| text.parse().ok()),
    })
}

fn unusable(profile: &Profile, why: &str) -> Error {
    Error::new(Code::LoginRefused, format!("AWS profile {} {why}", profile.name()))
}
