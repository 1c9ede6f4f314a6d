//! Compiles a rule for a table's columns as they are now.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pipeline_api::{ChangeMode, Column, Problem, TableSchema, Warning, did_you_mean};
use pipeline_expressions::{Compiled, Item, SqlError, Scope, Syntax, Zone};
use serde::{Deserialize, Serialize};

use super::metadata::{self, Extra};
use super::{Key, Rule, Transform};

/// What a rule's names meant when it last ran, so that it follows a column through a rename. Checkpoints store it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    /// The columns that it reads, each under the name that the rule has for it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub read: Vec<Column>,
    /// By id, the columns that an item has replaced, with that item's name. A `*` never passes these on.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub masked: BTreeMap<u32, String>,
}

pub struct Input<'a> {
    pub schema: &'a Arc<TableSchema>,
    pub change_mode: ChangeMode,
    pub zone: Zone,
    /// For a join's rows: each column's table and its name there.
    pub qualified: &'a [(String, String)],
    pub listed_metadata: &'a [String],
    pub database: Option<String>,
    pub memory: Memory,
    /// The table's columns at another time. One that the rule names and the table lacks reads as NULL.
    pub spare: &'a [Column],
    /// `spare` has just been read. A column that the rule has read, and that has gone, then comes back if `spare` has it.
    pub is_spare_current: bool,
    pub feeds_operator: bool,
}

struct Compiler<'a> {
    rule: &'a Rule,
    input: &'a Input<'a>,
    problems: &'a mut Vec<Problem>,
    scope: Scope,
    extras: Vec<Extra>,
    memory: Memory,
    withheld: Vec<String>,
}

struct Output {
    name: String,
    compiled: Compiled,
    /// It is a column of the table under its own name, and keeps that column's id.
    is_carried: bool,
}

impl Transform {
    /// `None` if one of the problems that it adds is an error.
    pub fn compile(rule: &Rule, input: &Input, problems: &mut Vec<Problem>) -> Option<Self> {
        let known = problems.len();
        let mut compiler = Compiler {
            rule,
            input,
            problems,
            scope: Scope::new(input.zone, &[]),
            extras: Vec::new(),
            memory: Memory::default(),
            withheld: Vec::new(),
        };
        compiler.fill_scope();
        let transform = compiler.compile();
        for problem in &mut problems[known..] {
            problem.table = Some(input.schema.id.clone());
        }
        transform.filter(|_| !rule.is_broken && !problems[known..].iter().any(Problem::is_error))
    }
}

impl Compiler<'_> {
    fn fill_scope(&mut self) {
        let Input { schema, qualified, memory, .. } = self.input;
        for (index, column) in schema.columns.iter().enumerate() {
            let Some((table, name)) = qualified.get(index) else {
                self.scope.add(None, column);
                continue;
            };
            self.scope.add(Some(table), &Column { name: name.clone(), ..column.clone() });
            if *name != column.name {
                self.scope.alias(&column.name, index);
            }
        }
        for name in self.rule.names() {
            let known = memory.read.iter().find(|read| read.name == name);
            let renamed = || schema.columns.iter().position(|column| Some(column.id) == known.map(|known| known.id));
            if let Some(index) = schema.position(&name).or_else(renamed) {
                let column = &schema.columns[index];
                if column.name != name {
                    let problem = Problem::warning(
                        Warning::MissingColumn,
                        format!("column {name} is now named {}, and is still read", column.name),
                    );
                    self.problems.push(
                        problem
                            .at(self.rule.places[2])
                            .about(&name)
                            .fix("leave it, and acknowledge this; with its new name, the rule needs a new copy"),
                    );
                    self.scope.alias(&name, index);
                }
                self.memory.read.push(Column { name, ..column.clone() });
            } else if let Some(extra) = self.extra(&name, known.is_none() || self.input.is_spare_current) {
                self.scope.add(None, &extra.column(&name));
                self.extras.push(extra);
            }
        }
    }

    fn extra(&self, name: &str, may_be_absent: bool) -> Option<Extra> {
        let Input { schema, listed_metadata, database, spare, .. } = self.input;
        if metadata::RESERVED.contains(&name) || listed_metadata.iter().any(|listed| listed == name) {
            return Extra::named(name, &schema.id, database.as_ref());
        }
        spare.iter().find(|column| column.name == name && may_be_absent).map(|column| Extra::Absent(column.ty.clone()))
    }

    fn compile(&mut self) -> Option<Transform> {
        let outputs = self.project();
        let filter = self.filter();
        let outputs = outputs?;
        let filter = filter?;
        let input = self.input.schema;
        let key = self.key(&outputs)?;
        self.check_partition_keys(&outputs);

        let is_unstable = |part: &Compiled| {
            part.is_volatile || part.inputs.iter().any(|&read| self.extra_at(read).is_some_and(Extra::is_unstable))
        };
        let reads_key_alone =
            |part: &Compiled| part.inputs.iter().all(|read| input.key.contains(read) || self.extra_at(*read).is_some());
        let carried: BTreeSet<usize> = key.iter().filter_map(|&index| outputs[index].compiled.as_input()).collect();
        let holds_source_key =
            input.key.iter().all(|index| carried.contains(index)) && input.key.is_empty() == key.is_empty();
        let key_kind = match key.iter().map(|&index| &outputs[index].compiled) {
            _ if holds_source_key && key.len() == input.key.len() => Key::Same,
            mut parts => {
                if parts.all(reads_key_alone) {
                    Key::Derived
                } else {
                    Key::Other
                }
            }
        };
        let is_filter_by_key = filter.as_ref().is_none_or(reads_key_alone);
        let may_repeat_key = self.rule.is_soft_delete || !holds_source_key || filter.as_ref().is_some_and(is_unstable);
        let unstable: Vec<usize> = (0..outputs.len()).filter(|&index| is_unstable(&outputs[index].compiled)).collect();
        if let Some(&index) = unstable
            .iter()
            .find(|index| (key.is_empty() || key.contains(index)) && self.input.change_mode != ChangeMode::Appends)
        {
            let name = &outputs[index].name;
            let message = format!(
                "column {name} identifies a row, and differs in each change, so an update or a delete cannot find its row"
            );
            let problem = Problem::warning(Warning::UnstableRows, message).about(name).at(self.rule.places[2]);
            self.problems.push(
                problem.fix("set `primary-keys` to columns that stay, or acknowledge this if rows are only inserted"),
            );
        }
        let has_unstable_key = key.iter().any(|index| unstable.contains(index));
        let needs = [
            (self.rule.is_soft_delete, "soft delete"),
            (key_kind == Key::Other, "a key from other columns"),
            (!is_filter_by_key, "a filter on other columns than the key"),
        ];
        Some(Transform {
            input: input.clone(),
            change_mode: if may_repeat_key && !key.is_empty() { ChangeMode::Upserts } else { self.input.change_mode },
            retracts_by_value: key.is_empty() || self.input.feeds_operator,
            output: Arc::new(self.schema(&outputs, key, key_kind)),
            memory: std::mem::take(&mut self.memory),
            needs_old_rows: needs.into_iter().find_map(|(holds, reason)| holds.then_some(reason)),
            unstable,
            is_soft_delete: self.rule.is_soft_delete,
            withheld: std::mem::take(&mut self.withheld),
            inputs: self.scope.arrow(),
            extras: std::mem::take(&mut self.extras),
            clock: self.scope.clock.clone(),
            columns: outputs.into_iter().map(|output| output.compiled).collect(),
            filter: self.rule.filter.as_ref().map(|sql| sql.key).zip(filter),
            is_filter_by_key,
            key: key_kind,
            has_unstable_key,
        })
    }

    fn extra_at(&self, input: usize) -> Option<&Extra> {
        self.extras.get(input.checked_sub(self.input.schema.columns.len())?)
    }

    /// Explains a metadata column that is not listed.
    fn explain(syntax: &Syntax, scope: &Scope, mistake: SqlError) -> SqlError {
        let is_known = |name: &String| scope.inputs().iter().any(|column| column.name == *name);
        match syntax.names().into_iter().find(|name| metadata::LISTED.contains(&name.as_str()) && !is_known(name)) {
            Some(name) => {
                SqlError::new("unknown column", format!("add `metadata.list: {name}` to a database source")).about(name)
            }
            None => mistake,
        }
    }

    /// A repeated name replaces the earlier column in its place.
    fn project(&mut self) -> Option<Vec<Output>> {
        let mut outputs = Vec::<Output>::new();
        let mut is_whole = true;
        let mut put = |output: Output| match outputs.iter_mut().find(|earlier| earlier.name == output.name) {
            Some(earlier) => *earlier = output,
            None => outputs.push(output),
        };
        for item in self.rule.items() {
            let (Item::Named(name, syntax), Some(sql)) = (item, &self.rule.projection) else {
                self.star().into_iter().for_each(&mut put);
                continue;
            };
            let compiled = match syntax.as_column() == Some(name) {
                false if metadata::RESERVED.contains(&name.as_str()) => {
                    Err(SqlError::new("a metadata column has the name", "choose another").about(name))
                }
                _ => self.scope.compile(syntax).map_err(|mistake| Self::explain(syntax, &self.scope, mistake)),
            };
            match sql.report(compiled, self.problems) {
                Some(compiled) => {
                    put(Output { is_carried: syntax.as_column() == Some(name), name: name.clone(), compiled })
                }
                None => is_whole = false,
            }
        }
        is_whole.then_some(outputs)
    }

    /// The table's columns, with each that an item replaces already replaced, whichever of the two comes first.
    fn star(&mut self) -> Vec<Output> {
        let Input { schema, memory, spare, .. } = self.input;
        let named: BTreeMap<&String, &Syntax> = self.rule.named().collect();
        let is_behind = self.extras.iter().any(|extra| matches!(extra, Extra::Absent(_)));
        let is_mask = |name: &String| named.get(name).is_some_and(|syntax| syntax.as_column() != Some(name));
        let has_masks = memory.masked.values().any(is_mask)
            || schema.columns.iter().chain(*spare).any(|column| is_mask(&column.name));
        let mut outputs = Vec::new();
        for (index, column) in schema.columns.iter().enumerate() {
            let former = memory.masked.get(&column.id).filter(|name| named.contains_key(name));
            if let Some((name, syntax)) = named.get_key_value(former.unwrap_or(&column.name)) {
                let is_carried = syntax.as_column() == Some(name);
                self.memory.masked.insert(column.id, (*name).clone());
                outputs.extend(self.scope.compile(syntax).map(|compiled| Output {
                    name: (*name).clone(),
                    compiled,
                    is_carried,
                }));
            } else if column.is_untraced && has_masks {
                self.withheld.push(column.name.clone());
            } else if !is_behind || spare.iter().any(|now| now.name == column.name) {
                // While the log is behind the file, a column that is gone by now may be one that the file masks by its new name.
                if let Some(name) = named.keys().find(|name| name.to_lowercase() == column.name.to_lowercase()) {
                    let message =
                        format!("`{name}` does not replace column `{}`, which passes on as it is", column.name);
                    let fix =
                        "write it in the column's letter case; or, to deliver both, acknowledge `unmasked-column`";
                    let problem =
                        Problem::warning(Warning::UnmaskedColumn, message).at(self.rule.places[2]).about(*name);
                    let must_be_acknowledged = named[*name].as_column() != Some(&column.name);
                    self.problems.push(Problem { must_be_acknowledged, ..problem.fix(fix) });
                }
                outputs.push(Output { name: column.name.clone(), compiled: self.scope.input(index), is_carried: true });
            }
        }
        outputs
    }

    /// It reads projected names first. It runs before the projection, and so can keep a bad row from it.
    fn filter(&mut self) -> Option<Option<Compiled>> {
        let Some(sql) = &self.rule.filter else { return Some(None) };
        let mut scope = self.scope.clone();
        for (name, syntax) in self.rule.named() {
            // A faulty item has been reported, and any type will do for it here.
            let is_sound = self.scope.compile(syntax).is_ok();
            scope.define(name, &if is_sound { syntax.clone() } else { Syntax::null() });
        }
        let compiled =
            scope.compile_condition(&sql.value).map_err(|mistake| Self::explain(&sql.value, &scope, mistake));
        sql.report(compiled, self.problems).map(Some)
    }

    fn key(&mut self, outputs: &[Output]) -> Option<Vec<usize>> {
        let position = |name: &str| outputs.iter().position(|output| output.name == name);
        let mut found = |index: Option<usize>, problem: &dyn Fn() -> Problem| {
            self.problems.extend(index.is_none().then(problem));
            index
        };
        let [keys_place, _, place] = self.rule.places;
        let key: Vec<Option<usize>> = match &self.rule.keys {
            Some(names) => (names.iter())
                .map(|name| found(position(name), &|| unknown_column(name, "primary-keys", outputs).at(keys_place)))
                .collect(),
            None => (self.input.schema.key.iter().zip(self.input.schema.key_columns()))
                .map(|(&input, column)| {
                    let name = self.memory.masked.get(&column.id).unwrap_or(&column.name);
                    let renamed = || outputs.iter().position(|output| output.compiled.as_input() == Some(input));
                    let problem = Problem::error(format!("the projection leaves out key column `{name}`")).at(place);
                    found(position(name).or_else(renamed), &|| {
                        problem.clone().fix("add it, or name another key with `primary-keys`")
                    })
                })
                .collect(),
        };
        let mut seen = BTreeSet::new();
        key.into_iter().filter(|index| index.is_none_or(|index| seen.insert(index))).collect()
    }

    fn check_partition_keys(&mut self, outputs: &[Output]) {
        let is_output = |name: &str| outputs.iter().any(|output| output.name == name);
        for term in self.rule.partition_keys.iter().filter(|term| !is_output(term)) {
            let name = term
                .strip_suffix(')')
                .and_then(|call| call.split_once('('))
                .map_or(term.as_str(), |(_, column)| column.trim());
            if !is_output(name) {
                self.problems.push(unknown_column(name, "partition-keys", outputs).at(self.rule.places[1]));
            }
        }
    }

    fn schema(&self, outputs: &[Output], key: Vec<usize>, key_kind: Key) -> TableSchema {
        let mut columns = Vec::<Column>::new();
        for (index, Output { name, compiled, is_carried }) in outputs.iter().enumerate() {
            let carried =
                compiled.as_input().filter(|_| *is_carried).and_then(|input| self.input.schema.columns.get(input));
            let free = carried.map(|column| column.id).filter(|id| columns.iter().all(|earlier| earlier.id != *id));
            let id = free.unwrap_or_else(|| Column::id_by_name(Column::FIRST_DERIVED_ID, name, &columns));
            let nullable = compiled.nullable && (key_kind == Key::Same || !key.contains(&index));
            columns.push(
                Column::new(id, name, compiled.ty.clone(), nullable).with_comparison(compiled.comparison.as_ref()),
            );
        }
        TableSchema { id: self.input.schema.id.clone(), columns, key }
    }
}

fn unknown_column(name: &str, option: &str, outputs: &[Output]) -> Problem {
    let fix = did_you_mean(name, outputs.iter().map(|output| &output.name));
    Problem::error(format!("`{name}` in `{option}` is not a column of the projection")).about(name).fix(fix)
}
