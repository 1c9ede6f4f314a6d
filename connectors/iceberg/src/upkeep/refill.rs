//! Writes each file again that lacks a field with a [fill](crate::table::fills), and then ends the table's rebuild.
//!
//! **Invariant.** The rebuild ends under the committer's lock, and only when every live file has those fields.
//!
//! **Crashes.** The files that have been replaced stay replaced, and the next run goes on with the others.

use std::collections::{BTreeMap, HashSet};

use futures::TryStreamExt;
use iceberg::spec::NestedField;
use pipeline_api::{Code, Error, Result, now_micros};
use tokio_util::task::AbortOnDropHandle;

use super::compact::{COPYING, carry_out};
use super::compaction_plan::{Group, Input, Plan, Rewrite, memory_to_copy};
use super::target::Target;
use crate::catalog::ddl;
use crate::commit::Committer;
use crate::concurrency::{CONCURRENT_FILES, concurrently};
use crate::format::field_ids;
use crate::snapshot::listing::{self, ListedFile};
use crate::table::fills::{self, Fill};
use crate::table::unconverted::{self, Additions};
use crate::table::{Mode, Table};

/// One commit takes on about this much, which is what a crash may waste.
const MOST_FILES: usize = 200;
const MOST_BYTES: u64 = 1 << 30;

/// The task ends when this is dropped.
pub struct Refill {
    /// Readers have had no change since this time, in microseconds since 1970.
    pub since: i64,
    task: AbortOnDropHandle<Result<Option<i32>>>,
}

impl Refill {
    /// Returns `None` if the table has no rebuild.
    pub fn start(target: Target, table: &Table) -> Result<Option<Self>> {
        let Some(rebuild) = table.rebuild() else { return Ok(None) };
        let unconverted = unconverted::stored(table)?;
        let fields = table.metadata().current_schema().as_struct().fields().iter().map(|field| field.id);
        let fields = fields.filter(|id| rebuild.fills.contains_key(id) && !unconverted.contains_key(id)).collect();
        // The copy of a row that is marked as deleted keeps the row's former fields.
        let last_sequence =
            if Mode::of(table) == Mode::SoftDelete { i64::MAX } else { table.metadata().last_sequence_number() };
        let task = tokio::spawn(Job { target, fields, last_sequence }.run());
        Ok(Some(Self { since: rebuild.began_at.unwrap_or_else(now_micros), task: AbortOnDropHandle::new(task) }))
    }

    pub fn has_ended(&self) -> bool {
        self.task.is_finished()
    }

    /// The id of the schema that the table has then, unless it has gone.
    pub async fn outcome(self) -> Result<Option<i32>> {
        self.task.await.map_err(Error::task_failed)?
    }
}

struct Job {
    target: Target,
    /// The ids of the fields that every file must have.
    fields: Vec<i32>,
    /// A file with a higher sequence number has been written with the fields.
    last_sequence: i64,
}

impl Job {
    async fn run(self) -> Result<Option<i32>> {
        self.keep_unconverted_values().await?;

        let target = &self.target;
        let mut whole_files = HashSet::new();
        loop {
            let mut committer = target.committer.lock().await;
            let Some(table) = target.load(&committer).await? else { return Ok(None) };
            let schema_id = table.metadata().current_schema_id();
            let Some(rebuild) = table.rebuild() else { return Ok(Some(schema_id)) };

            let mut files = self.old_files(&mut committer, &table).await?;
            files.retain(|file| !whole_files.contains(&file.path));
            if files.is_empty() {
                ddl::end_rebuild(&*committer.catalog, &table, rebuild).await?;
                return Ok(Some(schema_id));
            }
            let deleted = &committer.cache.deletes.positions;
            let inputs = Vec::from_iter(files.into_iter().take(MOST_FILES).map(|file| Input::new(file, deleted)));
            drop(committer);

            let mut plan = Plan::default();
            let mut bytes = 0;
            for input in inputs {
                let in_file = field_ids(table.io(), input.file.sized_path()).await?;
                if self.fields.iter().all(|id| in_file.contains(id)) {
                    whole_files.insert(input.file.path);
                } else if bytes < MOST_BYTES {
                    bytes += input.file.bytes;
                    let group = Group::of(&input.file, target).ok_or_else(|| mixed_file(&table))?;
                    plan.rewrites.push(Rewrite { group, inputs: vec![input], output: None });
                }
            }
            let groups: HashSet<Group> = plan.rewrites.iter().map(|rewrite| rewrite.group.clone()).collect();
            plan.groups = Vec::from_iter(groups);
            carry_out(target, &table, &mut plan).await?;
            let outputs = plan.rewrites.iter().filter_map(|rewrite| rewrite.output.as_ref());
            whole_files.extend(outputs.map(|output| output.file_path().to_owned()));
        }
    }

    /// The data files that may lack a field.
    async fn old_files(&self, committer: &mut Committer, table: &Table) -> Result<Vec<ListedFile>> {
        if self.fields.is_empty() {
            return Ok(Vec::new());
        }
        let mut files = committer.load_files(table, &listing::current_manifests(table).await?).await?;
        files.retain(|file| file.is_data() && file.sequence <= self.last_sequence);
        Ok(files)
    }

    /// Adds a field for each former field that has a value which cannot be converted. No file is written again before.
    async fn keep_unconverted_values(&self) -> Result<()> {
        let mut committer = self.target.committer.lock().await;
        let Some(table) = self.target.load(&committer).await? else { return Ok(()) };
        let is_converted = |fill: &Fill| matches!(fill, Fill::Converted { .. });
        if !table.fills().is_some_and(|fills| fills.values().any(is_converted)) {
            return Ok(());
        }
        let files = self.old_files(&mut committer, &table).await?;
        let deleted = &committer.cache.deletes.positions;
        let inputs: Vec<Input> = files.into_iter().map(|file| Input::new(file, deleted)).collect();
        drop(committer);

        let searches = inputs.iter().map(|input| self.find_misfits(&table, input));
        let found: Vec<_> = concurrently(searches, CONCURRENT_FILES).try_collect().await?;
        let mut misfits: BTreeMap<i32, _> = found.into_iter().flatten().map(|pair| (pair.0.id, pair)).collect();

        let committer = self.target.committer.lock().await;
        let Some(table) = self.target.load(&committer).await? else { return Ok(()) };
        let Some(mut rebuild) = table.rebuild().cloned() else { return Ok(()) };
        // An earlier run may have added some.
        for id in unconverted::stored(&table)?.keys() {
            if let Some(Fill::Converted { from }) = rebuild.fills.get(id) {
                misfits.remove(from);
            }
        }
        if misfits.is_empty() {
            return Ok(());
        }

        let mut additions = Additions::new(&table, (**table.metadata().current_schema()).clone())?;
        for (former, field) in misfits.into_values() {
            rebuild.fills.insert(additions.add(&table, former, field)?, Fill::Converted { from: former.id });
        }
        let edit = additions.store(table.edit())?;
        ddl::apply(&*committer.catalog, &table, rebuild.change_fields(additions.schema, edit)?).await?;
        Ok(())
    }

    /// The former fields in which a file has a value that cannot be converted, each with its present field.
    async fn find_misfits<'a>(
        &self,
        table: &'a Table,
        input: &Input,
    ) -> Result<Vec<(&'a NestedField, &'a NestedField)>> {
        let _memory = COPYING.take(memory_to_copy([input])).await;
        let file = input.file.sized_path();
        let in_file = field_ids(table.io(), file).await?;
        let mut misfits = Vec::new();
        for field in self.fields.iter().filter_map(|id| table.metadata().current_schema().field_by_id(*id)) {
            if let Some(former) = fills::former_in_file(table, field, &in_file)?
                && unconverted::has_misfit(table, file, &input.kept_rows(), former, field).await?
            {
                misfits.push((former, &**field));
            }
        }
        Ok(misfits)
    }
}

pub fn mixed_file(table: &Table) -> Error {
    let message = "a column needs a new field, and another engine has mixed the rows of its source tables in its files";
    let fix = format!("drop the table, and let `pipeline resnapshot FILE {}` fill it again", table.id);
    Error::new(Code::SchemaChange, message).with_fix(fix).of_table(&table.id)
}
