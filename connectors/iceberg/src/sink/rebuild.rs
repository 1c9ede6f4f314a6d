//! Begins, restarts and ends a table's [rebuild](crate::table::rebuild), as the plan and its fills call for.
//!
//! **Invariant.** A branch becomes the table only if it holds all that the checkpoints have given it.
//!
//! **Crashes.** The table changes first, and the next checkpoint's state then records that. So a run may find a rebuild
//! that its state does not know of. No checkpoint has been committed to such a branch since, and:
//!
//! - if the state knows of no rebuild, the main branch is as of the checkpoint, and the other one is given up;
//! - if the branch has been emptied again, only a re-snapshot from the first row can go on with it.

use std::path::Path;

use pipeline_api::{Code, Column, Error, Rebuild, Result, SinkTable};
use pipeline_tables::{StoredRows, check_masks_reach_kept_rows};

use super::repartition;
use crate::catalog::{Catalog, ddl};
use crate::commit::{KnownRebuild, Mismatch, TableState};
use crate::snapshot::{Revision, write_afresh};
use crate::table::rebuild::StoredRebuild;
use crate::table::{Mode, Table, alteration, hourly_tags, properties};
use crate::upkeep::Target;

/// For a table of which the state knows no rebuild.
pub async fn abandon_unknown(catalog: &dyn Catalog, table: Table) -> Result<Table> {
    if table.rebuild().is_none() {
        return Ok(table);
    }
    tracing::debug!("giving up a rebuild of Iceberg table {} that no checkpoint knows of", table.id);
    ddl::apply(catalog, &table, StoredRebuild::abandon(table.stored_metadata(), table.edit())?).await
}

/// Returns the table as it then is. It has yet to be given the planned schema.
pub async fn follow_plan(
    catalog: &dyn Catalog,
    mut table: Table,
    planned: &SinkTable,
    state: &mut TableState,
    target: &Target,
    cache: &Path,
) -> Result<Table> {
    let is_filled_anew = planned.is_renewed || planned.rebuild == Some(Rebuild::Restarted);
    if let Some(emptied_by) = table.rebuild().and_then(|rebuild| rebuild.emptied_by)
        && state.rebuild.is_some_and(|known| known.emptied_by != Some(emptied_by))
        && !is_filled_anew
    {
        let cause = "its rebuild was begun again, for a change of type that the file no longer makes";
        return Err(Mismatch::Damaged(cause.to_owned()).refusal(&table.id));
    }

    check_masks_reach_rows(&table, planned, state)?;
    let retyped = alteration::retyped_partition_fields(&table, planned)?;
    let needs_files = !retyped.is_empty() || alteration::needs_fills(&table, planned)?;
    match (table.rebuild(), planned.rebuild) {
        (None, wanted) if wanted.is_some() || needs_files => {
            tracing::info!(
                "rebuilding Iceberg table {}. Its readers see the old one until the new one is whole",
                table.id
            );
            table = ddl::apply(catalog, &table, StoredRebuild::begin(table.stored_metadata(), table.edit())?).await?;
        }
        // The end of its refill ends the rebuild.
        (Some(rebuild), None) if needs_files => check_is_whole(rebuild, state, planned)?,
        (Some(rebuild), None) => {
            check_is_whole(rebuild, state, planned)?;
            table = ddl::end_rebuild(catalog, &table, rebuild).await?;
        }
        _ => {}
    }

    if let Some(rebuild) = table.rebuild()
        && Mode::of(&table) != Mode::SoftDelete
        && may_give_up_rows(state, planned)
        && alteration::has_impossible_type_change(&table, planned)?
    {
        let snapshot = write_afresh(&table, &Revision::default()).await?;
        table = ddl::apply(catalog, &table, rebuild.empty(snapshot, table.edit())?).await?;
    }
    if !retyped.is_empty() && !table.is_emptied() {
        let edit = repartition::retype(&table, retyped, target, cache).await?;
        table = ddl::apply(catalog, &table, edit).await?;
    }

    state.rebuild = table.rebuild().map(|rebuild| KnownRebuild { emptied_by: rebuild.emptied_by });
    Ok(table)
}

/// No re-snapshot reaches a row that the source no longer has. A changelog keeps its earlier rows in any case.
fn check_masks_reach_rows(table: &Table, planned: &SinkTable, state: &TableState) -> Result<()> {
    match Mode::of(table) {
        Mode::SoftDelete => check_masks_reach_marked_rows(table, planned, state),
        Mode::Upsert if table.metadata().current_snapshot().is_some() => {
            let has_kept_rows = state.origins().any(|origin| origin.sweep.has_skipped_removals());
            let masks = table.property(properties::MASKS).unwrap_or_default();
            let stored = StoredRows { masks, column_ids: table.field_ids()?.into_keys().collect(), has_kept_rows };
            check_masks_reach_kept_rows(planned, &stored).map_err(|error| error.of_table(&table.id))
        }
        _ => Ok(()),
    }
}

/// A new mask makes the computed columns of marked rows NULL. That would take every value of a merged table, which
/// knows its columns only by name, and a computed key is all that tells such a row.
fn check_masks_reach_marked_rows(table: &Table, planned: &SinkTable, state: &TableState) -> Result<()> {
    let has_marked_rows = state.origins().any(|origin| origin.sweep.has_kept_rows());
    if !has_marked_rows || !planned.is_renewed || !hourly_tags::has_new_masks(table, planned) {
        return Ok(());
    }
    let has_computed_key = planned.schema.key_columns().any(|column| column.id >= Column::FIRST_DERIVED_ID);
    if !state.is_merged() && !has_computed_key {
        tracing::warn!(
            "the computed columns of {} become NULL in its deleted rows, since its mask has changed",
            table.id
        );
        return Ok(());
    }
    let message =
        "it may have deleted rows, and is merged or has a computed key, so a new mask cannot be applied to them";
    let fix = "route its tables to another name, run with `--on-edit copy`, and drop this one";
    Err(Error::new(Code::SchemaChange, message).with_fix(fix).of_table(&table.id))
}

/// A branch that has been emptied was to be filled by the first origin, which may have left the plan before it was done.
fn check_is_whole(rebuild: &StoredRebuild, state: &TableState, planned: &SinkTable) -> Result<()> {
    let origin = state.id_of(&state.first);
    if rebuild.emptied_by.is_none() || planned.is_renewed || state.first.is_dropped || planned.origins.contains(origin)
    {
        return Ok(());
    }
    let message = format!("{origin} has gone while its rows were copied again, so the new table would lack some");
    let fix = "capture it again; or, to go on without them, `pipeline resnapshot FILE TABLE` the tables that remain";
    Err(Error::new(Code::SchemaChange, message).with_fix(fix).of_table(&state.table))
}

/// The plan does not know of the rows that the table has kept under an earlier file. Only the user gives those up.
fn may_give_up_rows(state: &TableState, planned: &SinkTable) -> bool {
    let has_kept_rows = state.origins().any(|origin| origin.sweep.has_kept_rows());
    planned.rebuild == Some(Rebuild::Restarted) && !state.is_merged() && (planned.is_renewed || !has_kept_rows)
}
