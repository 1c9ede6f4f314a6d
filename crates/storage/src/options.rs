//! Reads the `state.*` keys that say how to reach the bucket of the state and of savepoints.

use pipeline_options::Options;
use pipeline_s3::{AzureOptionNames, AzureSettings, GoogleSettings, S3Settings};

const S3: [&str; 4] = ["state.s3.endpoint", "state.s3.region", "state.s3.access-key-id", "state.s3.secret-access-key"];

const AZURE: AzureOptionNames = AzureOptionNames {
    account_name: "state.adls.auth.shared-key.account.name",
    account_key: "state.adls.auth.shared-key.account.key",
    token: "state.adls.token",
    sas_token_prefix: "state.adls.sas-token.",
    connection_string_prefix: "state.adls.connection-string.",
};

pub fn read_bucket_options(options: &mut Options) -> S3Settings {
    let s3 = S3Settings::read(options, S3);
    S3Settings {
        profile: options.text("state.s3.profile"),
        role_arn: options.text("state.s3.assume-role.arn"),
        external_id: options.text("state.s3.assume-role.external-id"),
        azure: AzureSettings::read(options, &AZURE),
        google: GoogleSettings::read(options, "state.gcs.service.host", "state.gcs.oauth2.token"),
        ..s3
    }
}
