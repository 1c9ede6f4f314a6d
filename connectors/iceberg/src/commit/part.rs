//! Finds the rows that a sweep takes if it does not take all, by reading the columns that it goes by.

use std::collections::HashSet;

use futures::StreamExt;
use iceberg::spec::{ManifestFile, PrimitiveType, Type};
use pipeline_api::calendar::MICROS_PER_DAY;
use pipeline_api::{Condition, Result, Scalar, Span, Sweep, ValueSet};
use pipeline_tables::Digest;
use roaring::RoaringTreemap;

use crate::format::{OrderRange, RowIdentity, read_fields};
use crate::snapshot::Positions;
use crate::snapshot::listing::{ListedFile, Listing};
use crate::table::Table;
use crate::table::fills::{self, Misfits};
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
    let ruled_out = files_outside(table, manifests, sweep, &field_ids).await?;

    let mut columns = Vec::new();
    let mut fields = Vec::new();
    for Condition { column, .. } in sweep.read.conditions().chain(sweep.kept.conditions()) {
        let field = field_ids.get(column).and_then(|id| table.metadata().current_schema().field_by_id(*id));
        if let Some(field) = field.filter(|_| !columns.contains(column)) {
            columns.push(*column);
            fields.push(fills::wanted_field(table, field, Misfits::ReadAsNull)?);
        }
    }

    for file in files.iter().filter(|file| !ruled_out.contains(&file.path)) {
        let mut taken = RoaringTreemap::new();
        if fields.is_empty() {
            if sweep.takes(|_| Scalar::Unknown) {
                taken.insert_range(0..file.rows);
            }
        } else {
            let mut batches = read_fields(table.io(), &file.path, fields.clone()).await?;
            let mut position = 0;
            while let Some(arrays) = batches.next().await.transpose()? {
                for row in 0..arrays[0].len() {
                    let value_of = |id| match columns.iter().position(|column| *column == id) {
                        Some(index) => Scalar::of(&arrays[index], row),
                        None => Scalar::Unknown,
                    };
                    if sweep.takes(value_of) {
                        taken.insert(position);
                    }
                    position += 1;
                }
            }
        }
        if !taken.is_empty() {
            positions.insert(file.path.clone(), taken);
        }
    }
    Ok(positions)
}

/// The data files whose bounds show that they have no row of the part that was read. Only the first column counts.
async fn files_outside(
    table: &Table,
    manifests: &[ManifestFile],
    sweep: &Sweep,
    field_ids: &FieldIds,
) -> Result<HashSet<String>> {
    let Some(column) = sweep.read.conditions().next().map(|condition| condition.column) else {
        return Ok(HashSet::new());
    };
    let field = field_ids.get(&column).and_then(|id| table.metadata().current_schema().field_by_id(*id));
    let Some(field) = field else { return Ok(HashSet::new()) };

    // A listing has the bounds of a key's first field, so the column is taken for one.
    let mut listing = Listing::default();
    listing.use_identity(&RowIdentity { fields: vec![field.id], is_key: true, seed: 0 });
    let unit = if *field.field_type == Type::Primitive(PrimitiveType::Date) { MICROS_PER_DAY } else { 1 };
    let may_meet = |conditions: &Vec<Condition>, bounds: OrderRange| {
        conditions.iter().filter(|condition| condition.column == column).all(|own| overlaps(&own.values, bounds, unit))
    };

    let mut files = listing.live_files(table, manifests).await?;
    files.retain(|file| !sweep.read.alternatives().iter().any(|conditions| may_meet(conditions, file.orders)));
    Ok(files.into_iter().map(|file| file.path).collect())
}

/// `unit` is what one step of the bounds stands for in the set.
fn overlaps(values: &ValueSet, bounds: OrderRange, unit: i64) -> bool {
    let [least, greatest] =
        [bounds.least, bounds.greatest].map(|order| Digest::integer_of_order(order).saturating_mul(unit));
    match values {
        ValueSet::IntegerSpan(Span { from, until }) | ValueSet::TimeSpan(Span { from, until }) => {
            from.is_none_or(|from| from <= greatest) && until.is_none_or(|until| least < until)
        }
        ValueSet::Integers(numbers) => numbers.iter().any(|number| (least..=greatest).contains(number)),
        ValueSet::Texts(_) => true,
    }
}
