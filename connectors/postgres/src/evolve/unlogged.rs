//! Looks at a table's rows for changes that the log cannot have shown, where the catalog alone leaves a doubt.

use crate::catalog::Table;
use crate::catalog::{CatalogTable, Leaf};
use crate::client::Session;

/// Why the table must be copied again, if it must. A query that fails counts as a reason.
///
/// `logged` are the transactions that the log has shown for the table since it announced a new partition.
pub async fn find_changes(
    session: &Session,
    old: &Table,
    found: &CatalogTable,
    logged: &[u32],
) -> Option<&'static str> {
    if found.table.oid != old.oid {
        return None;
    }
    for leaf in &found.facts.leaves {
        match old.leaves.get(&leaf.oid) {
            None if was_attached_with_rows(session, found, leaf, logged).await => {
                return Some("a partition was attached that may have held rows");
            }
            // A table that a publication lists by name cannot be made unlogged.
            Some(known)
                if known.file != leaf.file
                    && !found.facts.is_listed
                    && !old.is_truncation_of(leaf)
                    && !has_rows_older_than_its_file(session, leaf).await =>
            {
                return Some("its rows were written anew, as when it is unlogged for a while");
            }
            _ => {}
        }
    }
    None
}

/// Rows that a partition held when it was attached are not in the log.
async fn was_attached_with_rows(session: &Session, found: &CatalogTable, leaf: &Leaf, logged: &[u32]) -> bool {
    let Some(creator) = leaf.born_attached_by else { return true };
    if leaf.is_born_partition {
        return false;
    }
    // A savepoint gives its rows an id of its own, so any id that the log has not shown may be the creator's.
    let logged: Vec<i64> = logged.iter().filter(|id| **id != creator).map(|id| i64::from(*id)).collect();
    let query = format!(
        "SELECT EXISTS (SELECT FROM ONLY {} WHERE age(xmin) > age('{}'::xid) AND xmin::text::int8 <> ALL ($1))",
        leaf.sql_name, found.facts.next_transaction
    );
    session.value(&query, &[&logged]).await.unwrap_or(true)
}

/// VACUUM FULL and CLUSTER keep each row's transaction id. SET LOGGED gives every row its own.
async fn has_rows_older_than_its_file(session: &Session, leaf: &Leaf) -> bool {
    let ages = leaf.versions.iter().map(|version| format!("age('{version}'::xid)"));
    let query = format!(
        "SELECT EXISTS (SELECT FROM (SELECT xmin FROM ONLY {} LIMIT 10000) first WHERE age(xmin) > greatest({}))",
        leaf.sql_name,
        crate::client::sql::list(ages)
    );
    session.value(&query, &[]).await.unwrap_or(false)
}
