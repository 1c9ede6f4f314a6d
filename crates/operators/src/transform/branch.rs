//! A transform with a name. It makes a table of its own out of one or several others, and keeps no state.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::Array;
use pipeline_api::{
    Change, ChangeBatch, ChangeMode, Changes, Column, ColumnType, Options, Place, Problem, Result, RowError, Selector,
    TableId, special,
};
use pipeline_expressions::{Compiled, Dialect, Item, Scope, Sql, SqlError, Syntax, parse_projection};

use super::apply::Transformed;
use super::compiled::Transform;
use super::element_keys::ElementKeys;
use super::input::TransformInput;
use super::rule::{Rule, canonical_items};
use super::unnested::Unnested;
use crate::failure::{Failure, missing_old_row};

pub struct BranchRule {
    pub name: TableId,
    pub name_place: Place,
    pub tables: Selector,
    /// That of `source-table`.
    pub place: Place,
    pub unnest: Option<Unnest>,
    pub rule: Rule,
}

/// One item: an array, and the name of the column that has its elements.
pub struct Unnest(Sql<Vec<Item>>);

impl Unnest {
    pub(super) fn read(options: &mut Options, dialect: &Dialect) -> Option<Self> {
        let parse = |text: &str| match parse_projection(text)? {
            items if matches!(&items[..], [Item::Named(name, array)] if array.as_column() != Some(name)) => Ok(items),
            _ => Err(SqlError::new("there is not one array with a new name", "write it as `items AS item`")),
        };
        dialect.read(options, "unnest", parse).map(Self)
    }

    fn parts(&self) -> Option<(&String, &Syntax)> {
        if let Some(Item::Named(name, array)) = self.0.value.first() { Some((name, array)) } else { None }
    }

    /// Returns the array, and the column that it adds.
    fn compile(&self, input: &TransformInput, problems: &mut Vec<Problem>) -> Option<(Compiled, Column)> {
        let (name, syntax) = self.parts()?;
        let array = self.0.report(Scope::new(input.zone, &input.schema.columns).compile(syntax), problems)?;
        let error = match &array.ty {
            _ if input.schema.position(name).is_some() => {
                SqlError::new("there is a column already named", "choose another name").about(name)
            }
            ColumnType::Array(element) => {
                let id = Column::id_by_name(Column::FIRST_DERIVED_ID, name, &input.schema.columns);
                let column = Column::new(id, name, (**element).clone(), true);
                return Some((array, column));
            }
            other => {
                let fix = "declare it as an ARRAY; for a map, unnest MAP_ENTRIES(map)";
                SqlError::new(format!("an array is needed, and {other} is given:"), fix).about(syntax)
            }
        };
        problems.push(self.0.problem(&error));
        None
    }
}

impl BranchRule {
    /// Messages call it this.
    pub fn title(&self) -> String {
        format!("transform {}", self.name)
    }

    /// Whether it may read several tables. This goes by the file alone, so it stays as tables come and go.
    pub fn is_union(&self) -> bool {
        !matches!(self.tables.patterns(), [only] if only.is_literal())
    }

    /// Whether one key of an input may be in several of its rows.
    pub fn drops_key(&self) -> bool {
        self.is_union() || self.unnest.is_some()
    }

    /// See [`Rule::recipe`].
    pub fn recipe(&self) -> String {
        let tables = Vec::from_iter(self.tables.patterns().iter().map(|pattern| pattern.text.to_lowercase())).join(",");
        let unnest = self.unnest.as_ref().map(|unnest| canonical_items(&unnest.0.value)).unwrap_or_default();
        format!("branch {tables};{unnest};{}", self.rule.recipe())
    }

    /// Compiles it for one of its inputs. Returns `None` if one of the problems that it adds is an error.
    pub fn compile(&self, input: TransformInput, problems: &mut Vec<Problem>) -> Option<BranchInput> {
        let mut schema = (**input.schema).clone();
        let mut array = None;
        if let Some(unnest) = &self.unnest {
            let (compiled, column) = unnest.compile(&input, problems)?;
            schema.columns.push(column);
            array = Some(compiled);
        }
        let mut change_mode = input.change_mode;
        let needs_old_rows = self.drops_key() && change_mode != ChangeMode::Appends;
        if self.drops_key() {
            schema.key.clear();
            change_mode = if needs_old_rows { ChangeMode::Changes } else { ChangeMode::Appends };
        }
        let schema = &Arc::new(schema);
        let transform = Transform::compile(&self.rule, &TransformInput { schema, change_mode, ..input }, problems)?;
        Some(BranchInput { transform, array, needs_old_rows })
    }
}

/// A named transform, compiled for one of its inputs.
#[derive(Debug)]
pub struct BranchInput {
    pub transform: Transform,
    array: Option<Compiled>,
    /// It takes rows out by their values, since it has no use for the input's key.
    pub needs_old_rows: bool,
}

/// Some changes of an input, and what the transform has made of them.
pub struct Piece {
    /// The changes as the transform has read them, with a row for each element.
    pub input: ChangeBatch,
    /// For each of those, the index of the change in the whole batch that it came from.
    pub origins: Vec<u32>,
    pub transformed: Transformed,
}

impl BranchInput {
    /// See [`Compiled::may_read_zone`].
    pub fn may_read_zone(&self) -> bool {
        self.transform.may_read_zone() || self.array.as_ref().is_some_and(Compiled::may_read_zone)
    }

    /// `time_column` is the name of the output column that has the event time.
    pub fn apply(
        &self,
        batch: &ChangeBatch,
        time_column: Option<&str>,
        failures: &mut Vec<Failure>,
        mut visit: impl FnMut(Piece) -> Result<()>,
    ) -> Result<()> {
        let time_column = time_column.and_then(|name| self.transform.output.position(name));
        let mut element_keys = ElementKeys::default();
        let mut emit = |input: ChangeBatch, origins: Vec<u32>| {
            let transformed = self.transform.apply_traced(&input, time_column)?;
            let mut piece = Piece { input, origins, transformed };
            if self.array.is_some() {
                element_keys.remove_repeats(&mut piece)?;
            }
            visit(piece)
        };
        let mut changes = Vec::new();
        for (index, change) in (0..).zip(batch.iter()) {
            if change.unknown_columns != 0 {
                // A later change of its key has the whole row.
            } else if !self.needs_old_rows || !change.lacks_old_row() {
                changes.push((index, change));
            } else if !change.precedes_read {
                failures.push(hidden_failure(batch, change, missing_old_row(change.key_row())));
            }
        }

        let schema = &self.transform.input;
        let Some(array) = &self.array else {
            let mut input = ChangeBatch::gather(schema, &batch.rows, changes.iter().map(|(_, change)| *change))?;
            if matches!(batch.changes, Changes::Read { .. }) {
                input.changes = batch.changes.clone();
            }
            return emit(input, changes.into_iter().map(|(index, _)| index).collect());
        };

        let evaluated = array.evaluate(&batch.rows)?;
        let (lists, server_texts) = special::array_parts(&evaluated.values);
        let error_in = |row: usize| match evaluated.failures.binary_search_by_key(&row, |(failed, _)| *failed) {
            Ok(found) => Some(evaluated.failures[found].1),
            Err(_) => server_texts.is_valid(row).then_some("the array has several dimensions, or does not start at 1"),
        };
        let elements_of = |row: usize| -> Range<u32> {
            let is_list = evaluated.values.is_valid(row);
            if is_list { lists.value_offsets()[row] as u32..lists.value_offsets()[row + 1] as u32 } else { 0..0 }
        };

        let mut piece = Unnested::new(&self.transform, batch, lists.values());
        for (origin, change) in changes {
            // An old row that fails did so when it was new, and gave no rows.
            for (row, is_new) in [(change.old, false), (change.new, true)] {
                let Some(row) = row else { continue };
                if let Some(cause) = error_in(row as usize).filter(|_| is_new) {
                    let name = schema.columns.last().map_or("", |column| &column.name);
                    failures.push(hidden_failure(batch, change, RowError::new(row as usize, name, cause)));
                }
                for element in elements_of(row as usize) {
                    piece.push(origin, change, row, element, is_new);
                    if piece.is_full() {
                        piece.finish(&mut emit)?;
                    }
                }
            }
        }
        piece.finish(&mut emit)
    }
}

/// The input's row may have columns that the transform hides.
fn hidden_failure(batch: &ChangeBatch, change: Change, error: RowError) -> Failure {
    let mut failure = Failure::new(batch, change, error);
    failure.forget_row_and_key();
    failure
}
