//! The options of a Glue catalog.

use pipeline_api::Options;
use pipeline_aws::AwsLogin;
use pipeline_s3::is_web_address;

use crate::catalog::aws::SigningConfig;

#[derive(Debug, Clone)]
pub struct GlueConfig {
    pub signing: SigningConfig,
    /// Without it, the region's own address applies.
    pub endpoint: Option<String>,
    /// The account whose catalog it is, if that is not the login's.
    pub catalog_id: Option<String>,
    /// Glue limits how many earlier versions of tables it keeps, and each commit would add one.
    pub skips_archive: bool,
    pub takes_any_name: bool,
}

impl GlueConfig {
    /// The keys that no other type of catalog may have.
    pub const KEYS: [&str; 4] = [
        "catalog.properties.glue.endpoint",
        "catalog.properties.glue.id",
        "catalog.properties.glue.skip-archive",
        "catalog.properties.glue.skip-name-validation",
    ];

    pub fn read(options: &mut Options, login: &AwsLogin) -> Self {
        let [endpoint, catalog_id, skips_archive, takes_any_name] = Self::KEYS;
        Self {
            signing: SigningConfig { login: login.clone(), service: "glue".to_owned(), region: None },
            endpoint: options.text_where(endpoint, is_web_address, "write http://HOST:PORT or https://HOST"),
            catalog_id: options.text(catalog_id),
            skips_archive: options.flag(skips_archive).unwrap_or(true),
            takes_any_name: options.flag(takes_any_name).unwrap_or(false),
        }
    }
}
