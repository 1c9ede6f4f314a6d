//! Rewrites small files, and files that have lost many rows.
//!
//! The stream goes on committing while the rows are copied. Rows keep their order, so whatever it has deleted meanwhile is
//! found in the new files by counting, and deleted there in the commit that adds them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::parquet_writer::ParquetFile;
use arrow_array::{BooleanArray, RecordBatch};
use futures::StreamExt;
use iceberg::arrow::schema_to_arrow_schema;
use iceberg::spec::{DataContentType, DataFile, DataFileFormat};
use pipeline_api::{Result, fault};
use roaring::RoaringTreemap;

use super::{Chore, smallest};
use crate::catalog::Table;
use crate::commit::recopy_property;
use crate::deletes::{self, Positions};
use crate::keys::Identity;
use crate::listing::{self, ListedFile, Partition};
use crate::settings::Settings;
use crate::snapshot::{Added, Revision};
use crate::{OrFatal, files};

/// Up to this much of a partition is rewritten for any reason.
const CHEAP_BYTES: u64 = 8 << 20;
const CHEAP_DELETES: u64 = 200_000;
/// For one commit.
const MOST_INPUTS: usize = 2000;
const MOST_BYTES: u64 = 2 << 30;
const ATTEMPTS: usize = 5;

/// A partition of one share.
type Group = (Partition, Option<String>);

/// Files that become one.
struct Rewrite {
    group: Group,
    /// Each with the rows that it had lost when the work began.
    inputs: Vec<(ListedFile, RoaringTreemap)>,
    /// `None` if no row is left.
    output: Option<DataFile>,
}

/// `None` for a file that must be left alone: in a merged table, another engine's may hold rows of any share.
fn group(file: &ListedFile, is_merged: bool) -> Option<Group> {
    let is_ours_to_move = file.format == DataFileFormat::Parquet && (files::is_own(&file.path) || !is_merged);
    is_ours_to_move.then(|| (file.partition.clone(), files::tag(&file.path).map(str::to_owned)))
}

/// When it `tidies`, any two files or any delete are reason enough, once the table has had its first round.
pub async fn compact(chore: &Chore, settings: &Settings, tidies: bool) -> Result<()> {
    if !settings.compacts {
        return Ok(());
    }
    let mut committer = chore.committer.lock().await;
    let interval = settings.upkeep_interval;
    let is_old_enough = |table: &Table| table.metadata().last_sequence_number() >= interval as i64;
    let Some(table) = chore.load(&committer).await?.filter(is_old_enough) else { return Ok(()) };
    let live = committer.listing.live_files(&table, &listing::manifests(&table).await?, None).await?;
    committer.deletes.load(&table, &live).await?;
    let (groups, mut rewrites) = plan(&table, &live, &committer.deletes.positions, chore.is_merged, (interval, tidies));
    drop(committer);
    if groups.is_empty() {
        return Ok(());
    }
    for rewrite in &mut rewrites {
        rewrite.output = copy_rows(&table, rewrite).await?;
    }
    fault::point("rewritten");
    if !commit(chore, &groups, &rewrites).await? {
        for file in rewrites.iter().filter_map(|rewrite| rewrite.output.as_ref()).collect::<Vec<_>>() {
            files::discard(table.inner.file_io(), file.file_path()).await;
        }
    }
    Ok(())
}

/// The groups that are due, and what to rewrite in them.
fn plan(
    table: &Table,
    live: &[ListedFile],
    deleted: &Positions,
    is_merged: bool,
    (interval, tidies): (usize, bool),
) -> (Vec<Group>, Vec<Rewrite>) {
    let mut groups = HashMap::<Group, Vec<&ListedFile>>::new();
    live.iter()
        .filter_map(|file| Some((group(file, is_merged)?, file)))
        .for_each(|(group, file)| groups.entry(group).or_default().push(file));
    let lost = |file: &ListedFile| deleted.get(&file.path).map_or(0, RoaringTreemap::len).min(file.rows);
    let size = |file: &&ListedFile| (file.bytes as f64 * (1.0 - lost(file) as f64 / file.rows.max(1) as f64)) as u64;
    let target = table.home().target_bytes;
    let mut due = Vec::new();
    let mut rewrites = Vec::new();
    let mut taken = (0, 0);
    for (group, files) in groups {
        // While a share is copied again, its older files are about to go, and must not be mixed with the new ones.
        let recopy_after = table.number(&recopy_property(group.1.as_deref())).map(|sequence| sequence as i64);
        let (mut data, delete_files): (Vec<_>, Vec<_>) = files.into_iter().partition(|file| file.is_data());
        data.retain(|file| recopy_after.is_none_or(|after| file.sequence > after && files::is_own(&file.path)));
        let (worn, sound): (Vec<_>, Vec<_>) = data.into_iter().partition(|file| 4 * lost(file) >= file.rows.max(1));
        let is_wasteful = worn.iter().map(|file| file.bytes).sum::<u64>() > CHEAP_BYTES;
        let mut inputs =
            smallest(sound.into_iter().filter(|file| file.bytes < target / 2).collect(), size, CHEAP_BYTES);
        inputs.extend(worn);
        let is_untidy = inputs.len() > 1 || inputs.iter().any(|file| lost(file) > 0);
        let is_due = is_wasteful || (tidies && is_untidy) || inputs.len().max(delete_files.len()) >= interval;
        if !is_due {
            continue;
        }
        inputs.sort_by_key(|file| (file.orders, file.sequence));
        let mut bins: Vec<(u64, Vec<&ListedFile>)> = Vec::new();
        for file in inputs.into_iter().take_while(|file| {
            taken = (taken.0 + 1, taken.1 + size(file));
            taken.0 <= MOST_INPUTS && taken.1 <= MOST_BYTES.max(2 * target)
        }) {
            match bins.last_mut().filter(|(bytes, _)| bytes + size(&file) <= target) {
                Some((bytes, files)) => {
                    *bytes += size(&file);
                    files.push(file);
                }
                None => bins.push((size(&file), vec![file])),
            }
        }
        for (_, files) in bins.into_iter().filter(|(_, files)| files.len() > 1 || lost(files[0]) > 0) {
            let inputs = files
                .into_iter()
                .map(|file| (file.clone(), deleted.get(&file.path).cloned().unwrap_or_default()))
                .collect();
            rewrites.push(Rewrite { group: group.clone(), inputs, output: None });
        }
        due.push(group);
    }
    (due, rewrites)
}

async fn copy_rows(
    table: &Table,
    Rewrite { group: (partition, tag), inputs, .. }: &Rewrite,
) -> Result<Option<DataFile>> {
    let home = table.home();
    let schema = table.metadata().current_schema();
    let arrow = Arc::new(schema_to_arrow_schema(schema).or_fatal()?);
    let fields: Vec<_> = schema
        .as_struct()
        .fields()
        .iter()
        .zip(arrow.fields())
        .map(|(field, arrow)| (field.id, arrow.data_type().clone()))
        .collect();
    let mut writer = ParquetFile::new(&home, &home.new_data_path(tag.as_deref(), "parquet"), schema.clone());
    for (file, deleted) in inputs.iter().filter(|(file, deleted)| deleted.len() < file.rows) {
        let mut batches = crate::parquet_reader::read_fields(&home.io, &file.path, fields.clone()).await?;
        let mut position = 0;
        while let Some(columns) = batches.next().await.transpose()? {
            let rows = RecordBatch::try_new(arrow.clone(), columns)?;
            let first = position;
            position += rows.num_rows() as u64;
            let is_kept = BooleanArray::from((first..position).map(|row| !deleted.contains(row)).collect::<Vec<_>>());
            writer.write(&arrow_select::filter::filter_record_batch(&rows, &is_kept)?).await?;
            tokio::task::yield_now().await;
        }
    }
    writer.close(DataContentType::Data, partition.clone()).await
}

/// The rows of its output that have been deleted from its inputs since. `None` if one has come back, as in a rollback.
fn deleted_since(rewrite: &Rewrite, now: &Positions) -> Option<RoaringTreemap> {
    let mut moved = RoaringTreemap::new();
    let mut start = 0;
    let none = RoaringTreemap::new();
    for (file, before) in &rewrite.inputs {
        let now = Some(now.get(&file.path).unwrap_or(&none)).filter(|now| before.is_subset(now))?;
        moved.extend((now - before).iter().map(|row| start + row - before.rank(row)));
        start += file.rows.checked_sub(before.len())?;
    }
    (start == rewrite.output.as_ref().map_or(0, DataFile::record_count)).then_some(moved)
}

/// Returns `false` if it certainly has not happened.
async fn commit(chore: &Chore, groups: &[Group], rewrites: &[Rewrite]) -> Result<bool> {
    let mut committer = chore.committer.lock().await;
    let inputs: HashSet<&String> =
        rewrites.iter().flat_map(|rewrite| &rewrite.inputs).map(|(file, _)| &file.path).collect();
    let mut is_sent = false;
    for _ in 0..ATTEMPTS {
        let Some(table) = chore.load(&committer).await? else { break };
        let manifests = listing::manifests(&table).await?;
        let mut live = committer.listing.live_files(&table, &manifests, None).await?;
        committer.deletes.load(&table, &live).await?;
        let is_replaced =
            |file: &ListedFile| inputs.contains(file.vector.as_ref().map_or(&file.path, |(path, _)| path));
        let replaced: Vec<_> = live.extract_if(.., |file| is_replaced(file)).collect();
        if replaced.iter().filter(|file| file.is_data()).count() < inputs.len() {
            break;
        }
        let mut revision = Revision { removed: replaced.iter().map(ListedFile::id).collect(), ..Revision::default() };
        let mut shares = merge_deletes(&table, &live, (groups, rewrites), chore.is_merged, &mut revision).await?;
        for rewrite in rewrites {
            let Some(moved) = deleted_since(rewrite, &committer.deletes.positions) else { return Ok(is_sent) };
            let (Some(file), (Partition { spec, .. }, tag)) = (&rewrite.output, &rewrite.group) else { continue };
            shares
                .entry(tag.clone())
                .or_default()
                .extend((!moved.is_empty()).then(|| (file.file_path().to_owned(), moved)));
            // So that a copy which has begun meanwhile still takes these rows for old ones.
            let sequence = rewrite.inputs.iter().map(|(input, _)| input.sequence).max();
            live.push(ListedFile::new(file, *spec, 0, &Identity::default()));
            revision.added.push(Added { spec: *spec, file: file.clone(), sequence });
        }
        committer.deletes.write(&table, &live, shares.into_iter().collect(), &mut revision).await?;
        if revision.removed.is_empty() || committer.publish(&table, manifests, &revision, None, table.edit()).await? {
            return Ok(true);
        }
        // A proxy may have sent it twice, and have been refused only the second time.
        is_sent = true;
    }
    Ok(is_sent)
}

/// Removes the small delete files of these groups, and returns what they hold of the `live` data files, by tag.
async fn merge_deletes(
    table: &Table,
    live: &[ListedFile],
    (groups, rewrites): (&[Group], &[Rewrite]),
    is_merged: bool,
    revision: &mut Revision,
) -> Result<HashMap<Option<String>, Positions>> {
    let mut found: HashMap<Group, Vec<&ListedFile>> = groups.iter().map(|group| (group.clone(), Vec::new())).collect();
    for file in live.iter().filter(|file| !file.is_data()) {
        group(file, is_merged).and_then(|group| found.get_mut(&group)).into_iter().for_each(|files| files.push(file));
    }
    let (home, mut shares) = (table.home(), HashMap::<_, Positions>::new());
    for (group, files) in found {
        let small = smallest(files, |file| file.rows, CHEAP_DELETES);
        if small.len() > 1 || rewrites.iter().any(|rewrite| rewrite.group == group) {
            for file in small {
                deletes::read(&home, file, shares.entry(group.1.clone()).or_default()).await?;
                revision.removed.insert(file.id());
            }
        }
    }
    let paths: HashSet<&String> = live.iter().map(|file| &file.path).collect();
    shares.values_mut().for_each(|positions| positions.retain(|path, _| paths.contains(path)));
    Ok(shares)
}
