//! A table as one sink has it. That differs from the source's once the sink's policy has skipped or softened a change.

use std::sync::Arc;

use pipeline_api::{ChangeBatch, Code, Column, ColumnType, Error, LogicalType, Result, TableSchema};
use serde::{Deserialize, Serialize};

use super::convert::{Casts, Converted, convert};
use crate::config::{Behavior, Policy, SchemaChangeAction, SchemaChangeKind};

/// Ids from here on are for columns that only a sink has.
const FIRST_SINK_ONLY_ID: u32 = 1 << 31;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SinkSchema {
    pub output: Arc<TableSchema>,
    /// For each output column, the id of the source column that fills it. A leftover column has none.
    #[serde(rename = "feeds")]
    source_ids: Vec<Option<u32>>,
}

/// How one sink takes schema changes.
pub(super) struct Evolution<'a> {
    pub policy: &'a Policy,
    pub can_retype: &'a dyn Fn(&ColumnType, &ColumnType) -> bool,
}

/// A table that is routed to a sink's table.
pub(super) struct HintOrigin<'a> {
    /// The table after its transform.
    pub transformed: &'a TableSchema,
    /// The table as the source has it. A table that an operator makes has none.
    pub source: Option<&'a TableSchema>,
}

impl SinkSchema {
    pub(super) fn same_as(source: &Arc<TableSchema>) -> Self {
        Self { output: source.clone(), source_ids: source.columns.iter().map(|column| Some(column.id)).collect() }
    }

    /// The sink's schema after the source's table has changed from `old` to `new`.
    pub(super) fn evolve(&self, old: &TableSchema, new: &Arc<TableSchema>, evolution: &Evolution) -> Result<Self> {
        let mut change = SchemaChange {
            old,
            new,
            evolution,
            columns: Vec::new(),
            renamed: Vec::new(),
            next_id: self.output.columns.iter().map(|column| column.id + 1).fold(FIRST_SINK_ONLY_ID, u32::max),
        };
        for (column, source_id) in self.output.columns.iter().zip(&self.source_ids) {
            change.carry_over(column, *source_id)?;
        }
        change.columns.append(&mut change.renamed);
        for column in &new.columns {
            change.add_if_missing(column)?;
        }
        Self::assemble(change.columns, new)
    }

    fn assemble(mut columns: Vec<SinkColumn>, source: &Arc<TableSchema>) -> Result<Self> {
        let mut filled_names = Vec::new();
        for filled in columns.iter().filter(|column| column.source_id.is_some()) {
            let name = &filled.column.name;
            if filled_names.contains(name) {
                let id = &source.id;
                let message = format!(
                    "{id} would have two columns named {name}, since a rename was skipped. Leave `add.column` out too"
                );
                return Err(Error::new(Code::SchemaChange, message).of_table(id));
            }
            filled_names.push(name.clone());
        }
        // A leftover column gives its name up to a column that is filled.
        columns.retain(|other| other.source_id.is_some() || !filled_names.contains(&other.column.name));

        let source_ids: Vec<Option<u32>> = columns.iter().map(|column| column.source_id).collect();
        let columns: Vec<Column> = columns.into_iter().map(|sink_column| sink_column.column).collect();

        // A replaced table may have the same columns in another order.
        let is_same = columns.len() == source.columns.len()
            && columns.iter().all(|column| find_column(source, column.id) == Some(column));
        if is_same {
            return Ok(Self::same_as(source));
        }

        let position_of = |key: &Column| source_ids.iter().position(|id| *id == Some(key.id));
        let key = source.key_columns().filter_map(position_of).collect();
        Ok(Self { output: Arc::new(TableSchema { id: source.id.clone(), columns, key }), source_ids })
    }

    /// The sink's column that has the values of the routed table's column with this id.
    pub(super) fn column_filled_by(&self, source_id: u32) -> Option<&Column> {
        self.source_ids.iter().position(|id| *id == Some(source_id)).map(|index| &self.output.columns[index])
    }

    /// Makes each column nullable that `earlier` lacks by that name or has as nullable, apart from the key.
    pub(super) fn stay_nullable(&mut self, earlier: &TableSchema) {
        let mut output = (*self.output).clone();
        for (index, column) in output.columns.iter_mut().enumerate() {
            let was_required = earlier.position(&column.name).is_some_and(|at| !earlier.columns[at].nullable);
            column.nullable |= !was_required && !self.output.key.contains(&index);
        }
        if output != *self.output {
            self.output = Arc::new(output);
        }
    }

    /// Gives each column the logical type of the source columns that it comes from unchanged, where those agree.
    /// `target` is the table after the routes.
    pub(super) fn take_hints(&mut self, target: &TableSchema, origins: &[HintOrigin]) {
        let mut logical_types = Vec::new();
        for (output, source_id) in self.output.columns.iter().zip(&self.source_ids) {
            let routed = source_id.and_then(|id| find_column(target, id));
            logical_types.push(routed.and_then(|routed| common_logical_type(origins, &routed.name, &output.ty)));
        }
        self.output = self.output.with_logical_types(logical_types);
    }

    /// Gives a batch of the routed table the sink's columns.
    pub fn convert(&self, batch: &ChangeBatch) -> Result<Converted> {
        if Arc::ptr_eq(&self.output, &batch.schema) || self.output == batch.schema {
            return Ok(Converted::unchanged(batch, &self.output));
        }

        let position_of = |id: &Option<u32>| batch.schema.columns.iter().position(|column| Some(column.id) == *id);
        let mut converted = convert(batch, &self.output, self.source_ids.iter().map(position_of), Casts::Exact)?;
        for error in &mut converted.errors {
            error.cause.push_str(", which the sink kept when the column's type changed");
            error.fix =
                Some(format!("`pipeline resnapshot FILE {}` gives the sink the source's columns", batch.schema.id));
        }
        Ok(converted)
    }
}

/// A column of the sink, with the id of the source column that fills it.
struct SinkColumn {
    column: Column,
    source_id: Option<u32>,
}

impl SinkColumn {
    /// A column that stays in the sink although nothing fills it any more.
    fn leftover(column: &Column) -> Self {
        Self { column: Column { nullable: true, is_leftover: true, ..column.clone() }, source_id: None }
    }
}

/// One change of the source's table, while it is being applied to the sink's columns.
struct SchemaChange<'a> {
    old: &'a TableSchema,
    new: &'a TableSchema,
    evolution: &'a Evolution<'a>,
    columns: Vec<SinkColumn>,
    /// The columns that `lenient` adds in place of renames. They follow all the old columns.
    renamed: Vec<SinkColumn>,
    /// The id for the next column that only the sink has.
    next_id: u32,
}

impl SchemaChange<'_> {
    fn behavior(&self) -> Behavior {
        self.evolution.policy.behavior
    }

    fn is_key(&self, column: &Column) -> bool {
        self.new.key_columns().any(|key| key.id == column.id)
    }

    /// Whether the sink's policy applies a change of a column. It is an error if the policy stops the run there.
    fn is_applied(&self, kind: SchemaChangeKind, column: &str, what_happened: &str) -> Result<bool> {
        let table = &self.new.id;
        match self.evolution.policy.action(kind) {
            SchemaChangeAction::Apply => Ok(true),
            SchemaChangeAction::Skip => {
                tracing::debug!("column {column} of {table} {what_happened}, and a sink's policy skips that");
                Ok(false)
            }
            SchemaChangeAction::Stop => {
                let message = format!(
                    "column {column} of {table} {what_happened}, and `schema.change.behavior` is exception. \
                     Choose another behavior to go on"
                );
                Err(Error::new(Code::SchemaChange, message).of_table(table))
            }
        }
    }

    /// Takes a column that the sink has through whatever has happened to its source column.
    fn carry_over(&mut self, current: &Column, source_id: Option<u32>) -> Result<()> {
        let is_lenient = self.behavior() == Behavior::Lenient;
        let Some(before) = source_id.and_then(|id| find_column(self.old, id)) else {
            self.columns.push(SinkColumn::leftover(current));
            return Ok(());
        };
        let Some(after) = find_column(self.new, before.id) else {
            let is_dropped = self.is_applied(SchemaChangeKind::DropColumn, &before.name, "has been dropped")?;
            if !is_dropped || is_lenient {
                self.columns.push(SinkColumn::leftover(current));
            }
            return Ok(());
        };

        let mut column = Column { nullable: after.nullable, ..current.clone() };
        if after.ty != before.ty && self.takes_new_type(current, after)? {
            column.ty = after.ty.clone();
        }

        if after.name != before.name && self.takes_new_name(before, after)? {
            column.name.clone_from(&after.name);
            // A column that identifies rows must keep its old values, so even `lenient` renames it in place.
            let identifies_rows = self.new.key.is_empty() || self.is_key(after);
            if is_lenient && !identifies_rows {
                let column = Column { id: self.next_id, nullable: true, ..column };
                self.next_id += 1;
                self.renamed.push(SinkColumn { column, source_id });
                self.columns.push(SinkColumn::leftover(current));
                return Ok(());
            }
        }
        self.columns.push(SinkColumn { column, source_id });
        Ok(())
    }

    fn takes_new_type(&self, current: &Column, after: &Column) -> Result<bool> {
        if !self.is_applied(SchemaChangeKind::AlterColumnType, &after.name, &format!("has become {}", after.ty))? {
            return Ok(false);
        }
        Ok(self.behavior() != Behavior::TryEvolve || (self.evolution.can_retype)(&current.ty, &after.ty))
    }

    fn takes_new_name(&self, before: &Column, after: &Column) -> Result<bool> {
        self.is_applied(SchemaChangeKind::RenameColumn, &before.name, &format!("has been renamed to {}", after.name))
    }

    /// Adds a column of the new table if the policy takes it. The sink gets a key column whatever the policy says.
    fn add_if_missing(&mut self, column: &Column) -> Result<()> {
        let is_key = self.is_key(column);
        let is_new = find_column(self.old, column.id).is_none();
        let is_wanted = is_new && self.is_applied(SchemaChangeKind::AddColumn, &column.name, "has been added")?;
        let source_id = Some(column.id);
        if (is_wanted || is_key) && !self.columns.iter().any(|other| other.source_id == source_id) {
            let nullable = column.nullable || (self.behavior() == Behavior::Lenient && !is_key);
            self.columns.push(SinkColumn { column: Column { nullable, ..column.clone() }, source_id });
        }
        Ok(())
    }
}

fn find_column(schema: &TableSchema, id: u32) -> Option<&Column> {
    schema.columns.iter().find(|column| column.id == id)
}

/// The logical type that the column `name` has in all origins which have it, if it keeps its type `ty` from each.
fn common_logical_type(origins: &[HintOrigin], name: &str, ty: &ColumnType) -> Option<LogicalType> {
    let mut common: Option<&LogicalType> = None;
    for origin in origins {
        let Some(position) = origin.transformed.position(name) else { continue };
        let source_column = find_column(origin.source?, origin.transformed.columns[position].id)?;
        let logical_type = source_column.hint.0.as_deref()?;
        if source_column.ty != *ty || common.is_some_and(|common| common != logical_type) {
            return None;
        }
        common = Some(logical_type);
    }
    common.cloned()
}

#[cfg(test)]
mod tests {
    use pipeline_api::TableId;

    use super::*;

    fn table(columns: &[(u32, &str, ColumnType)]) -> Arc<TableSchema> {
        let columns = columns.iter().map(|(id, name, ty)| Column::new(*id, name, ty.clone(), false)).collect();
        Arc::new(TableSchema { id: TableId::new(["t"]), columns, key: vec![0] })
    }

    /// Renames `a`, drops `b`, retypes `c` and adds `d`.
    fn evolved(behavior: Behavior) -> Result<String> {
        use ColumnType::{Int32, Text};
        let old = table(&[(1, "id", Int32), (2, "a", Text), (3, "b", Text), (4, "c", Int32)]);
        let new = table(&[(1, "id", Int32), (2, "z", Text), (4, "c", Text), (5, "d", Int32)]);
        let schema = SinkSchema::same_as(&old).evolve(
            &old,
            &new,
            &Evolution { policy: &Policy::new(behavior), can_retype: &|_, _| false },
        )?;
        let describe = |(column, source_id): (&Column, &Option<u32>)| {
            format!("{} {}<{}", column.name, column.ty, source_id.unwrap_or(0))
        };
        Ok(schema.output.columns.iter().zip(&schema.source_ids).map(describe).collect::<Vec<_>>().join(", "))
    }

    #[test]
    fn each_behavior_gives_its_own_schema() {
        assert_eq!(evolved(Behavior::Evolve).unwrap(), "id INT<1, z STRING<2, c STRING<4, d INT<5");
        assert_eq!(evolved(Behavior::TryEvolve).unwrap(), "id INT<1, z STRING<2, c INT<4, d INT<5");
        assert_eq!(
            evolved(Behavior::Lenient).unwrap(),
            "id INT<1, a STRING<0, b STRING<0, c STRING<4, z STRING<2, d INT<5"
        );
        assert_eq!(evolved(Behavior::Ignore).unwrap(), "id INT<1, a STRING<2, b STRING<0, c INT<4");
        assert!(evolved(Behavior::Exception).unwrap_err().to_string().contains("column a of t has been renamed to z"));
    }
}
