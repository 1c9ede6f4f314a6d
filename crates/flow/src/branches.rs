//! Takes a table's events on through the named transforms that read it.
//!
//! A transform of one table gets that table's events one for one, so a re-snapshot or a TRUNCATE reaches its sinks as it
//! would the table's own. A union cannot tell its sinks which rows are of one input. It therefore stops at such an event,
//! unless it holds no row of that input, and the engine has all its inputs copied again.

use std::sync::Arc;

use pipeline_api::{
    Change, ChangeBatch, Changes, Code, Error, Event, Op, Recopy, RecopyCause, Result, RowSet, TableId, TableSchema,
};
use pipeline_operators::time::ChangeTime;
use pipeline_operators::transform::Piece;
use pipeline_plan::plan::{BranchNode, Converted, Plan, TablePlan};

use crate::deliver::Audience;
use crate::flow::Flow;

/// The named transforms that read a table, each with its plan.
fn readers<'a>(plan: &'a Plan, id: &'a TableId) -> impl Iterator<Item = (&'a BranchNode, &'a TablePlan)> {
    let nodes = plan.topology.branches.iter().filter(move |node| node.inputs.contains(id));
    nodes.filter_map(|node| Some((node, plan.table_plans.get(&node.name)?)))
}

impl Flow {
    /// `times` has an entry for each change, if those have an event time beside their rows.
    pub(crate) fn feed_branches(&mut self, batch: &ChangeBatch, times: Option<&[ChangeTime]>) -> Result<()> {
        if self.plan.topology.branches.is_empty() || batch.is_empty() {
            return Ok(());
        }
        let plan = self.plan.clone();
        let id = &batch.schema.id;
        for (node, table) in readers(&plan, id) {
            let Some(input) = table.branch.iter().find(|input| input.transform.input.id == *id) else { continue };
            if node.is_union && batch.iter().any(|change| !change.precedes_read) {
                self.unused_inputs.remove(&(node.name.clone(), id.clone()));
            }
            let time_column = table.time_column.map(|index| table.output.columns[index].name.as_str());
            let times = times.filter(|_| table.change_time.is_some());
            let mut failures = Vec::new();
            input.apply(batch, time_column, &mut failures, |piece| self.accept_piece(node, table, piece, times))?;
            self.handle_failures(&node.name, failures)?;
        }
        Ok(())
    }

    fn accept_piece(
        &mut self,
        node: &BranchNode,
        table: &TablePlan,
        piece: Piece,
        times: Option<&[ChangeTime]>,
    ) -> Result<()> {
        let Piece { input, origins, mut transformed } = piece;
        let Converted { mut batch, errors } = table.unite(&transformed.batch)?;
        if let Some(error) = errors.first() {
            let column = error.column.as_deref().unwrap_or_default();
            let message = format!(
                "a value of {} does not fit the type that column {column} has in {}",
                input.schema.id, node.name
            );
            return Err(Error::new(Code::BadValue, message).with_fix("CAST it in the projection").of_table(&node.name));
        }
        if node.is_union {
            batch.changes = Changes::Logged(batch.iter().map(as_logged).collect());
        }
        self.count(&batch);
        transformed.batch = batch;

        let times = times.map(|times| Vec::from_iter(origins.iter().map(|&origin| times[origin as usize])));
        self.pass_on(table, &input, &mut transformed, times.as_deref())?;
        let (batch, failures) = (&transformed.batch, transformed.failures);
        let (Changes::Logged(changes), true) = (&batch.changes, node.is_union || table.output.key.is_empty()) else {
            return self.deliver(batch, Audience::All, failures);
        };
        // Such a table has been reset, so a change that a later read stands for has no row to change.
        self.deliver(&batch.filter(|index| changes[index].precedes_read)?, Audience::NeedsEveryChange, Vec::new())?;
        self.deliver(&batch.filter(|index| !changes[index].precedes_read)?, Audience::All, failures)
    }

    /// Takes any event but changes.
    pub(crate) fn pass_notice_to_branches(&mut self, event: &Event) -> Result<()> {
        let plan = self.plan.clone();
        let id = &event.schema().id;
        for (node, table) in readers(&plan, id) {
            if let Event::Renamed { to, .. } = event {
                self.check_rename(node, table, id, to)?;
            } else if node.is_union {
                self.check_union(node, table, event)?;
            } else if let Some(event) = for_table(event, &table.output) {
                self.accept(&event)?;
            }
        }
        Ok(())
    }

    /// Whether a rule could keep a column of a source's key from the sinks.
    pub(crate) fn may_hide_key(&self, table: &TablePlan) -> bool {
        let passed_key = match &table.transform {
            Some(transform) => transform.input.key.iter().map(|&input| transform.output_of(input)).collect(),
            None => Some(table.output.key.clone()),
        };
        let Some(key): Option<Vec<usize>> = passed_key else { return true };
        let id = &table.output.id;
        // A named transform that has no plan yet may hide anything.
        let is_planned = readers(&self.plan, id).count() == self.plan.topology.streams[id].branches.len();
        !is_planned
            || readers(&self.plan, id).any(|(_, made)| {
                let mut inputs = made.branch.iter().filter(|input| input.transform.input.id == *id);
                let has_readers = readers(&self.plan, &made.output.id).next().is_some();
                has_readers || inputs.any(|input| key.iter().any(|&column| input.transform.output_of(column).is_none()))
            })
    }

    /// Under its new name, a table that no step reads would go to the sinks with the columns that the transform hides.
    fn check_rename(&self, node: &BranchNode, table: &TablePlan, id: &TableId, to: &TableId) -> Result<()> {
        let rule = &self.pipeline.branches[node.index];
        if !rule.tables.matches(to) {
            let message = format!("{id}, which {} reads, has been renamed to {to}", rule.title());
            return Err(Error::new(Code::SchemaChange, message).with_fix("make its `source-table` match both names"));
        }
        self.check_rows_of_input(node, table, id, "renamed")
    }

    fn check_union(&self, node: &BranchNode, table: &TablePlan, event: &Event) -> Result<()> {
        let id = &event.schema().id;
        match event {
            Event::RecopyStarted(Recopy { cause: RecopyCause::Backfill, .. }) => Ok(()),
            Event::RecopyStarted(_) | Event::Reset(_) => self.check_rows_of_input(node, table, id, "copied again"),
            Event::Truncate { .. } => self.check_rows_of_input(node, table, id, "truncated"),
            _ => Ok(()),
        }
    }

    fn check_rows_of_input(
        &self,
        node: &BranchNode,
        table: &TablePlan,
        id: &TableId,
        what_happened: &str,
    ) -> Result<()> {
        if self.unused_inputs.contains(&(node.name.clone(), id.clone())) {
            return Ok(());
        }
        let name = &node.name;
        let error = Error::new(
            Code::SchemaChange,
            format!("{id} is {what_happened}, and {name} cannot tell its rows from the others"),
        );
        let error = error.with_fix(format!("`pipeline resnapshot FILE {name}` copies all its tables again"));
        // A new copy would lose the rows that are kept on purpose, so only the user may ask for one.
        Err(if table.keeps_deleted_rows() { error.of_table(name) } else { error.of_state(name) })
    }
}

/// A sink takes a read for a row of a snapshot of the whole table, which one input of a union is not.
fn as_logged(change: Change) -> Change {
    if change.op == Op::Read { Change { op: Op::Insert, ..change } } else { change }
}

/// The event as it concerns a table that follows the event's own.
fn for_table(event: &Event, schema: &Arc<TableSchema>) -> Option<Event> {
    let schema = schema.clone();
    Some(match event {
        Event::Changes(_)
        | Event::Renamed { .. }
        | Event::RecopyStarted(Recopy { cause: RecopyCause::Backfill, .. }) => return None,
        Event::Truncate { time, position, .. } => Event::Truncate { schema, time: *time, position: *position },
        Event::TruncateSkipped(_) => Event::TruncateSkipped(schema),
        Event::PartitionsDropped { .. } => Event::PartitionsDropped { schema, rows: RowSet::all() },
        Event::Dropped(_) => Event::Dropped(schema),
        Event::RecopyStarted(recopy) if !schema.key.is_empty() => {
            Event::RecopyStarted(Recopy::whole(schema, recopy.cause))
        }
        Event::RecopyStarted(recopy) | Event::Reset(recopy) => Event::Reset(Recopy::whole(schema, recopy.cause)),
        Event::RecopyEnded(_) => Event::RecopyEnded(schema),
    })
}
