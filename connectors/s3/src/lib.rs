//! How the state and Iceberg tables reach S3, Azure Storage and Google Cloud Storage.
//!
//! - `settings` reads the options and builds a client from them. `azure` and `google` do so for their stores.
//! - `azure_sas` deletes blobs in the way that a shared access signature allows.
//! - `client` has what the clients have in common.
//! - `encryption` holds S3's server-side encryption.
//! - `address` parses locations and endpoints.
//! - `objects` has the requests that take more than one call of the client.
//! - `errors` tells what a failed request means.
//!
//! HTTPS goes through OpenSSL, which trusts the system's authorities and those in `SSL_CERT_FILE` or `SSL_CERT_DIR`.

mod address;
mod azure;
mod azure_sas;
mod client;
mod encryption;
mod errors;
mod google;
mod objects;
mod settings;

pub use address::{BucketAddress, LOCATION_FORMS, Store, is_web_address, split};
pub use azure::{AzureOptionNames, AzureSettings};
pub use encryption::Encryption;
pub use errors::{failure, is_refusal};
pub use google::GoogleSettings;
pub use objects::{create, head};
pub use settings::S3Settings;
