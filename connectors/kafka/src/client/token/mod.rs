//! Logs in to the brokers with OAUTHBEARER, which is also how Amazon MSK takes an IAM identity.
//!
//! The crate has a callback for tokens, but it runs only when a client is polled. An admin client never is, and nor is
//! any other during a call that blocks. So tokens are handed to librdkafka from outside.
//!
//! - `config` reads from the file which kind of token is wanted, with `oauth_config` and `msk_config` for the two kinds.
//! - `oauth` asks a token endpoint for a token.
//! - `cache` keeps the one token that all clients of a block share.
//! - `renewal` gives a client its first token, and each later one.

mod cache;
mod config;
mod msk_config;
mod oauth;
mod oauth_config;
mod renewal;

pub use cache::Tokens;
pub use config::{read, reads};
pub use renewal::Renewal;
