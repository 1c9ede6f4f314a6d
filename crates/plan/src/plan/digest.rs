//! The digest that checkpoints store in place of a rule, because an expression may hold a secret.

use sha2::{Digest, Sha256};

/// An empty text has an empty digest. Checkpoints store digests, so the result must never change.
pub fn digest(text: &str) -> String {
    if text.is_empty() { String::new() } else { hex::encode(&Sha256::digest(text)[..8]) }
}
