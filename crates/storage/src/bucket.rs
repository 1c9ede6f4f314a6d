//! What the state needs from an object store.

use std::ops::Range;

use pipeline_core::Result;

/// An object store whose reads and listings show every write that has returned.
///
/// A key is empty, or has a slash before each of its parts. After an error, a write may or may not have happened.
pub trait Bucket: Send + Sync {
    /// The bucket as people write it, such as `s3://lake`.
    fn url(&self) -> String;

    /// Returns `None` if there is no such object.
    fn read(&self, key: &str) -> Result<Option<Vec<u8>>>;

    /// Reads a part of an object that has those bytes. Returns `None` if there is no such object.
    fn read_range(&self, key: &str, range: Range<u64>) -> Result<Option<Vec<u8>>> {
        let part = |whole: Vec<u8>| whole.get(range.start as usize..range.end as usize).unwrap_or_default().to_vec();
        Ok(self.read(key)?.map(part))
    }

    /// Stores an object only if its key is free, and returns whether it was. Of several callers, one wins.
    fn create(&self, key: &str, bytes: &[u8]) -> Result<bool>;

    /// Stores an object whether or not its key is free.
    fn replace(&self, key: &str, bytes: &[u8]) -> Result<()>;

    /// The last parts of the keys that lie directly under `key`, in any order.
    fn list(&self, key: &str) -> Result<Vec<String>>;

    /// An object that is missing is no error.
    fn remove(&self, key: &str) -> Result<()>;
}
