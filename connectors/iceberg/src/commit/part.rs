//! Finds the rows that a sweep takes if it does not take all, by reading the columns that it goes by.

use std::collections::HashSet;
use std::ops::Range;

use arrow_array::ArrayRef;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_schema::DataType;
use futures::StreamExt;
use iceberg::spec::{ManifestFile, PrimitiveType};
use pipeline_api::calendar::MICROS_PER_DAY;
use pipeline_api::{Condition, Result, RowSet, Scalar, Span, Sweep, ValueSet};
use pipeline_tables::Digest;
use roaring::RoaringTreemap;

use crate::format::{RowIdentity, read_rows, row_groups};
use crate::snapshot::Positions;
use crate::snapshot::listing::{ListedFile, Listing};
use crate::table::Table;
use crate::table::fills;
use crate::table::schema::FieldIds;

/// Finds the rows of `files` that the sweep takes, whether or not they have been deleted.
pub async fn find_rows(
    table: &Table,
    manifests: &[ManifestFile],
    files: &[&ListedFile],
    sweep: &Sweep,
) -> Result<Positions> {
    let mut positions = Positions::new();
    if sweep.takes_none() {
        return Ok(positions);
    }
    let field_ids = table.field_ids()?;
    let leading = LeadingColumn::of(table, sweep, &field_ids);
    let ruled_out = match &leading {
        Some(leading) => leading.files_outside(table, manifests).await?,
        None => HashSet::new(),
    };

    let mut columns = Vec::new();
    let mut fields = Vec::new();
    for Condition { column, .. } in sweep.read.conditions().chain(sweep.kept.conditions()) {
        let field = field_ids.get(column).and_then(|id| table.metadata().current_schema().field_by_id(*id));
        if let Some(field) = field.filter(|_| !columns.contains(column)) {
            columns.push(*column);
            fields.push(fills::wanted_field(table, field)?);
        }
    }

    for file in files.iter().filter(|file| !ruled_out.contains(&file.path)) {
        let mut taken = RoaringTreemap::new();
        if fields.is_empty() {
            if sweep.takes(|_| Scalar::Unknown) {
                taken = all_of(0..file.rows);
            }
        } else {
            let rows = match &leading {
                Some(leading) => leading.rows_to_search(table, file).await?,
                None => all_of(0..file.rows),
            };
            let mut batches = read_rows(table.io(), file.sized_path(), fields.clone(), Some(&rows)).await?;
            let mut unread = rows.iter();
            while let Some(arrays) = batches.next().await.transpose()? {
                let positions: Vec<u64> = unread.by_ref().take(arrays[0].len()).collect();
                if leading.as_ref().is_some_and(|leading| leading.rules_out(&arrays[0])) {
                    continue;
                }
                for (row, position) in positions.into_iter().enumerate() {
                    let value_of = |id| match columns.iter().position(|column| *column == id) {
                        Some(index) => Scalar::of(&arrays[index], row),
                        None => Scalar::Unknown,
                    };
                    if sweep.takes(value_of) {
                        taken.insert(position);
                    }
                }
            }
        }
        if !taken.is_empty() {
            positions.insert(file.path.clone(), taken);
        }
    }
    Ok(positions)
}

fn all_of(rows: Range<u64>) -> RoaringTreemap {
    let mut all = RoaringTreemap::new();
    all.insert_range(rows);
    all
}

/// The first column that the part which was read goes by. Its bounds rule out files, row groups and batches.
struct LeadingColumn<'a> {
    read: &'a RowSet,
    column: u32,
    field: i32,
    /// What one step of the stored values stands for in the part's conditions. It is `None` unless they are integers.
    unit: Option<i64>,
}

impl<'a> LeadingColumn<'a> {
    fn of(table: &Table, sweep: &'a Sweep, field_ids: &FieldIds) -> Option<Self> {
        let column = sweep.read.conditions().next()?.column;
        let field = table.metadata().current_schema().field_by_id(*field_ids.get(&column)?)?;
        let unit = match field.field_type.as_primitive_type()? {
            PrimitiveType::Date => Some(MICROS_PER_DAY),
            PrimitiveType::Int | PrimitiveType::Long | PrimitiveType::Timestamp | PrimitiveType::Timestamptz => Some(1),
            _ => None,
        };
        Some(Self { read: &sweep.read, column, field: field.id, unit })
    }

    fn may_meet(&self, least: i64, greatest: i64) -> bool {
        let Some(unit) = self.unit else { return true };
        let [least, greatest] = [least, greatest].map(|bound| bound.saturating_mul(unit));
        let allows = |own: &Condition| own.column != self.column || overlaps(&own.values, least, greatest);
        self.read.alternatives().iter().any(|conditions| conditions.iter().all(allows))
    }

    async fn files_outside(&self, table: &Table, manifests: &[ManifestFile]) -> Result<HashSet<String>> {
        // A listing has the bounds of a key's first field, so the column is taken for one.
        let mut listing = Listing::default();
        listing.use_identity(&RowIdentity { fields: vec![self.field], is_key: true, seed: 0 });
        let mut files = listing.live_files(table, manifests).await?;
        files.retain(|ListedFile { orders, .. }| {
            !self.may_meet(Digest::integer_of_order(orders.least), Digest::integer_of_order(orders.greatest))
        });
        Ok(files.into_iter().map(|file| file.path).collect())
    }

    async fn rows_to_search(&self, table: &Table, file: &ListedFile) -> Result<RoaringTreemap> {
        let mut rows = RoaringTreemap::new();
        for group in row_groups(table.io(), file.sized_path(), self.field).await? {
            // Another engine may store times in another unit.
            if file.is_foreign_data() || group.bounds.is_none_or(|(least, greatest)| self.may_meet(least, greatest)) {
                rows.insert_range(group.rows);
            }
        }
        Ok(rows)
    }

    fn rules_out(&self, values: &ArrayRef) -> bool {
        let Some(Ok(values)) = self.unit.map(|_| arrow_cast::cast(values, &DataType::Int64)) else { return false };
        let values = values.as_primitive::<Int64Type>().values();
        values.iter().min().zip(values.iter().max()).is_some_and(|(least, greatest)| !self.may_meet(*least, *greatest))
    }
}

fn overlaps(values: &ValueSet, least: i64, greatest: i64) -> bool {
    match values {
        ValueSet::IntegerSpan(Span { from, until }) | ValueSet::TimeSpan(Span { from, until }) => {
            from.is_none_or(|from| from <= greatest) && until.is_none_or(|until| least < until)
        }
        ValueSet::Integers(numbers) => numbers.iter().any(|number| (least..=greatest).contains(number)),
        ValueSet::Texts(_) => true,
    }
}
