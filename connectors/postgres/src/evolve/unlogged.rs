//! Looks at a table's rows for changes that the log cannot have shown, where the catalog alone leaves a doubt.

use crate::catalog::{CatalogTable, Leaf, Table};
use crate::client::{Session, sql};

/// Why the table needs a re-snapshot, if it does. A query that fails counts as a reason.
///
/// `logged` has the transactions that the log has shown for the table since it announced a new partition. `stopped_at` is
/// a transaction from before the pipeline was stopped, if the catalog has not been compared since then.
pub async fn find_changes(
    session: &Session,
    old: &Table,
    found: &CatalogTable,
    logged: &[u32],
    stopped_at: Option<u32>,
) -> Option<&'static str> {
    if found.table.oid != old.oid {
        return None;
    }
    for leaf in &found.facts.leaves {
        let Some(storage) = old.leaves.get(&leaf.oid) else {
            if may_have_been_attached_with_rows(session, found, leaf, logged).await {
                return Some("a partition was attached that may have held rows");
            }
            continue;
        };

        let is_rewritten = storage.file != leaf.file && !leaf.was_last_changed_by(old.truncated_by);
        // A table that a publication lists by name cannot be made unlogged.
        if is_rewritten && !found.facts.is_listed && !has_rows_older_than_its_file(session, leaf, stopped_at).await {
            return Some("its rows were written anew, as when it is unlogged for a while");
        }
    }
    None
}

/// The log lacks the rows that a partition had when it was attached.
async fn may_have_been_attached_with_rows(
    session: &Session,
    found: &CatalogTable,
    leaf: &Leaf,
    logged: &[u32],
) -> bool {
    let Some(creator) = leaf.created_and_attached_by else { return true };
    if leaf.is_created_as_partition {
        return false;
    }

    // A subtransaction gives its rows an id of its own, so any id that the log has not shown may be the creator's.
    let explained: Vec<i64> = logged.iter().filter(|id| **id != creator).map(|id| i64::from(*id)).collect();
    let query = format!(
        "SELECT EXISTS (SELECT FROM ONLY {} WHERE age(xmin) > age('{}'::xid) AND xmin::text::int8 <> ALL ($1))",
        leaf.sql_name, found.facts.next_transaction
    );
    session.value(query, &[&explained]).await.unwrap_or(true)
}

/// VACUUM FULL and CLUSTER keep each row's transaction id, while SET LOGGED gives every row its own id. So an older row
/// shows that the rewrite was harmless. There may have been several during a stop, so the row must be older than that too.
async fn has_rows_older_than_its_file(session: &Session, leaf: &Leaf, stopped_at: Option<u32>) -> bool {
    let ages = leaf.versions.iter().chain(&stopped_at).map(|version| format!("age('{version}'::xid)"));
    let query = format!(
        "SELECT EXISTS (SELECT FROM (SELECT xmin FROM ONLY {} LIMIT 10000) first WHERE age(xmin) > greatest({}))",
        leaf.sql_name,
        sql::list(ages)
    );
    session.value(query, &[]).await.unwrap_or(false)
}
