//! What the catalog needs of a metastore.

use async_trait::async_trait;
use futures::future::BoxFuture;
use pipeline_api::Result;

use super::entry::{Entry, Parameters};
use super::name::Name;

/// Several tasks may call a metastore at once. After an error, the outcome of a change is unknown.
#[async_trait]
pub trait Metastore: Send + Sync {
    /// Whether names may have more than letters, digits and `_`.
    fn takes_any_name(&self) -> bool {
        false
    }

    async fn has_database(&self, database: &str) -> Result<bool>;

    /// It is no error if someone has created the database meanwhile.
    async fn create_database(&self, database: &str, folder: &str) -> Result<()>;

    /// Lists the Iceberg tables of a database. One that does not exist has none.
    async fn list(&self, database: &str) -> Result<Vec<String>>;

    /// The parameters of the table or view that has this name, of whatever format.
    async fn parameters(&self, name: &Name) -> Result<Option<Parameters>>;

    /// Returns `false` if the name is taken.
    async fn create(&self, name: &Name, entry: &Entry) -> Result<bool>;

    /// Replaces the entry that points at the file `from`. Returns `false` if there is no such entry.
    ///
    /// `writing` writes the file that `entry` points at. It must be awaited before the entry changes.
    async fn swap(&self, name: &Name, from: &str, entry: &Entry, writing: BoxFuture<'_, Result<()>>) -> Result<bool>;

    /// Renames the entry that points at the file `current`. Returns `false` if the metastore cannot or will not.
    async fn rename(&self, _name: &Name, _current: &str, _to: &Name) -> Result<bool> {
        Ok(false)
    }

    /// Removes an entry, and none of its files.
    async fn remove(&self, name: &Name) -> Result<()>;
}
