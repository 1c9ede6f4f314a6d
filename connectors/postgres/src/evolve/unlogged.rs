//! Looks at a table's rows for changes that the log cannot have shown, where the catalog alone leaves a doubt.

use crate::catalog::{CatalogTable, Leaf, Table};
use crate::client::{Session, sql};

/// Asks about the rows of one table. A query that fails gives the answer that loses no row.
pub struct RowProbe<'a> {
    pub session: &'a Session,
    /// The transactions that the log has shown for the table since it announced a new partition.
    pub logged: &'a [u32],
    /// A transaction from before the pipeline was stopped, if the catalog has not been compared since then.
    pub stopped_at: Option<u32>,
}

impl RowProbe<'_> {
    /// Why a table with no partitions needs a re-snapshot, if it does.
    pub async fn find_changes(&self, old: &Table, found: &CatalogTable) -> Option<&'static str> {
        let [leaf] = &found.facts.leaves[..] else { return None };
        // A table that a publication lists by name cannot be made unlogged.
        if found.table.oid != old.oid || old.is_partitioned || found.facts.is_listed {
            return None;
        }
        let is_written_anew =
            old.has_unexplained_file(leaf, old.truncated_by) && !self.has_rows_older_than(leaf, self.ages(leaf)).await;
        is_written_anew.then_some("its rows were written anew, as when it is unlogged for a while")
    }

    /// The log lacks the rows that a partition had when it was attached.
    pub async fn may_have_been_attached_with_rows(&self, found: &CatalogTable, leaf: &Leaf) -> bool {
        let Some(creator) = leaf.created_and_attached_by else { return true };
        if leaf.is_created_as_partition {
            return false;
        }

        // A subtransaction gives its rows an id of its own, so any id that the log has not shown may be the creator's.
        let explained: Vec<i64> = self.logged.iter().filter(|id| **id != creator).map(|id| i64::from(*id)).collect();
        let query = format!(
            "SELECT EXISTS (SELECT FROM ONLY {} WHERE age(xmin) > age('{}'::xid) AND xmin::text::int8 <> ALL ($1))",
            leaf.sql_name, found.facts.next_transaction
        );
        self.session.value(query, &[&explained]).await.unwrap_or(true)
    }

    pub async fn has_rows(&self, leaf: &Leaf) -> bool {
        self.session.value(format!("SELECT EXISTS (SELECT FROM ONLY {})", leaf.sql_name), &[]).await.unwrap_or(false)
    }

    /// Tells VACUUM FULL from TRUNCATE. A transaction that began before a TRUNCATE may write after it, but is no older
    /// than the new file's `relfrozenxid`.
    pub async fn has_rows_from_before_its_file(&self, leaf: &Leaf) -> bool {
        let mut ages = self.ages(leaf);
        ages.push(format!("(SELECT age(relfrozenxid) FROM pg_class WHERE oid = {})", leaf.oid));
        self.has_rows_older_than(leaf, ages).await
    }

    /// The ages of the leaf's file. There may have been several files during a stop, so the stop's age is among them.
    fn ages(&self, leaf: &Leaf) -> Vec<String> {
        leaf.versions.iter().chain(&self.stopped_at).map(|version| format!("age('{version}'::xid)")).collect()
    }

    /// VACUUM FULL and CLUSTER keep each row's transaction id, while SET LOGGED gives every row its own id. So an older
    /// row shows that a rewrite was harmless.
    async fn has_rows_older_than(&self, leaf: &Leaf, ages: Vec<String>) -> bool {
        let query = format!(
            "SELECT EXISTS (SELECT FROM (SELECT xmin FROM ONLY {} LIMIT 10000) first WHERE age(xmin) > greatest({}))",
            leaf.sql_name,
            sql::list(ages)
        );
        self.session.value(query, &[]).await.unwrap_or(false)
    }
}
