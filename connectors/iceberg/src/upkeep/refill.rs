//! Writes each file again that lacks a field with a [fill](crate::table::fills), and then ends the table's rebuild.
//!
//! **Invariant.** The rebuild ends under the committer's lock, and only when every live file has those fields.
//!
//! **Crashes.** The files that have been replaced stay replaced, and the next run goes on with the others.

use std::collections::HashSet;

use pipeline_api::{Code, Error, Result, now_micros};
use tokio_util::task::AbortOnDropHandle;

use super::compact::carry_out;
use super::compaction_plan::{Group, Input, Plan, Rewrite};
use super::target::Target;
use crate::catalog::ddl;
use crate::format::field_ids;
use crate::snapshot::listing;
use crate::table::{Mode, Table};

/// One commit takes on about this much, which is what a crash may waste.
const MOST_FILES: usize = 200;
const MOST_BYTES: u64 = 1 << 30;

/// The task ends when this is dropped.
pub struct Refill {
    /// Readers have had no change since this time, in microseconds since 1970.
    pub since: i64,
    task: AbortOnDropHandle<Result<()>>,
}

impl Refill {
    /// Returns `None` if the table has no fills.
    pub fn start(target: Target, table: &Table) -> Option<Self> {
        let schema = table.metadata().current_schema();
        let fields = table.fills()?.keys().copied().filter(|id| schema.field_by_id(*id).is_some()).collect();
        // The copy of a row that is marked as deleted keeps the row's former fields.
        let last_sequence =
            if Mode::of(table) == Mode::SoftDelete { i64::MAX } else { table.metadata().last_sequence_number() };
        let task = tokio::spawn(refill(target, fields, last_sequence));
        let since = table.rebuild()?.began_at.unwrap_or_else(now_micros);
        Some(Self { since, task: AbortOnDropHandle::new(task) })
    }

    pub fn has_ended(&self) -> bool {
        self.task.is_finished()
    }

    pub async fn outcome(self) -> Result<()> {
        self.task.await.map_err(Error::task_failed)?
    }
}

/// A file with a higher sequence number than `last_sequence` has been written with the fields.
async fn refill(target: Target, fields: Vec<i32>, last_sequence: i64) -> Result<()> {
    let mut whole_files = HashSet::new();
    loop {
        let mut committer = target.committer.lock().await;
        let Some(table) = target.load(&committer).await? else { return Ok(()) };
        let Some(rebuild) = table.rebuild() else { return Ok(()) };

        let mut files = committer.load_files(&table, &listing::current_manifests(&table).await?).await?;
        files.retain(|file| file.is_data() && file.sequence <= last_sequence && !whole_files.contains(&file.path));
        if files.is_empty() {
            ddl::apply(&*committer.catalog, &table, rebuild.publish(table.stored_metadata(), table.edit())?).await?;
            tracing::info!("Iceberg table {} has been rebuilt, and its readers now see the new one", table.id);
            return Ok(());
        }
        let deleted = &committer.cache.deletes.positions;
        let input =
            |file: listing::ListedFile| Input { deleted: deleted.get(&file.path).cloned().unwrap_or_default(), file };
        let inputs: Vec<Input> = files.into_iter().take(MOST_FILES).map(input).collect();
        drop(committer);

        let mut plan = Plan::default();
        let mut bytes = 0;
        for input in inputs {
            let in_file = field_ids(table.io(), input.file.sized_path()).await?;
            if fields.iter().all(|id| in_file.contains(id)) {
                whole_files.insert(input.file.path);
            } else if bytes < MOST_BYTES {
                bytes += input.file.bytes;
                let group = Group::of(&input.file, &target).ok_or_else(|| mixed_file(&table))?;
                plan.rewrites.push(Rewrite { group, inputs: vec![input], output: None });
            }
        }
        plan.groups = Vec::from_iter(plan.rewrites.iter().map(|rewrite| rewrite.group.clone()).collect::<HashSet<_>>());
        carry_out(&target, &table, &mut plan).await?;
        let outputs = plan.rewrites.iter().filter_map(|rewrite| rewrite.output.as_ref());
        whole_files.extend(outputs.map(|output| output.file_path().to_owned()));
    }
}

fn mixed_file(table: &Table) -> Error {
    let message = "a column needs a new field, and another engine has mixed the rows of its source tables in its files";
    let fix = format!("drop the table, and let `pipeline resnapshot FILE {}` fill it again", table.id);
    Error::new(Code::SchemaChange, message).with_fix(fix).of_table(&table.id)
}
