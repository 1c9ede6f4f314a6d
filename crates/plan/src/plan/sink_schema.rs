//! A table as one sink has it. That differs from the source's once the sink's policy has skipped or softened a change.

use std::sync::Arc;

use pipeline_api::{ChangeBatch, Column, ColumnType, Error, Result, RowError, TableSchema};
use serde::{Deserialize, Serialize};

use super::fit::fit;
use super::policy::{Behavior, Kind, Policy, Verdict};

/// Ids from here on are for columns that only a sink has.
const FIRST_OWN_ID: u32 = 1 << 31;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub output: Arc<TableSchema>,
    /// For each output column, the id of the source column that fills it.
    feeds: Vec<Option<u32>>,
}

/// How one sink takes the changes of one table.
pub struct Evolution<'a> {
    pub policy: &'a Policy,
    pub can_retype: &'a dyn Fn(&ColumnType, &ColumnType) -> bool,
}

fn column(schema: &TableSchema, id: u32) -> Option<&Column> {
    schema.columns.iter().find(|column| column.id == id)
}

impl Shape {
    pub fn same_as(source: &Arc<TableSchema>) -> Self {
        Self { output: source.clone(), feeds: source.columns.iter().map(|column| Some(column.id)).collect() }
    }

    /// The shape after the source's table has changed from `old` to `new`.
    pub fn evolve(&self, old: &TableSchema, new: &Arc<TableSchema>, evolution: &Evolution) -> Result<Self> {
        let is_lenient = evolution.policy.behavior == Behavior::Lenient;
        let applies = |kind, column: &str, what: &str| match evolution.policy.verdict(kind) {
            Verdict::Stop => Err(Error::fatal(format!(
                "column {column} of {} {what}, and `schema.change.behavior` is exception. Choose another behavior to go on",
                new.id
            ))),
            verdict => Ok(verdict == Verdict::Apply),
        };
        let mut columns = Vec::new();
        let mut appended = Vec::new();
        let mut own_ids = self.output.columns.iter().map(|column| column.id + 1).fold(FIRST_OWN_ID, u32::max)..;
        for (output, feed) in self.output.columns.iter().zip(&self.feeds) {
            let leftover = (Column { nullable: true, is_leftover: true, ..output.clone() }, None);
            let Some(was) = feed.and_then(|id| column(old, id)) else {
                columns.push(leftover);
                continue;
            };
            let Some(is) = column(new, was.id) else {
                let is_dropped = applies(Kind::DropColumn, &was.name, "has been dropped")? && !is_lenient;
                columns.extend((!is_dropped).then_some(leftover));
                continue;
            };
            let mut output = Column { nullable: is.nullable, ..output.clone() };
            if is.ty != was.ty && applies(Kind::AlterColumnType, &is.name, &format!("has become {}", is.ty))? {
                let is_refused =
                    evolution.policy.behavior == Behavior::TryEvolve && !(evolution.can_retype)(&output.ty, &is.ty);
                output.ty = if is_refused { output.ty } else { is.ty.clone() };
            }
            if is.name != was.name
                && applies(Kind::RenameColumn, &was.name, &format!("has been renamed to {}", is.name))?
            {
                output.name.clone_from(&is.name);
                // A column that identifies rows must keep its old values.
                if is_lenient && !new.key.is_empty() && !new.key_columns().any(|key| key.id == is.id) {
                    appended.push((Column { id: own_ids.next().unwrap_or_default(), nullable: true, ..output }, *feed));
                    columns.push(leftover);
                    continue;
                }
            }
            columns.push((output, *feed));
        }
        columns.append(&mut appended);
        for added in &new.columns {
            let is_key = new.key_columns().any(|key| key.id == added.id);
            let is_wanted = column(old, added.id).is_none() && applies(Kind::AddColumn, &added.name, "has been added")?;
            if (is_wanted || is_key) && !columns.iter().any(|(_, feed)| *feed == Some(added.id)) {
                columns.push((
                    Column { nullable: added.nullable || is_lenient && !is_key, ..added.clone() },
                    Some(added.id),
                ));
            }
        }
        Self::assemble(columns, new)
    }

    fn assemble(mut columns: Vec<(Column, Option<u32>)>, source: &Arc<TableSchema>) -> Result<Self> {
        // A leftover gives its name up to a column that is filled.
        let filled: Vec<String> =
            columns.iter().filter(|(_, feed)| feed.is_some()).map(|(column, _)| column.name.clone()).collect();
        columns.retain(|(column, feed)| feed.is_some() || !filled.contains(&column.name));
        if let Some((_, name)) = filled.iter().enumerate().find(|(index, name)| filled[..*index].contains(name)) {
            let id = &source.id;
            return Err(Error::fatal(format!(
                "{id} would have two columns named {name}, since a rename was skipped. Leave `add.column` out too"
            )));
        }
        let key =
            source.key_columns().filter_map(|key| columns.iter().position(|(_, feed)| *feed == Some(key.id))).collect();
        let (columns, feeds) = columns.into_iter().unzip();
        let shape = Self { output: Arc::new(TableSchema { id: source.id.clone(), columns, key }), feeds };
        // A replaced table may have the same columns in another order.
        let is_same = shape.output.columns.len() == source.columns.len()
            && shape.output.columns.iter().all(|output| column(source, output.id) == Some(output));
        Ok(if is_same { Self::same_as(source) } else { shape })
    }

    /// Gives each column the flavor of the source columns that it comes from unchanged, where those agree. `origins` has
    /// each table that is routed to `target`, after its transform and before it.
    pub fn take_hints(&mut self, target: &TableSchema, origins: &[(&TableSchema, Option<&TableSchema>)]) {
        let flavor = |(output, feed): (&Column, &Option<u32>)| {
            let name = &column(target, (*feed)?)?.name;
            let mut flavors = origins.iter().filter_map(|(lane, source)| {
                let id = lane.columns[lane.position(name)?].id;
                Some(
                    source
                        .and_then(|source| column(source, id))
                        .filter(|found| found.ty == output.ty)
                        .and_then(|found| found.hint.0.clone()),
                )
            });
            let first = flavors.next()??;
            flavors.all(|other| other.as_ref() == Some(&first)).then(|| (*first).clone())
        };
        self.output = self.output.with_logical_types(self.output.columns.iter().zip(&self.feeds).map(flavor).collect());
    }

    /// The batch with the output's columns, and the rows that do not fit them.
    pub fn fit(&self, batch: &ChangeBatch) -> Result<(ChangeBatch, Vec<RowError>)> {
        if Arc::ptr_eq(&self.output, &batch.schema) || self.output == batch.schema {
            return Ok((ChangeBatch { schema: self.output.clone(), ..batch.clone() }, Vec::new()));
        }
        let feeds =
            self.feeds.iter().map(|feed| batch.schema.columns.iter().position(|column| Some(column.id) == *feed));
        let (fitted, mut unfit) = fit(batch, &self.output, feeds, false)?;
        for RowError { cause, fix, .. } in &mut unfit {
            cause.push_str(", which the sink kept when the column's type changed");
            *fix = Some(format!("`pipeline resnapshot FILE {}` gives the sink the source's columns", batch.schema.id));
        }
        Ok((fitted, unfit))
    }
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
        let shape = Shape::same_as(&old).evolve(
            &old,
            &new,
            &Evolution { policy: &Policy::new(behavior), can_retype: &|_, _| false },
        )?;
        let describe =
            |(column, feed): (&Column, &Option<u32>)| format!("{} {}<{}", column.name, column.ty, feed.unwrap_or(0));
        Ok(shape.output.columns.iter().zip(&shape.feeds).map(describe).collect::<Vec<_>>().join(", "))
    }

    #[test]
    fn each_behavior_gives_its_own_shape() {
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
