//! Gives a partition column a type that Iceberg cannot promote it to, in a table whose rows must stay.
//!
//! The field keeps its id, so no snapshot may have files of both types. Every file is therefore written again at once,
//! and the sink waits for that.
//!
//! **Invariant.** One commit gives the rebuild's branch the new type and the new files. Each row keeps its origin, and stays
//! old or new to a re-snapshot.
//!
//! **Crashes.** The files so far are orphans, and the next run starts again.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use futures::{StreamExt, TryStreamExt};
use iceberg::arrow::schema_to_arrow_schema;
use iceberg::spec::{Literal, NestedField, PartitionField, Schema, SchemaRef, Struct, TableMetadataBuilder, Transform};
use pipeline_api::{Code, Error, Result};

use super::data_files::DataFiles;
use super::sorter::{Piece, Sorter};
use crate::concurrency::{CONCURRENT_FILES, concurrently};
use crate::error::OrCode;
use crate::format::{Partition, read_rows};
use crate::snapshot::deletes::Deletes;
use crate::snapshot::listing::{self, Listing};
use crate::snapshot::{AddedFile, Revision, write_afresh};
use crate::table::unconverted::{self, Additions};
use crate::table::{Partitioner, Table, fills, properties, rebuild, schema};
use crate::upkeep::{COPYING, Group, Input, Target, memory_to_copy, mixed_file};

/// Rows are sorted into their new partitions in runs of this size.
const SORTED_BYTES: usize = 8 << 20;

struct Retyped {
    old: NestedField,
    new: NestedField,
    /// The id of the field that keeps the old values, if some do not fit.
    unconverted: Option<i32>,
}

/// Writes the files, and returns the edit that commits them. `fields` are each as it is and as it is to be.
pub async fn retype(
    table: &Table,
    fields: Vec<(NestedField, NestedField)>,
    target: &Target,
    cache: &Path,
) -> Result<TableMetadataBuilder> {
    let rebuild = table.rebuild().ok_or_else(|| Error::new(Code::Internal, "it has no rebuild"))?;
    let mut retyped = Vec::from_iter(fields.into_iter().map(|(old, new)| Retyped { old, new, unconverted: None }));
    check_specs(table, &retyped)?;
    let inputs = live_inputs(table).await?;
    tracing::info!("writing Iceberg table {} again, because a partition column has a new type", table.id);

    let mut with_misfits = Vec::new();
    for (index, field) in retyped.iter_mut().enumerate() {
        if has_misfit(table, &inputs, field).await? {
            field.new.required = false;
            with_misfits.push(index);
        }
    }
    let mut additions = Additions::new(table, with_new_types(table.metadata().current_schema(), &retyped)?)?;
    for index in with_misfits {
        let field = &mut retyped[index];
        field.unconverted = Some(additions.add(table, &field.old, &field.new)?);
    }
    let edit = additions.store(table.edit())?;
    let edit = rebuild.change_fields(additions.schema, edit)?;

    let copier = Copier { old: table, new: &table.after(&edit)?, retyped: &retyped, target, cache };
    let groups = copier.group(inputs).await?;
    let copies = concurrently(groups.iter().map(|group| copier.copy(group)), CONCURRENT_FILES);
    let added: Vec<Vec<AddedFile>> = copies.try_collect().await?;
    let revision = Revision { added: added.into_iter().flatten().collect(), ..Revision::default() };
    edit.set_branch_snapshot(write_afresh(copier.new, &revision).await?, rebuild::BRANCH).or_code(Code::Internal)
}

/// Fails if a term such as `day(placed_at)` makes no sense for its column's new type.
fn check_specs(table: &Table, retyped: &[Retyped]) -> Result<()> {
    for term in table.metadata().partition_specs_iter().flat_map(|spec| spec.fields()) {
        if let Some(Retyped { new, .. }) = retyped.iter().find(|field| field.new.id == term.source_id)
            && term.transform.result_type(&new.field_type).is_err()
        {
            let message = format!(
                "it has been partitioned by {}({}), and that column has become {}",
                term.transform, new.name, new.field_type
            );
            let fix = "route it to another name, and run with `--on-edit copy`. The old table keeps its rows";
            return Err(Error::new(Code::SchemaChange, message).with_fix(fix).of_table(&table.id));
        }
    }
    Ok(())
}

async fn live_inputs(table: &Table) -> Result<Vec<Input>> {
    let live = Listing::default().live_files(table, &listing::current_manifests(table).await?).await?;
    let mut deletes = Deletes::default();
    deletes.load(table, &live).await?;
    let inputs = live.into_iter().filter(|file| file.is_data()).map(|file| Input::new(file, &deletes.positions));
    Ok(inputs.filter(|input| input.deleted.len() < input.file.rows).collect())
}

async fn has_misfit(table: &Table, inputs: &[Input], field: &Retyped) -> Result<bool> {
    let searches = inputs.iter().map(|input| async move {
        let _memory = COPYING.take(memory_to_copy([input])).await;
        unconverted::has_misfit(table, input.file.sized_path(), &input.kept_rows(), &field.old, &field.new).await
    });
    concurrently(searches, CONCURRENT_FILES).try_any(|found| async move { found }).await
}

fn with_new_types(schema: &Schema, retyped: &[Retyped]) -> Result<Schema> {
    let new = |id: i32| retyped.iter().map(|field| &field.new).find(|new| new.id == id);
    let fields = schema.as_struct().fields().iter();
    let mut builder = Schema::builder()
        .with_fields(fields.map(|field| new(field.id).map_or_else(|| field.clone(), |new| Arc::new(new.clone()))));
    if schema.identifier_field_ids().filter_map(new).all(schema::can_identify) {
        builder = builder.with_identifier_field_ids(schema.identifier_field_ids());
    }
    builder.build().or_code(Code::Internal)
}

struct Copier<'a> {
    old: &'a Table,
    /// The table with its new schema.
    new: &'a Table,
    retyped: &'a [Retyped],
    target: &'a Target,
    cache: &'a Path,
}

/// What files must agree in for their rows to be sorted together.
#[derive(PartialEq, Eq, Hash)]
struct GroupKey {
    label: Option<String>,
    /// A re-snapshot that is under way takes the rows for old ones.
    is_old: bool,
    fields: Vec<i32>,
    /// The partition, without the buckets of retyped columns, over which the new type scatters the rows afresh.
    spec_id: i32,
    values: Vec<Option<Literal>>,
}

struct InputGroup {
    label: Option<String>,
    /// The schema that the inputs are read with.
    schema: SchemaRef,
    inputs: Vec<Input>,
}

impl Copier<'_> {
    async fn group(&self, inputs: Vec<Input>) -> Result<Vec<InputGroup>> {
        let schemas = inputs.iter().map(|input| fills::schema_of_file(self.old, input.file.sized_path()));
        let schemas: Vec<SchemaRef> = concurrently(schemas, CONCURRENT_FILES).try_collect().await?;
        let mut groups = HashMap::new();
        for (input, schema) in inputs.into_iter().zip(schemas) {
            let key = self.key_of(&input, &schema)?;
            let label = key.label.clone();
            groups.entry(key).or_insert(InputGroup { label, schema, inputs: Vec::new() }).inputs.push(input);
        }
        Ok(groups.into_values().collect())
    }

    fn key_of(&self, Input { file, .. }: &Input, schema: &Schema) -> Result<GroupKey> {
        let Group { partition, label } = Group::of(file, self.target).ok_or_else(|| mixed_file(self.old))?;
        let mark = self.old.number(&properties::resnapshot_after(label.as_deref()));
        let is_scattered = |term: &PartitionField| {
            matches!(term.transform, Transform::Bucket(_))
                && self.retyped.iter().any(|own| own.old.id == term.source_id)
        };
        let terms = self.old.partition_spec(partition.spec_id)?.fields().iter().zip(partition.values);
        Ok(GroupKey {
            label,
            is_old: mark.is_some_and(|mark| file.sequence <= mark as i64),
            fields: schema.as_struct().fields().iter().map(|field| field.id).collect(),
            spec_id: partition.spec_id,
            values: terms.filter(|(term, _)| !is_scattered(term)).map(|(_, value)| value).collect(),
        })
    }

    async fn copy(&self, group: &InputGroup) -> Result<Vec<AddedFile>> {
        let _memory = COPYING.take(memory_to_copy(&group.inputs)).await;
        let schema = self.written_schema(&group.schema)?;
        let arrow_schema = Arc::new(schema_to_arrow_schema(&schema).or_code(Code::UnsupportedTable)?);

        let spec = self.new.metadata().default_partition_spec();
        let (partitioner, unsorted) = (Partitioner::new(&schema, spec)?, Partitioner::for_sorting(&schema, &[])?);
        let mut sorter = Sorter::new(partitioner, unsorted, arrow_schema.clone(), self.cache.to_owned());
        let whole_table = Partition::new(spec.spec_id(), Struct::empty());
        let mut files = DataFiles::new(self.new.file_factory(), group.label.clone(), schema, whole_table);

        let fields = fills::wanted_fields(self.old, &group.schema)?;
        let mut buffer = Vec::new();
        for input in &group.inputs {
            let file = input.file.sized_path();
            let mut batches = read_rows(self.old.io(), file, fields.clone(), Some(&input.kept_rows())).await?;
            while let Some(columns) = batches.next().await.transpose()? {
                buffer.push(RecordBatch::try_new(arrow_schema.clone(), self.convert(&group.schema, columns)?)?);
                if buffer.iter().map(RecordBatch::get_array_memory_size).sum::<usize>() < SORTED_BYTES {
                    continue;
                }
                if sorter.can_spill() {
                    sorter.spill(std::mem::take(&mut buffer))?;
                } else {
                    write_partitioned(&mut sorter, std::mem::take(&mut buffer), &mut files).await?;
                }
            }
        }
        write_partitioned(&mut sorter, buffer, &mut files).await?;

        let sequence = group.inputs.iter().map(|input| input.file.sequence).max();
        let added = |file| AddedFile { spec_id: spec.spec_id(), file, sequence };
        Ok(files.finish().await?.into_iter().map(added).collect())
    }

    fn written_schema(&self, read: &Schema) -> Result<SchemaRef> {
        let current = self.new.metadata().current_schema();
        let unconverted = self.retyped.iter().filter_map(|field| current.field_by_id(field.unconverted?)).cloned();
        let schema = with_new_types(read, self.retyped)?.into_builder().with_fields(unconverted);
        Ok(Arc::new(schema.build().or_code(Code::Internal)?))
    }

    /// Turns the columns of `read` into those of [`Self::written_schema`].
    fn convert(&self, read: &Schema, mut columns: Vec<ArrayRef>) -> Result<Vec<ArrayRef>> {
        for Retyped { old, new, unconverted } in self.retyped {
            let index = read.as_struct().fields().iter().position(|field| field.id == old.id);
            let index = index.ok_or_else(|| Error::new(Code::Internal, "a partition column is not read"))?;
            let values = columns[index].clone();
            columns[index] = fills::wanted_field(self.new, new)?.convert(&fills::conversion(old, new)?, &values)?;
            columns.extend(unconverted.map(|_| values));
        }
        Ok(columns)
    }
}

async fn write_partitioned(sorter: &mut Sorter, batches: Vec<RecordBatch>, files: &mut DataFiles) -> Result<()> {
    let mut merge = sorter.merge(batches)?;
    while let Some(Piece { rows, starts_partition, .. }) = merge.next_piece()? {
        if starts_partition {
            files.begin_partition(sorter.partitioner.partition_of_first(&rows)?).await?;
        }
        files.append(&rows).await?;
    }
    Ok(())
}
