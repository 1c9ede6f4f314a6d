//! Sorts a table's logged changes by whether they concern the part of it that is being read.

use pipeline_api::{Change, ChangeBatch, Op, Result, RowSet};

pub struct SortedChanges {
    pub inside: ChangeBatch,
    /// The snapshot will not read these rows, so their changes are emitted as they come.
    pub outside: ChangeBatch,
}

/// In a table with a key, `part` must go by that key. Without one, an update that crosses the border becomes a delete on
/// one side and an insert on the other.
pub fn sort_changes(batch: &ChangeBatch, part: &RowSet) -> Result<SortedChanges> {
    let is_inside = |row: u32| part.may_contain(&batch.schema, &batch.rows, row as usize);
    let mut inside = Vec::new();
    let mut outside = Vec::new();
    let mut add = |change: Change| {
        let side = if is_inside(change.key_row() as u32) { &mut inside } else { &mut outside };
        side.push(change);
    };

    for change in batch.iter() {
        match (change.old, change.new) {
            (Some(old), Some(new)) if is_inside(old) != is_inside(new) => {
                add(Change { op: Op::Delete, new: None, ..change });
                add(Change { op: Op::Insert, old: None, ..change });
            }
            _ => add(change),
        }
    }
    let gather = |changes: Vec<Change>| ChangeBatch::gather(&batch.schema, &batch.rows, changes.into_iter());
    Ok(SortedChanges { inside: gather(inside)?, outside: gather(outside)? })
}
