//! The tokens with which an AWS identity logs in to RDS and MSK. Each is a URL, signed with SigV4 and never requested.
//!
//! - `keys` reads the `aws.` options, which say whose identity it is.
//! - `signer` signs a URL as that identity.
//! - `rds` and `msk` each make one service's tokens.

mod keys;
pub mod msk;
pub mod rds;
mod signer;

pub use keys::{read_keys, refuse_keys};
pub use pipeline_aws::AwsLogin;
