//! What every catalog does.

use std::collections::BTreeSet;
use std::time::Instant;

use async_trait::async_trait;
use iceberg::TableCreation;
use iceberg::spec::{TableMetadataBuildResult, TableMetadataBuilder};
use pipeline_api::{Code, Error, Result, TableId, now_micros};
use uuid::Uuid;

use crate::error::OrCode;
use crate::table::{Table, identifier};

/// Iceberg's libraries let the times in a table's metadata go back by this much.
const MOST_CLOCK_SKEW_MS: i64 = 60_000;

/// A connection to a catalog. Several tasks may call it at once, and other programs may change its tables at any time.
#[async_trait]
pub trait Catalog: Send + Sync {
    /// Gives a table as it is now, or `None` if there is no such table.
    async fn load(&self, id: &TableId) -> Result<Option<Table>>;

    /// Lists the tables that share a namespace with one of `beside`. It may list others too.
    async fn list(&self, beside: &[TableId]) -> Result<Vec<TableId>>;

    /// Creates a table, and its namespace if that is missing. It is no error if someone has created the table
    /// meanwhile.
    async fn create(&self, id: &TableId, creation: TableCreation) -> Result<()>;

    /// Removes a table from the catalog, and leaves its data files where they are.
    async fn drop_table(&self, table: &Table) -> Result<DropOutcome>;

    /// Gives a table another name, and leaves its files where they are. Returns `false` if the catalog cannot or will
    /// not. After an error the outcome is unknown.
    async fn rename(&self, _table: &Table, _to: &TableId) -> Result<bool> {
        Ok(false)
    }

    /// Replaces a table's metadata, whole or not at all. Returns `false` if someone else has changed the table since it
    /// was loaded. After an error the outcome is unknown.
    async fn commit(&self, table: &Table, edited: TableMetadataBuildResult) -> Result<bool>;

    /// Applies an edit that was started with [`Table::edit`], and [commits](Self::commit) the result.
    async fn swap(&self, table: &Table, edit: TableMetadataBuilder) -> Result<bool> {
        let started = Instant::now();
        let edited = finish_edit(table, edit)?;
        let is_swapped = self.commit(table, edited).await?;
        if is_swapped {
            tracing::debug!("swapped the metadata of Iceberg table {} in {:?}", table.id, started.elapsed());
        } else {
            tracing::debug!("another writer has changed Iceberg table {} since it was loaded", table.id);
        }
        Ok(is_swapped)
    }

    /// How many tables [`Self::swap_all`] takes. With 1, the catalog has no such commit.
    fn most_tables_per_swap(&self) -> usize {
        1
    }

    /// Does as [`Self::swap`] for several tables in one commit. Returns `false` if another writer came first on one of
    /// them. The protocol then has none of them changed, but a catalog that only checks them all before it commits each
    /// may have changed some. So each must be loaded again, as after an error, whose outcome is unknown.
    ///
    /// An error with [`Code::Unsupported`] means that nothing was changed, and that each table needs its own swap.
    async fn swap_all(&self, _edits: Vec<(&Table, TableMetadataBuilder)>) -> Result<bool> {
        Err(no_swap_of_several())
    }

    /// Loads a table, unless it has been dropped or another has taken its name.
    async fn load_same(&self, id: &TableId, uuid: Uuid) -> Result<Option<Table>> {
        Ok(self.load(id).await?.filter(|table| table.uuid() == uuid))
    }
}

pub enum DropOutcome {
    Dropped,
    /// The catalog will not drop the table and keep its files. This has its answer.
    Refused(String),
}

/// The distinct namespaces of these tables, each as its parts.
pub fn namespaces(ids: &[TableId]) -> BTreeSet<Vec<String>> {
    ids.iter().map(|id| identifier(id).namespace.inner()).collect()
}

/// Applies an edit that was started with [`Table::edit`].
pub fn finish_edit(table: &Table, edit: TableMetadataBuilder) -> Result<TableMetadataBuildResult> {
    let edited = edit.build();
    // An edit that adds no snapshot takes its time from our clock, and readers refuse metadata whose times go back.
    let edited_ms = edited.as_ref().map_or(now_micros() / 1000, |edited| edited.metadata.last_updated_ms());
    let ahead_ms = table.stored_metadata().last_updated_ms() - edited_ms;
    if ahead_ms > MOST_CLOCK_SKEW_MS {
        let message = format!("its last change is {} s ahead of this machine's clock", ahead_ms / 1000);
        return Err(Error::new(Code::Busy, message).with_fix("if this lasts, set the clocks of its writers"));
    }
    edited.or_code(Code::Internal)
}

pub fn no_swap_of_several() -> Error {
    Error::new(Code::Unsupported, "the catalog cannot commit several tables at once")
}

pub fn name_taken(id: &TableId) -> Error {
    let message = format!("the catalog has a view or another kind of table with the name {id}");
    let fix = "drop or rename that, or give the pipeline's table another name with a `route`";
    Error::new(Code::DestinationTaken, message).with_fix(fix).of_table(id)
}
