//! The bucket that holds the state and the savepoints.

use std::collections::BTreeMap;
use std::sync::Arc;

use pipeline_api::{Code, Error, Result};
use pipeline_storage::{Bucket, Location};

use crate::link::Link;

struct FakeBucket {
    link: Link,
}

/// A folder at the top of the bucket.
pub fn location(link: &Link, folder: &str) -> Location {
    Location::Remote { bucket: Arc::new(FakeBucket { link: link.clone() }), key: format!("/{folder}") }
}

impl FakeBucket {
    fn call<T>(&self, action: &'static str, effect: impl FnOnce(&mut BTreeMap<String, Vec<u8>>) -> T) -> Result<T> {
        if !self.link.reaches_bucket() {
            return Err(Error::new(Code::Unreachable, "the bucket cannot be reached"));
        }
        self.link.call(action, |world| Ok(effect(&mut world.objects)))
    }
}

impl Bucket for FakeBucket {
    fn url(&self) -> String {
        "fake://bucket".to_owned()
    }

    fn read(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.call("read an object", |objects| objects.get(key).cloned())
    }

    fn create(&self, key: &str, bytes: &[u8]) -> Result<bool> {
        let action = if key.ends_with(".checkpoint") { "store a checkpoint" } else { "create an object" };
        self.call(action, |objects| {
            let is_free = objects.get(key).is_none_or(|stored| stored == bytes);
            if is_free {
                objects.insert(key.to_owned(), bytes.to_vec());
            }
            is_free
        })
    }

    fn replace(&self, key: &str, bytes: &[u8]) -> Result<()> {
        self.call("replace an object", |objects| drop(objects.insert(key.to_owned(), bytes.to_vec())))
    }

    fn list(&self, key: &str) -> Result<Vec<String>> {
        self.call("list objects", |objects| {
            let names = objects.keys().filter_map(|other| other.strip_prefix(key)?.strip_prefix('/'));
            names.filter(|name| !name.contains('/')).map(str::to_owned).collect()
        })
    }

    fn remove(&self, key: &str) -> Result<()> {
        self.call("remove an object", |objects| drop(objects.remove(key)))
    }
}
