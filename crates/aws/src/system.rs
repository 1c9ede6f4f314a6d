//! Gives the `reqsign` crate its files, processes, HTTP client and hashes, from the libraries that are linked anyway.

use std::process::Stdio;
use std::time::Duration;

use bytes::Bytes;
use reqsign_aws_v4::Credential;
use reqsign_core::crypto::CryptoProvider;
use reqsign_core::{CommandExecute, CommandOutput, Context, Error, FileRead, HttpSend, OsEnv, Result};
use ring::{digest, hmac};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const PROCESS_TIMEOUT: Duration = Duration::from_secs(60);

pub fn context() -> Context {
    Context::new()
        .with_env(OsEnv)
        .with_file_read(System)
        .with_http_send(System)
        .with_command_execute(System)
        .with_crypto(System)
}

/// A variable that is empty counts as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Keys with no known end.
pub fn keys(id: &str, secret: &str, token: Option<&str>) -> Credential {
    Credential {
        access_key_id: id.to_owned(),
        secret_access_key: secret.to_owned(),
        session_token: token.map(str::to_owned),
        expires_in: None,
    }
}

#[derive(Debug)]
struct System;

impl FileRead for System {
    /// This blocks, so that a profile can be read outside a runtime. The files are small.
    async fn file_read(&self, path: &str) -> Result<Vec<u8>> {
        std::fs::read(path).map_err(|cause| Error::config_invalid(format!("cannot read {path}")).with_source(cause))
    }
}

impl HttpSend for System {
    /// Requests are many minutes apart, so no connection is kept.
    async fn http_send(&self, request: http::Request<Bytes>) -> Result<http::Response<Bytes>> {
        let builder = reqwest::Client::builder().timeout(REQUEST_TIMEOUT).redirect(reqwest::redirect::Policy::none());
        let client = builder.build().map_err(unanswered)?;
        let request = reqwest::Request::try_from(request).map_err(unanswered)?;
        let reply = client.execute(request).await.map_err(unanswered)?;

        let status = reply.status();
        let headers = reply.headers().clone();
        let mut response = http::Response::new(reply.bytes().await.map_err(unanswered)?);
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        Ok(response)
    }
}

/// The URL is left out, since it may hold a token.
fn unanswered(cause: reqwest::Error) -> Error {
    Error::unexpected("the request got no answer").with_source(cause.without_url()).set_retryable(true)
}

impl CommandExecute for System {
    async fn command_execute<'a>(&'a self, program: &'a str, arguments: &'a [&'a str]) -> Result<CommandOutput> {
        let mut command = tokio::process::Command::new(program);
        command.args(arguments).stdin(Stdio::null()).kill_on_drop(true);
        match tokio::time::timeout(PROCESS_TIMEOUT, command.output()).await {
            Ok(Ok(output)) => Ok(CommandOutput {
                status: output.status.code().unwrap_or(-1),
                stdout: output.stdout,
                stderr: output.stderr,
            }),
            Ok(Err(cause)) => Err(Error::unexpected(format!("cannot run {program}")).with_source(cause)),
            Err(_) => Err(Error::unexpected(format!("{program} did not end in time"))),
        }
    }
}

impl CryptoProvider for System {
    fn sha1(&self, input: &[u8]) -> Result<[u8; 20]> {
        to_array(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input).as_ref())
    }

    fn sha256(&self, input: &[u8]) -> Result<[u8; 32]> {
        to_array(digest::digest(&digest::SHA256, input).as_ref())
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> Result<[u8; 20]> {
        to_array(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key), input).as_ref())
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> Result<[u8; 32]> {
        to_array(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input).as_ref())
    }
}

fn to_array<const LENGTH: usize>(hash: &[u8]) -> Result<[u8; LENGTH]> {
    <[u8; LENGTH]>::try_from(hash).map_err(|_| Error::unexpected("a hash has the wrong length"))
}
