//! Rewrites data files, and commits the result.
//!
//! The stream goes on committing while the rows are copied. Rows keep their order, so whatever the stream has deleted
//! meanwhile is found in the new files by counting, and is deleted there in the commit that adds them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use arrow_array::RecordBatch;
use futures::{StreamExt, TryStreamExt};
use iceberg::arrow::schema_to_arrow_schema;
use iceberg::spec::{DataContentType, DataFile};
use pipeline_api::{Code, Result, fault};
use roaring::RoaringTreemap;

use super::compaction_plan::{Group, Input, Occasion, Plan, Planner, Rewrite, memory_to_copy};
use super::target::Target;
use crate::concurrency::{Allowance, CONCURRENT_FILES, concurrently};
use crate::error::OrCode;
use crate::format::{InheritedLineage, ParquetFile, RowIdentity, read_rows, schema_with_lineage};
use crate::snapshot::deletes::{self, Deletes, OriginDeletes};
use crate::snapshot::listing::{self, ListedFile};
use crate::snapshot::{AddedFile, Positions, Purpose, Revision, worth_merging};
use crate::storage::discard;
use crate::table::fills;
use crate::table::{Settings, Table};

/// Delete files with up to this many rows in all are merged for any reason.
const CHEAP_DELETES: u64 = 200_000;
const MOST_ATTEMPTS: usize = 5;

/// A large rewrite takes all of this, and so runs alone.
pub static COPYING: Allowance = Allowance::new(16 << 20);

/// Rows to delete, by the label of their origin.
type PositionsByLabel = HashMap<Option<String>, Positions>;

#[derive(Debug, PartialEq)]
enum Outcome {
    Committed,
    /// The commit has certainly not happened, so its files can go.
    Abandoned,
    /// The catalog has refused the commit. But a proxy may have sent it twice, and have been refused only the second
    /// time.
    Unknown,
}

pub async fn compact(target: &Target, settings: &Settings, occasion: Occasion) -> Result<()> {
    if !settings.compacts {
        return Ok(());
    }
    let mut committer = target.committer.lock().await;
    // Even a quiet table is left alone until it is old enough for its first round.
    if committer.known_sequence() < settings.upkeep_interval as i64 {
        return Ok(());
    }
    let Some(table) = target.load(&committer).await? else {
        return Ok(());
    };
    // Such a table's files are about to be written again, and some of its old rows may not be readable yet.
    if table.fills().is_some() {
        return Ok(());
    }

    let live = committer.load_files(&table, &listing::current_manifests(&table).await?).await?;
    let deleted = &committer.cache.deletes.positions;
    let mut plan =
        Planner { table: &table, deleted, enough_files: settings.upkeep_interval, occasion }.plan(target, &live);
    drop(committer);
    if plan.groups.is_empty() {
        return Ok(());
    }
    carry_out(target, &table, &mut plan).await
}

/// Writes the plan's outputs, and commits them unless their inputs have left the table meanwhile.
pub async fn carry_out(target: &Target, table: &Table, plan: &mut Plan) -> Result<()> {
    let started = Instant::now();
    let copies = plan.rewrites.iter_mut().map(|rewrite| async move {
        let _memory = COPYING.take(memory_to_copy(&rewrite.inputs)).await;
        rewrite.output = copy_rows(table, rewrite).await?;
        Ok(())
    });
    concurrently(copies, CONCURRENT_FILES).try_collect::<()>().await?;
    fault::point("rewritten");

    let outcome = commit(target, plan).await?;
    tracing::debug!(
        "the compaction of Iceberg table {}, with {} rewrites, has ended after {:?}: {outcome:?}",
        target.id,
        plan.rewrites.len(),
        started.elapsed()
    );
    if outcome == Outcome::Abandoned {
        for rewrite in &plan.rewrites {
            if let Some(output) = &rewrite.output {
                discard(table.io(), output.file_path()).await;
            }
        }
    }
    Ok(())
}

/// Writes the rows that the inputs still had to a new file. Returns `None` if there are none.
async fn copy_rows(table: &Table, rewrite: &Rewrite) -> Result<Option<DataFile>> {
    let with_lineage = schema_with_lineage(table.metadata())?;
    let schema = with_lineage.as_ref().unwrap_or(table.metadata().current_schema());
    let arrow_schema = Arc::new(schema_to_arrow_schema(schema).or_code(Code::UnsupportedTable)?);
    let fields = fills::wanted_fields(table, schema)?;

    let factory = table.file_factory();
    let path = factory.new_data_path(rewrite.group.label.as_deref(), "parquet");
    let mut writer = ParquetFile::new(&factory, path, schema.clone());
    for input in &rewrite.inputs {
        let Input { file, .. } = input;
        let kept = input.kept_rows();
        if kept.is_empty() {
            continue;
        }
        let mut batches = read_rows(table.io(), file.sized_path(), fields.clone(), Some(&kept)).await?;
        let mut lineage = InheritedLineage::new(file.first_row_id, file.sequence, kept);
        while let Some(mut columns) = batches.next().await.transpose()? {
            if with_lineage.is_some() {
                lineage.fill(&mut columns);
            }
            writer.write(&RecordBatch::try_new(arrow_schema.clone(), columns)?).await?;
            // Local files never make this task wait, so it gives the stream a turn here.
            tokio::task::yield_now().await;
        }
    }
    writer.close(DataContentType::Data, rewrite.group.partition.clone()).await
}

async fn commit(target: &Target, plan: &Plan) -> Result<Outcome> {
    let mut committer = target.committer.lock().await;
    let mut outcome = Outcome::Abandoned;
    for _ in 0..MOST_ATTEMPTS {
        let Some(table) = target.load(&committer).await? else {
            break;
        };
        let manifests = listing::current_manifests(&table).await?;
        let live = committer.load_files(&table, &manifests).await?;
        let Some(revision) = revise(target, &table, plan, live, &committer.cache.deletes).await? else {
            break;
        };

        if revision.removed.is_empty()
            || committer.publish(&table, manifests, &revision, Purpose::Compaction, table.edit()).await?
        {
            return Ok(Outcome::Committed);
        }
        outcome = Outcome::Unknown;
    }
    Ok(outcome)
}

/// Puts the outputs in the place of the inputs, in the table as it is now, and writes the delete files for that.
/// Returns `None` if the table has changed in a way that the plan does not allow for.
async fn revise(
    target: &Target,
    table: &Table,
    plan: &Plan,
    mut live: Vec<ListedFile>,
    deletes: &Deletes,
) -> Result<Option<Revision>> {
    let Some(removed) = take_inputs(&mut live, plan) else {
        return Ok(None);
    };
    let mut revision = Revision { removed, ..Revision::default() };
    let mut positions = merge_delete_files(target, table, plan, &live, &mut revision).await?;

    for rewrite in &plan.rewrites {
        let Some(newly_deleted) = deleted_since(rewrite, &deletes.positions) else {
            return Ok(None);
        };
        let Some(output) = &rewrite.output else {
            continue;
        };
        if !newly_deleted.is_empty() {
            positions
                .entry(rewrite.group.label.clone())
                .or_default()
                .insert(output.file_path().to_owned(), newly_deleted);
        }

        let spec_id = rewrite.group.partition.spec_id;
        // The rows keep their age, so that a re-snapshot which has begun meanwhile still takes them for old ones.
        let sequence = rewrite.inputs.iter().map(|input| input.file.sequence).max();
        live.push(ListedFile::new(output, spec_id, 0, &RowIdentity::default()));
        revision.added.push(AddedFile { spec_id, file: output.clone(), sequence });
    }

    let by_origin: Vec<_> =
        positions.into_iter().map(|(label, positions)| OriginDeletes { label, positions }).collect();
    deletes.write(table, &live, &by_origin, &mut revision).await?;
    Ok(Some(revision))
}

/// Takes the inputs and their deletion vectors out of `live`, and returns their ids. Returns `None` if an input has
/// left the table, or if its rows have got ids that their copies lack, as after an upgrade to format version 3.
fn take_inputs(live: &mut Vec<ListedFile>, plan: &Plan) -> Option<HashSet<String>> {
    let inputs: HashMap<&String, &ListedFile> =
        plan.rewrites.iter().flat_map(|rewrite| &rewrite.inputs).map(|input| (&input.file.path, &input.file)).collect();
    let is_replaced = |file: &mut ListedFile| match &file.vector {
        Some(vector) => inputs.contains_key(&vector.data_file),
        None => inputs.contains_key(&file.path),
    };

    let replaced: Vec<ListedFile> = live.extract_if(.., is_replaced).collect();
    let is_as_planned =
        |file: &ListedFile| inputs.get(&file.path).is_some_and(|input| input.first_row_id == file.first_row_id);
    if replaced.iter().filter(|file| file.is_data() && is_as_planned(file)).count() < inputs.len() {
        return None;
    }
    Some(replaced.iter().map(ListedFile::id).collect())
}

/// The rows of a rewrite's output that have been deleted from its inputs since the plan was made. Returns `None` if a
/// deleted row has come back, as in a rollback.
fn deleted_since(rewrite: &Rewrite, positions: &Positions) -> Option<RoaringTreemap> {
    let no_rows = RoaringTreemap::new();
    let mut in_output = RoaringTreemap::new();
    let mut start = 0;
    for Input { file, deleted: before } in &rewrite.inputs {
        let now = positions.get(&file.path).unwrap_or(&no_rows);
        if !before.is_subset(now) {
            return None;
        }
        in_output.extend((now - before).iter().map(|row| start + row - before.rank(row)));
        start += file.rows.checked_sub(before.len())?;
    }

    let output_rows = rewrite.output.as_ref().map_or(0, DataFile::record_count);
    (start == output_rows).then_some(in_output)
}

/// Removes the small delete files of the plan's groups, and returns the rows that they delete in the `live` data files.
async fn merge_delete_files(
    target: &Target,
    table: &Table,
    plan: &Plan,
    live: &[ListedFile],
    revision: &mut Revision,
) -> Result<PositionsByLabel> {
    let mut by_group = HashMap::<Group, Vec<&ListedFile>>::new();
    for file in live.iter().filter(|file| !file.is_data()) {
        if let Some(group) = Group::of(file, target) {
            by_group.entry(group).or_default().push(file);
        }
    }

    let mut merged = PositionsByLabel::new();
    for group in &plan.groups {
        let small = worth_merging(by_group.remove(group).unwrap_or_default(), |file| file.rows, CHEAP_DELETES);
        if small.len() > 1 || plan.rewrites.iter().any(|rewrite| rewrite.group == *group) {
            for file in small {
                deletes::read_into(merged.entry(group.label.clone()).or_default(), table.io(), file).await?;
                revision.removed.insert(file.id());
            }
        }
    }

    let live_paths: HashSet<&String> = live.iter().map(|file| &file.path).collect();
    for positions in merged.values_mut() {
        positions.retain(|path, _| live_paths.contains(path));
    }
    Ok(merged)
}
