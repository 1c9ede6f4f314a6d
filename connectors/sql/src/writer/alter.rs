//! Gives a target, and its stage, the planned columns.
//!
//! **Invariant.** No value is rounded or cut on the way to a new type. Rows are given up only if all come again.
//!
//! **Crashes.** MySQL commits an ALTER by itself. So the record first gets the new layout as an [`Intent`], which counts
//! once the target's shape has changed.

use std::sync::Arc;

use pipeline_api::{Code, Column, Error, Rebuild, Result};

use super::staging::column_types;
use super::table::Table;
use super::work::Work;
use crate::inspect::describe;
use crate::mapping::{Layout, MappedColumn, Mapping, Wanted};
use crate::records::{Intent, shape};
use crate::statements::{list, stage_column};
use crate::target::{Alteration, Generation, TargetColumn};
use crate::types::Values;

impl Work<'_> {
    /// Alters the target, unless it is being rebuilt.
    pub async fn follow_plan(&mut self, table: &mut Table, wanted: &Wanted) -> Result<()> {
        let old = table.record.layout(&table.target).cloned();
        let mapping = table.mapping.clone();
        match old {
            // What a new mask hides must not wait for the rebuild's end.
            Some(mut layout) if table.planned.rebuild.is_some() => {
                let mut drops = Vec::new();
                if layout.masks != mapping.layout.masks {
                    drops.extend(
                        mapping.alterations.iter().filter(|each| matches!(each, Alteration::Drop { .. })).cloned(),
                    );
                    layout.columns.retain(|laid| mapping.column(laid.planned.id).is_some());
                    layout.masks.clone_from(&mapping.layout.masks);
                }
                self.alter(table, &drops, layout).await?;
            }
            _ => {
                self.make_room(table, old.as_ref()).await?;
                let mut alterations = mapping.alterations.clone();
                if let Some(mut layout) = old.filter(|_| may_keep_shape(&alterations)) {
                    let drops =
                        Vec::from_iter(alterations.extract_if(.., |each| matches!(each, Alteration::Drop { .. })));
                    layout.columns.retain(|laid| mapping.column(laid.planned.id).is_some());
                    self.alter(table, &drops, layout).await?;
                }
                self.alter(table, &alterations, mapping.layout.clone()).await?;
                self.fill(table).await?;
            }
        }

        table.mapping =
            Arc::new(Mapping::new(wanted, &table.target, table.record.layout(&table.target), &table.record.fills)?);
        table.follow_mapping();
        Ok(())
    }

    async fn alter(&mut self, table: &mut Table, alterations: &[Alteration], layout: Layout) -> Result<()> {
        if !alterations.is_empty() {
            let before = table.stored.clone();
            let old = table.record.layout(&table.target).cloned();
            table.record.set_layout(old);
            table.record.intent = Some(Intent { shape: shape(&table.target), layout: layout.clone() });
            self.store_record(table).await?;

            let changes = list(alterations.iter().map(describe));
            if let Err(failure) = self.connection.alter_table(&table.name, &table.target, alterations).await {
                let error = Error::from(failure);
                if error.is_transient() {
                    return Err(error);
                }
                self.give_up_intent(table, before.is_some()).await?;
                let fix = "remove what stands in the way, or make that change yourself, and run again";
                return Err(error.within(format!("cannot {changes}")).with_fix(fix));
            }
            tracing::info!("altered the sink's table {}: {changes}", table.name);
            let altered = self.connection.describe(std::slice::from_ref(&table.name)).await?.pop_first();
            table.target = altered.ok_or_else(|| super::work::altered(table))?.1;
        }
        table.record.set_layout(Some(layout));
        Ok(())
    }

    /// The user's own ALTER must not pass for the one that has failed.
    async fn give_up_intent(&mut self, table: &Table, has_record: bool) -> Result<()> {
        let records = self.config.records();
        self.connection.execute("ROLLBACK").await?;
        self.connection.begin().await?;
        match records.table(self.connection, &table.name).await? {
            Some(mut record) if has_record => {
                record.intent = None;
                records.store(self.connection, &record).await?;
            }
            _ => records.forget(self.connection, &table.name).await?,
        }
        self.commit().await
    }

    /// Deletes the target's rows if they cannot take the new types or the new key, and are about to be replaced anyway.
    async fn make_room(&mut self, table: &mut Table, old: Option<&Layout>) -> Result<()> {
        let Some(old) = old.filter(|_| table.record.has_rows) else { return Ok(()) };
        let mut misfit = None;
        let mut is_doubtful = table.mapping.alterations.iter().any(|each| matches!(each, Alteration::Key(_)));
        for column in &table.mapping.columns {
            let Some(laid) = old.column(column.planned.id) else { continue };
            let Some(actual) = table.target.column(&laid.name).filter(|actual| actual.ty != column.target.ty) else {
                continue;
            };
            is_doubtful |= matches!(column.target.ty.values, Values::Other { .. } | Values::Money | Values::Array(_));
            if misfit.is_none() {
                misfit = self.find_misfit(&table.target.own_rows, actual, &laid.planned, column).await?;
            }
        }

        let is_cut_whole =
            table.record.pending.iter().flat_map(|pending| &pending.cuts).any(|cut| cut.sweep.takes_all());
        let is_replaced = is_cut_whole || (table.planned.is_renewed && table.planned.origins.len() == 1);
        match misfit {
            Some(error) if !is_replaced => return Err(error),
            None if !is_doubtful => return Ok(()),
            _ => {}
        }
        if is_replaced && !table.is_referenced() {
            self.connection.execute(&format!("DELETE FROM {}", table.target.own_rows)).await?;
            table.record.has_rows = false;
        }
        Ok(())
    }

    /// Returns the error for the first value of a column that its new type cannot hold.
    async fn find_misfit(
        &mut self,
        rows: &str,
        old: &TargetColumn,
        old_planned: &Column,
        new: &MappedColumn,
    ) -> Result<Option<Error>> {
        let ty = &new.target.ty;
        if ty.values.holds(&old.ty.values) {
            return Ok(None);
        }
        let mut cause = None;
        let query = format!("SELECT t.{} FROM {rows} t", self.dialect.identifier(&old.name));
        let mut check = |row: Vec<Option<String>>| {
            if let ([Some(text)], None) = (&row[..], &cause) {
                cause = ty.values.convert_text(old_planned, text).err();
            }
            Ok(())
        };
        self.connection.visit(&query, &mut check).await?;

        Ok(cause.map(|cause| {
            let message = format!("column {} is to become {}, which cannot hold a value that it has, since {cause}", new.planned.name, ty.declaration);
            Error::new(Code::SchemaChange, message)
                .with_fix("correct those values there and run again; or `pipeline resnapshot FILE TABLE`, which replaces every row")
        }))
    }

    /// No row has been written since the columns were added, so each NULL in them is an old row's.
    async fn fill(&mut self, table: &mut Table) -> Result<()> {
        for (id, text) in std::mem::take(&mut table.record.fills) {
            let Some(MappedColumn { target, .. }) = table.mapping.column(id) else { continue };
            if target.generation == Generation::None {
                let name = self.dialect.identifier(&target.name);
                let value = self.dialect.typed_literal(&text, &target.ty);
                self.connection
                    .execute(&format!("UPDATE {} SET {name} = {value} WHERE {name} IS NULL", table.target.own_rows))
                    .await?;
            }
        }
        Ok(())
    }

    /// Copies a stage whose columns are not the planned ones to a new stage. It must be called before [`Self::follow_plan`].
    pub async fn restage(&mut self, table: &mut Table) -> Result<()> {
        let Some(old) = table.record.stage().filter(|stage| stage.columns != column_types(&table.mapping)).cloned()
        else {
            return Ok(());
        };
        let old_name = self.stage_table(&old);
        self.spent_stages.push(old_name.clone());
        table.pending().stage = None;
        if table.planned.rebuild == Some(Rebuild::Restarted) {
            table.pending().is_history = false;
            return Ok(());
        }

        let described = self.connection.describe(&[self.config.stage_name(&old.name)]).await?.pop_first();
        let (_, described) = described.ok_or_else(|| super::work::altered(table))?;
        let layout = table.record.layout(&table.target).cloned().unwrap_or_default();
        let mut names = vec!["seq, action, log_order".to_owned()];
        let mut values = names.clone();
        for column in &table.mapping.columns {
            let name = stage_column(column.planned.id);
            let ty = &column.target.ty;
            values.push(match (described.column(&name), table.record.fills.get(&column.planned.id)) {
                (Some(_), _) if old.columns.contains(&(column.planned.id, ty.base.clone())) => name.clone(),
                (Some(staged), _) => {
                    let old_planned = layout.column(column.planned.id).map_or(&column.planned, |laid| &laid.planned);
                    if let Some(misfit) = self.find_misfit(&old_name, staged, old_planned, column).await? {
                        return if table.planned.is_renewed { Ok(()) } else { Err(misfit) };
                    }
                    self.dialect.cast(&name, &staged.ty.values, &ty.base)
                }
                (None, Some(fill)) => self.dialect.typed_literal(fill, ty),
                (None, None) => continue,
            });
            names.push(name);
        }
        let new_name = self.open_stage(table).await?;
        self.connection
            .execute(&format!("INSERT INTO {new_name} ({}) SELECT {} FROM {old_name}", list(names), list(values)))
            .await?;
        Ok(())
    }
}

/// A drop, a rename and an added column together may leave the same names. An [`Intent`] could then not tell whether they
/// have been made, so the drops go first. A change of key must stay in one statement with the drop of its columns.
fn may_keep_shape(alterations: &[Alteration]) -> bool {
    alterations.iter().any(|each| matches!(each, Alteration::Add { .. }))
        && alterations.iter().any(|each| matches!(each, Alteration::Change { name, new_name, .. } if name != new_name))
        && !alterations.iter().any(|each| matches!(each, Alteration::Key(_)))
}
