//! Finds and renews the keys for AWS, and signs URLs with them.
//!
//! - `login` holds what a pipeline file says about who to be.
//! - `chain` decides where the keys come from, and `profiles` reads the files that AWS's own tools share.
//! - `roles` asks STS for the keys of a role.
//! - `renewal` keeps keys until shortly before they expire.
//! - `presign` signs a URL, and `signer` a request.
//! - `system` gives the `reqsign` crate its files, processes, HTTP client and hashes.
//! - `errors` tells what a failed login means.

mod chain;
mod errors;
mod login;
mod presign;
mod profiles;
mod renewal;
mod roles;
mod signer;
mod system;

pub use errors::failure;
pub use login::AwsLogin;
pub use signer::RequestSigner;
