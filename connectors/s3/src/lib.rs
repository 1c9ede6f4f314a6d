//! How the state and Iceberg tables reach S3.
//!
//! - `settings` reads the options and builds a client from them.
//! - `encryption` holds the server-side encryption that a catalog may ask for.
//! - `address` parses locations and endpoints.
//! - `objects` has the requests that take more than one call of the client.
//! - `errors` tells what a failed request means.
//!
//! HTTPS goes through OpenSSL, which trusts the system's authorities and those in `SSL_CERT_FILE` or `SSL_CERT_DIR`.

mod address;
mod encryption;
mod errors;
mod objects;
mod settings;

pub use address::{is_web_address, split};
pub use encryption::Encryption;
pub use errors::{failure, is_refusal};
pub use objects::create;
pub use settings::S3Settings;
