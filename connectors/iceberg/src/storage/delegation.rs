//! How a catalog takes over the login to S3 for one table.

use object_store::aws::AmazonS3Builder;

pub trait Delegation: Send + Sync {
    /// Puts the catalog's keys or signatures in place of whatever login the builder has.
    fn apply(&self, builder: AmazonS3Builder) -> AmazonS3Builder;

    /// Whether a refusal by S3 may only mean that the keys have expired.
    fn has_expiring_keys(&self) -> bool;
}
