//! Keeps a new mask from passing over rows that no re-snapshot reaches.

use pipeline_api::{Code, Column, Error, Result, SinkTable};

/// What a sink has stored of a table that has rows.
pub struct StoredRows<'a> {
    /// See [`SinkTable::masks`].
    pub masks: &'a str,
    pub column_ids: Vec<u32>,
    /// Some rows have stayed through a truncation, or the like.
    pub has_kept_rows: bool,
}

/// A computed column keeps its id when its expression becomes a mask. In a row that the source no longer has, it would
/// then keep its clear value.
pub fn check_masks_reach_kept_rows(planned: &SinkTable, stored: &StoredRows) -> Result<()> {
    let has_new_masks = planned.is_renewed && !planned.masks.is_empty() && planned.masks != stored.masks;
    let may_show_values = |column: &&Column| {
        let stays = column.id >= Column::FIRST_DERIVED_ID && stored.column_ids.contains(&column.id);
        stays && planned.edited_columns.contains(&column.name)
    };
    match planned.schema.columns.iter().find(may_show_values) {
        Some(column) if has_new_masks && (planned.keeps_deleted_rows || stored.has_kept_rows) => {
            let message = format!(
                "its masks have changed, and the rows that the source no longer has would keep their values in the computed column {}",
                column.name
            );
            Err(Error::new(Code::SchemaChange, message)
                .with_fix("route its tables to another name, run with `--on-edit copy`, and drop this one"))
        }
        _ => Ok(()),
    }
}
