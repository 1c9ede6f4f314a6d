//! A join's `on`, which two rows with equal keys must also meet.

use std::collections::BTreeSet;

use arrow_array::cast::AsArray;
use pipeline_api::{Column, ColumnType, Problem, Result};
use pipeline_expressions::{Comparison, Scope, Sql, SqlError, Syntax, Zone};
use pipeline_state::bytes::Cursor;

use super::tables::JoinedTables;
use super::{LEFT, RIGHT};
use crate::cell;
use crate::operator::{Formulas, Results};

#[derive(Debug, Clone)]
pub struct Condition {
    pub formulas: Formulas,
    /// The same condition, if it can be tested on cells, which is many times as fast. A stored value then counts as it is,
    /// even if its column has since become too narrow for it.
    comparisons: Option<Vec<Comparison>>,
    /// For each side, the columns that it reads.
    columns: [Vec<Column>; 2],
    /// The indexes of those in their tables.
    pub indexes: [BTreeSet<usize>; 2],
}

impl Condition {
    pub fn compile(sql: &Sql<Syntax>, tables: &JoinedTables, zone: Zone, problems: &mut Vec<Problem>) -> Option<Self> {
        let all = tables.schemas.map(|table| BTreeSet::from_iter(0..table.columns.len()));
        let wide = sql.report(scope_of(tables, &all, zone).compile_condition(&sql.value), problems)?;
        if wide.is_volatile {
            let error =
                SqlError::new("two rows must always match or never, and this may change:", "read only the rows");
            problems.push(sql.problem(&error.about(&sql.value)));
            return None;
        }

        let left_count = all[LEFT].len();
        let left = wide.inputs.range(..left_count).copied().collect();
        let indexes: [BTreeSet<usize>; 2] = [left, wide.inputs.range(left_count..).map(|at| at - left_count).collect()];
        let scope = scope_of(tables, &indexes, zone);
        let narrow = scope.compile_condition(&sql.value).map_err(|error| problems.push(sql.problem(&error))).ok()?;
        let (left, right) = scope.inputs().split_at(indexes[LEFT].len());
        let comparisons = narrow.as_comparisons().filter(|_| scope.inputs().iter().all(compares_as_its_cells));
        let formulas = Formulas::new(&scope, vec![narrow]);
        Some(Self { formulas, comparisons, columns: [left.to_vec(), right.to_vec()], indexes })
    }

    /// Tells which stored rows of the other side match one of `side`. A pair for which the condition fails does not match,
    /// and is reported if there are `results` to report it to.
    pub fn test<'a>(
        &self,
        side: usize,
        own: &[u8],
        others: impl ExactSizeIterator<Item = &'a [u8]>,
        results: Option<&mut Results>,
    ) -> Result<Vec<bool>> {
        let rows = others.len();
        let mut cells = Vec::with_capacity(rows * 64);
        for other in others {
            let (left, right) = if side == LEFT { (own, other) } else { (other, own) };
            cell::put_row_cells(left, &self.columns[LEFT], &mut cells);
            cell::put_row_cells(right, &self.columns[RIGHT], &mut cells);
        }
        if rows == 0 {
            return Ok(Vec::new());
        }
        if let Some(comparisons) = &self.comparisons {
            return Ok(self.compare_cells(comparisons, &cells, rows));
        }
        let Some(evaluated) = self.formulas.evaluate(&cells, rows)?.pop() else { return Ok(Vec::new()) };
        if let Some(results) = results {
            evaluated.failures.iter().for_each(|(_, cause)| results.fail("on", cause));
        }
        Ok(evaluated.values.as_boolean().iter().map(|holds| holds == Some(true)).collect())
    }

    fn compare_cells(&self, comparisons: &[Comparison], cells: &[u8], rows: usize) -> Vec<bool> {
        let mut cells = Cursor::new(cells);
        let mut pair = vec![&[][..]; self.columns[LEFT].len() + self.columns[RIGHT].len()];
        let mut next_pair_matches = || {
            pair.fill_with(|| cell::next(&mut cells));
            comparisons.iter().all(|Comparison { inputs, orders }| {
                let [first, second] = inputs.map(|input| pair[input]);
                first != [cell::NULL] && second != [cell::NULL] && orders.contains(&first.cmp(second))
            })
        };
        (0..rows).map(|_| next_pair_matches()).collect()
    }
}

fn compares_as_its_cells(column: &Column) -> bool {
    use ColumnType::{Date, Decimal, Time, Timestamp, TimestampTz};
    column.ty.is_integer() || matches!(column.ty, Date | Decimal { .. } | Time | Timestamp | TimestampTz)
}

/// A scope with these columns of each side, by the names that the block's projection has for them.
fn scope_of(tables: &JoinedTables, indexes: &[BTreeSet<usize>; 2], zone: Zone) -> Scope {
    let mut scope = Scope::new(zone, &[]);
    for side in [LEFT, RIGHT] {
        for column in indexes[side].iter().map(|&index| &tables.schemas[side].columns[index]) {
            scope.add(Some(tables.names()[side]), column);
            let result_name = tables.result_name(side, column);
            if result_name != column.name {
                scope.alias(&result_name, scope.inputs().len() - 1);
            }
        }
    }
    scope
}
