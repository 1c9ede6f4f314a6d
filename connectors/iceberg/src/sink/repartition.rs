//! Gives a partition column a type that Iceberg cannot promote it to, in a table whose rows must stay.
//!
//! The field keeps its id, so no snapshot may have files of both types. Every file is therefore written again at once,
//! and the sink waits for that.
//!
//! **Invariant.** One commit gives the rebuild's branch the new type and the new files. Each file keeps its origin and its
//! sequence number, by which a re-snapshot knows old rows.
//!
//! **Crashes.** The files so far are orphans, and the next run starts again.

use std::path::PathBuf;
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use futures::{StreamExt, TryStreamExt};
use iceberg::arrow::schema_to_arrow_schema;
use iceberg::spec::{NestedField, Schema, SchemaRef, Struct, TableMetadataBuilder};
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
use crate::table::{Partitioner, Table, fills, rebuild, schema};
use crate::upkeep::{COPYING, Group, Input, Target, mixed_file};

/// A file's rows are sorted into their new partitions in parts of this size.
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

    let copier = Copier { old: table, new: &table.after(&edit)?, retyped: &retyped, target };
    let copies = concurrently(inputs.iter().map(|input| copier.copy(input)), CONCURRENT_FILES);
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
        let _memory = COPYING.take(input.memory()).await;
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
}

impl Copier<'_> {
    async fn copy(&self, input: &Input) -> Result<Vec<AddedFile>> {
        let _memory = COPYING.take(input.memory()).await;
        let group = Group::of(&input.file, self.target).ok_or_else(|| mixed_file(self.old))?;
        let read_schema = fills::schema_of_file(self.old, input.file.sized_path()).await?;
        let schema = self.written_schema(&read_schema)?;
        let arrow_schema = Arc::new(schema_to_arrow_schema(&schema).or_code(Code::UnsupportedTable)?);

        let spec = self.new.metadata().default_partition_spec();
        let unsorted = Partitioner::for_sorting(&schema, &[])?;
        let mut sorter = Sorter::new(Partitioner::new(&schema, spec)?, unsorted, arrow_schema.clone(), PathBuf::new());
        let whole_table = Partition::new(spec.spec_id(), Struct::empty());
        let mut files = DataFiles::new(self.new.file_factory(), group.label, schema, whole_table);

        let fields = fills::wanted_fields(self.old, &read_schema)?;
        let mut batches = read_rows(self.old.io(), input.file.sized_path(), fields, Some(&input.kept_rows())).await?;
        let mut buffer = Vec::new();
        while let Some(columns) = batches.next().await.transpose()? {
            buffer.push(RecordBatch::try_new(arrow_schema.clone(), self.convert(&read_schema, columns)?)?);
            if buffer.iter().map(RecordBatch::get_array_memory_size).sum::<usize>() >= SORTED_BYTES {
                write_partitioned(&mut sorter, std::mem::take(&mut buffer), &mut files).await?;
            }
        }
        write_partitioned(&mut sorter, buffer, &mut files).await?;

        let added = |file| AddedFile { spec_id: spec.spec_id(), file, sequence: Some(input.file.sequence) };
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
