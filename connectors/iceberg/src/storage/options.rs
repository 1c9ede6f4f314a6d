//! Reads the `catalog.properties.*` keys for roles, encryption, Azure and Google, named as in Iceberg's Java library.

use pipeline_api::Options;
use pipeline_s3::{AzureOptionNames, AzureSettings, Encryption, GoogleSettings, S3Settings};

const AZURE: AzureOptionNames = AzureOptionNames {
    account_name: "catalog.properties.adls.auth.shared-key.account.name",
    account_key: "catalog.properties.adls.auth.shared-key.account.key",
    token: "catalog.properties.adls.token",
    sas_token_prefix: "catalog.properties.adls.sas-token.",
    connection_string_prefix: "catalog.properties.adls.connection-string.",
};

/// Adds them to the settings that hold S3's address and keys.
pub fn read_cloud_options(options: &mut Options, s3: S3Settings) -> S3Settings {
    let role_region = options.text("catalog.properties.client.assume-role.region");
    // The Java library needs these, where the client here works them out or does without.
    options.ignore(&[
        "catalog.properties.client.factory",
        "catalog.properties.s3.sse.md5",
        "catalog.properties.gcs.project-id",
    ]);

    S3Settings {
        region: s3.region.clone().or(role_region),
        profile: options.text("catalog.properties.client.profile"),
        role_arn: options.text("catalog.properties.client.assume-role.arn"),
        role_session_name: options.text("catalog.properties.client.assume-role.session-name"),
        external_id: options.text("catalog.properties.client.assume-role.external-id"),
        encryption: Encryption::read(options, "catalog.properties.s3.sse.type", "catalog.properties.s3.sse.key"),
        azure: AzureSettings::read(options, &AZURE),
        google: GoogleSettings::read(
            options,
            "catalog.properties.gcs.service.host",
            "catalog.properties.gcs.oauth2.token",
        ),
        ..s3
    }
}
