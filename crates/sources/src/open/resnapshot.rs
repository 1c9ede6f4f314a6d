//! The snapshots of an open list. A call about one table goes to that table's source.

use std::collections::BTreeSet;

use pipeline_api::{Code, ConstantDefault, Error, Rename, Resnapshot, Result, RowSet, TableId};

use super::list::OpenSources;
use super::member::Member;
use crate::Prefix;

impl OpenSources {
    /// Fails while the table's source is down, so that the request stays until that source can take it up.
    fn for_table(
        &mut self,
        table: &TableId,
        call: impl FnOnce(&mut dyn Resnapshot, &TableId) -> Result<()>,
    ) -> Result<()> {
        let refusal = || Error::new(Code::Unsupported, format!("its source cannot copy {table} again")).of_table(table);
        let member = self.members.iter_mut().find(|member| member.block.selects(table)).ok_or_else(refusal)?;
        let Member { source, block, absence, last_step, .. } = member;
        if let Some(absence) = absence {
            return Err(absence.error.clone());
        }
        // What its last step has told no longer holds.
        if let Some(step) = last_step {
            (step.finished, step.caught_up) = (false, false);
        }
        let (snapshots, id) = source.as_resnapshot().zip(block.prefix.inner(table)).ok_or_else(refusal)?;
        call(snapshots, &id).map_err(|error| block.outer_error(error))
    }

    fn gather<T, Items: IntoIterator<Item = T>, All: Default + Extend<T>>(
        &mut self,
        ask: impl Fn(&mut dyn Resnapshot) -> Items,
        to_outer: impl Fn(&Prefix, T) -> T,
    ) -> All {
        let mut all = All::default();
        for Member { source, block, .. } in &mut self.members {
            let own = source.as_resnapshot().into_iter().flat_map(&ask);
            all.extend(own.map(|item| to_outer(&block.prefix, item)));
        }
        all
    }
}

fn outer_id(prefix: &Prefix, id: TableId) -> TableId {
    prefix.outer(&id)
}

impl Resnapshot for OpenSources {
    fn copy_again(&mut self, table: &TableId) -> Result<()> {
        self.for_table(table, |snapshots, id| snapshots.copy_again(id))
    }

    fn repair(&mut self, table: &TableId, rows: &RowSet) -> Result<()> {
        self.for_table(table, |snapshots, id| snapshots.repair(id, rows))
    }

    fn copy_anew(&mut self, table: &TableId, is_known: bool) -> Result<()> {
        self.for_table(table, |snapshots, id| snapshots.copy_anew(id, is_known))
    }

    fn backfill(&mut self, table: &TableId) -> Result<()> {
        self.for_table(table, |snapshots, id| snapshots.backfill(id))
    }

    fn read_default(&mut self, table: &TableId) -> Result<()> {
        self.for_table(table, |snapshots, id| snapshots.read_default(id))
    }

    fn cancel_copy(&mut self, table: &TableId) {
        for Member { source, block, .. } in &mut self.members {
            if let Some((snapshots, id)) = source.as_resnapshot().zip(block.own([table]).next()) {
                snapshots.cancel_copy(&id);
            }
        }
    }

    fn hold(&mut self, tables: BTreeSet<TableId>) {
        for Member { source, block, .. } in &mut self.members {
            if let Some(snapshots) = source.as_resnapshot() {
                snapshots.hold(block.own(&tables).collect());
            }
        }
    }

    fn parts(&mut self) -> Vec<(TableId, RowSet)> {
        self.gather(|snapshots| snapshots.parts(), |prefix, (id, rows)| (prefix.outer(&id), rows))
    }

    fn backfills(&mut self) -> Vec<TableId> {
        self.gather(|snapshots| snapshots.backfills(), outer_id)
    }

    fn unfinished(&mut self) -> BTreeSet<TableId> {
        let mut tables: BTreeSet<TableId> = self.gather(|snapshots| snapshots.unfinished(), outer_id);
        for Member { absence, block, .. } in &self.members {
            tables.extend(absence.iter().flat_map(|absence| &absence.unfinished).map(|id| block.prefix.outer(id)));
        }
        tables
    }

    fn take_altered(&mut self) -> BTreeSet<TableId> {
        self.gather(|snapshots| snapshots.take_altered(), outer_id)
    }

    fn take_defaults(&mut self) -> Vec<ConstantDefault> {
        let to_outer =
            |prefix: &Prefix, own: ConstantDefault| ConstantDefault { table: prefix.outer(&own.table), ..own };
        self.gather(|snapshots| snapshots.take_defaults(), to_outer)
    }

    fn take_renames(&mut self) -> Vec<Rename> {
        let to_outer =
            |prefix: &Prefix, own: Rename| Rename { from: prefix.outer(&own.from), to: prefix.outer(&own.to) };
        self.gather(|snapshots| snapshots.take_renames(), to_outer)
    }
}
