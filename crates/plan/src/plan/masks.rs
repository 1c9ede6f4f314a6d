//! Keeps masked values from reaching a sink through another table or another column.
//!
//! **Invariant.** A table has a place in the plan only if it has been screened since it last became another table. One
//! that could show what a rule hides is held back, and the flow drops its events, until the file says what to do with it.
//!
//! **Crashes.** The masks are part of the stored plan, and the source asks for a new plan before the first row of a table
//! that is new or replaced. A crash before the next checkpoint only repeats the screening.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pipeline_api::{Column, Declared, HeldBack, Identities, TableId, TableSchema};
use pipeline_expressions::Item;
use serde::{Deserialize, Serialize};

use super::Plan;
use super::edits::digest;
use crate::config::Pipeline;
use pipeline_operators::transform::{Memory, Rule, TransformRule, is_metadata};

/// What the rules have hidden so far, and the tables that are held back for it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Masks {
    /// An entry outlasts its table, which may come back under another name.
    masked_tables: Vec<MaskedTable>,
    /// What each table consisted of when it was let through. It is empty while no rule hides anything.
    screened: Vec<(TableId, Vec<u64>)>,
    holds: Vec<Hold>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct MaskedTable {
    id: TableId,
    /// The digest of the rule that `hidden_columns` were found with.
    rule: String,
    /// Of every table and partition that has been captured under this id.
    identities: BTreeSet<u64>,
    /// Every name that a column has had while the rule replaced it or computed from it.
    masked_names: BTreeSet<String>,
    /// Every name that a column has had while the projection left it out.
    omitted_names: BTreeSet<String>,
    passed_names: BTreeSet<String>,
    /// By column id, the name that each masked or omitted column had at first.
    hidden_columns: BTreeMap<u32, String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Hold {
    table: TableId,
    /// The columns that would be shown.
    columns: Vec<String>,
    reason: String,
    /// The digest of the rule that the table had when it was first held, or empty if it has none. Only another rule can be the answer to this hold.
    rule: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Treatment {
    Passed,
    Masked,
    Omitted,
}

/// A table of the source, with what the file and the last plan say of it.
struct Candidate<'a> {
    table: &'a TableSchema,
    identities: &'a [u64],
    rule: Option<&'a TransformRule>,
    memory: &'a Memory,
}

fn treatment(rule: &Rule, memory: &Memory, column: &Column) -> Treatment {
    let read_as = memory.read.iter().find(|read| read.id == column.id).map_or(&column.name, |read| &read.name);
    let item_name = memory.masked.get(&column.id).unwrap_or(&column.name);
    let is_replaced = rule.named().any(|(name, _)| name == item_name);
    let has_star = rule.items().iter().any(|item| matches!(item, Item::All));
    if (has_star && !is_replaced) || rule.named().any(|(_, syntax)| syntax.as_column() == Some(read_as)) {
        Treatment::Passed
    } else if is_replaced || rule.named().any(|(_, syntax)| syntax.names().contains(read_as)) {
        Treatment::Masked
    } else {
        Treatment::Omitted
    }
}

impl Candidate<'_> {
    fn treatment(&self, column: &Column) -> Treatment {
        self.rule.map_or(Treatment::Passed, |rule| treatment(&rule.rule, self.memory, column))
    }

    fn passed_columns(&self) -> impl Iterator<Item = &Column> {
        self.table.columns.iter().filter(|column| self.treatment(column) == Treatment::Passed)
    }

    fn rule_digest(&self) -> String {
        let Some(rule) = self.rule else { return String::new() };
        let patterns: Vec<&str> = rule.tables.patterns().iter().map(|pattern| pattern.text.as_str()).collect();
        digest(&format!("{patterns:?};{}", rule.rule.recipe()))
    }

    fn has_own_rule(&self) -> bool {
        self.rule.is_some_and(|rule| rule.tables.names_outright(&self.table.id))
    }

    fn hold(&self, columns: Vec<String>, reason: String) -> Option<Hold> {
        let table = self.table.id.clone();
        let rule = self.rule_digest();
        (!columns.is_empty()).then_some(Hold { table, columns, reason, rule })
    }

    /// Whether its projection passes this column on by name, and not just with a `*`.
    fn names(&self, column: &str) -> bool {
        self.rule.is_some_and(|rule| rule.rule.named().any(|(_, syntax)| syntax.as_column() == Some(column)))
    }
}

struct Screening<'a> {
    pipeline: &'a Pipeline,
    previous: &'a Plan,
    candidates: &'a [Candidate<'a>],
    /// See [`super::PlanInputs::catalog`].
    catalog: &'a [Arc<TableSchema>],
    /// The columns' ids mean nothing here.
    is_inspection: bool,
    masks: Masks,
}

impl Plan {
    /// The masks for the source's tables as they are now. With `is_inspection`, their columns' ids mean nothing here.
    pub fn screen(
        &self,
        pipeline: &Pipeline,
        tables: &[Arc<TableSchema>],
        identities: &Identities,
        catalog: &[Arc<TableSchema>],
        has_run: bool,
        is_inspection: bool,
    ) -> Masks {
        // Where the file declares each table, none can appear by itself.
        if matches!(pipeline.source.declared(), Declared::Tables(_)) {
            return Masks::default();
        }
        let no_memory = Memory::default();
        let mut candidates = Vec::new();
        for table in tables {
            let record = self.records.get(&table.id).filter(|_| !is_inspection);
            candidates.push(Candidate {
                table,
                identities: identities.get(&table.id).map_or(&[], Vec::as_slice),
                rule: pipeline.transforms.iter().find(|rule| rule.tables.matches(&table.id)),
                memory: record.map_or(&no_memory, |record| &record.memory),
            });
        }
        let masks = Masks { masked_tables: self.masks.masked_tables.clone(), ..Masks::default() };
        Screening { pipeline, previous: self, candidates: &candidates, catalog, is_inspection, masks }.run(has_run)
    }
}

impl Screening<'_> {
    fn run(mut self, has_run: bool) -> Masks {
        let (known, strangers): (Vec<_>, Vec<_>) =
            self.candidates.iter().partition(|candidate| !has_run || self.is_known(candidate));
        // The known tables come first, since a stranger is compared with what their rules hide now.
        for candidate in known {
            let hold = self.find_exposed_rename(candidate);
            self.decide(candidate, hold);
        }
        for candidate in strangers {
            let hold = self.find_exposed_rename(candidate).or_else(|| self.find_lookalike(candidate));
            self.decide(candidate, hold);
        }
        if self.masks.masked_tables.is_empty() {
            self.masks.screened.clear();
        }
        self.masks
    }

    fn decide(&mut self, candidate: &Candidate, hold: Option<Hold>) {
        match hold {
            Some(hold) => self.masks.holds.push(hold),
            None => {
                self.masks.screened.push((candidate.table.id.clone(), candidate.identities.to_vec()));
                self.learn(candidate);
            }
        }
    }

    /// Whether the last plan had this very table, and it has taken in no masked table as a partition since.
    fn is_known(&self, candidate: &Candidate) -> bool {
        let id = &candidate.table.id;
        if !self.previous.captured.contains(id) {
            return false;
        }
        let Some((_, earlier)) = self.previous.masks.screened.iter().find(|(screened, _)| screened == id) else {
            return true;
        };
        let is_masked_elsewhere = |identity: &u64| {
            self.masks.masked_tables.iter().any(|masked| masked.id != *id && masked.identities.contains(identity))
        };
        let is_replaced = candidate.identities.first().zip(earlier.first()).is_some_and(|(now, then)| now != then);
        let mut gained = candidate.identities.iter().filter(|identity| !earlier.contains(identity));
        !is_replaced && !gained.any(is_masked_elsewhere)
    }

    /// Notes what the table's rule hides.
    fn learn(&mut self, candidate: &Candidate) {
        let id = &candidate.table.id;
        let tables = &mut self.masks.masked_tables;
        let rule = candidate.rule_digest();
        let hides_nothing = candidate.passed_columns().count() == candidate.table.columns.len();
        let Some(masked) = tables.iter_mut().find(|masked| masked.id == *id) else {
            if !hides_nothing {
                let mut masked = MaskedTable::new(id, rule);
                masked.learn(candidate);
                tables.push(masked);
            }
            return;
        };
        if masked.rule != rule {
            // The file has been edited, and what it now passes on is no secret any more.
            masked.rule = rule;
            masked.hidden_columns.clear();
            for column in candidate.passed_columns() {
                masked.masked_names.remove(&column.name.to_lowercase());
                masked.omitted_names.remove(&column.name.to_lowercase());
            }
        }
        masked.learn(candidate);
        tables.retain(|masked| !masked.masked_names.is_empty() || !masked.omitted_names.is_empty());
    }

    /// A hidden column that has taken a name which the rule reads, and would so be read in that column's place.
    fn find_exposed_rename(&self, candidate: &Candidate) -> Option<Hold> {
        let masked = self.masks.masked_tables.iter().find(|masked| masked.id == candidate.table.id)?;
        if self.is_inspection || masked.rule != candidate.rule_digest() {
            return None;
        }
        candidate.rule?.rule.names().into_iter().find_map(|name| {
            let column = &candidate.table.columns[candidate.table.position(&name)?];
            let former = masked.hidden_columns.get(&column.id)?;
            let is_read_already = candidate.memory.read.iter().any(|read| read.name == name && read.id == column.id);
            if is_read_already || *former == name {
                return None;
            }
            let reason = format!("its hidden column {former} is now named {name}, which its transform reads");
            candidate.hold(vec![name], reason)
        })
    }

    /// The columns that the table would pass on, and that may hold what a rule hides.
    fn find_lookalike(&self, candidate: &Candidate) -> Option<Hold> {
        let earlier = self.previous.masks.holds.iter().find(|hold| hold.table == candidate.table.id);
        // Once it is held, its rule must say what becomes of each of those columns.
        let is_answered = |column: &String| {
            earlier.is_some_and(|hold| hold.rule != candidate.rule_digest()) && candidate.names(column)
        };
        let compared =
            self.masks.masked_tables.iter().filter_map(|masked| self.compare(candidate, masked, earlier.is_some()));
        let mut holds: Vec<Hold> =
            compared.chain(self.compare_with_unseen_tables(candidate, earlier.is_some())).collect();
        for hold in &mut holds {
            hold.columns.retain(|column| !is_answered(column));
        }
        let mut columns: Vec<String> = holds.iter().flat_map(|hold| hold.columns.clone()).collect();
        columns.sort();
        columns.dedup();
        let closest = holds.into_iter().rev().max_by_key(|hold| hold.columns.len()).filter(|_| !columns.is_empty())?;
        let reason =
            format!("{}, whose transform hides what may be in {}", closest.reason, closest.columns.join(" and "));
        Some(Hold {
            columns,
            reason,
            rule: earlier.map_or(closest.rule, |hold| hold.rule.clone()),
            table: closest.table,
        })
    }

    fn compare(&self, candidate: &Candidate, masked: &MaskedTable, is_held: bool) -> Option<Hold> {
        let is_same_table = candidate.identities.iter().any(|identity| masked.identities.contains(identity));
        if !is_same_table && !is_held && self.is_vouched_for(candidate, masked) {
            return None;
        }
        let is_copy = is_same_table || masked.resembles(candidate.table);
        // Where the source cannot follow a table through a rename, a hidden column may have been renamed with it.
        let may_be_renamed = self.is_gone(&masked.id) && masked.has_shape_of(candidate.table);
        let may_be_hidden = |column: &&Column| {
            let name = column.name.to_lowercase();
            // A projection also leaves out plain columns such as `updated_at`, which many tables have.
            let is_telling = || is_copy || !self.is_delivered(&name);
            masked.masked_names.contains(&name)
                || (masked.omitted_names.contains(&name) && is_telling())
                || (may_be_renamed && !masked.passed_names.contains(&name))
        };
        let columns = candidate.passed_columns().filter(may_be_hidden).map(|column| column.name.clone()).collect();
        let relation = if is_same_table { "holds rows" } else { "may be a copy" };
        candidate.hold(columns, format!("it {relation} of {}", masked.id))
    }

    fn is_gone(&self, id: &TableId) -> bool {
        self.candidates.iter().all(|other| other.table.id != *id) || self.catalog.iter().all(|table| table.id != *id)
    }

    /// Whether the file speaks of this table apart from the masked one.
    fn is_vouched_for(&self, candidate: &Candidate, masked: &MaskedTable) -> bool {
        let id = &candidate.table.id;
        match candidate.rule {
            Some(rule) => !rule.tables.matches(&masked.id),
            None => {
                let is_masked_table_there = self.candidates.iter().any(|other| other.table.id == masked.id);
                is_masked_table_there && self.is_added_by_name(id)
            }
        }
    }

    /// Whether an edit has just put this very name into `tables`.
    fn is_added_by_name(&self, id: &TableId) -> bool {
        let Declared::Patterns { tables, .. } = self.pipeline.source.declared() else { return false };
        let has_been_seen = self.previous.masks.holds_back(id) || self.previous.has_delivered(id);
        tables.names_outright(id) && !has_been_seen
    }

    /// Whether a table of the last plan passes on a column of this name.
    fn is_delivered(&self, name: &str) -> bool {
        let known = self.candidates.iter().filter(|other| self.is_known(other));
        known.flat_map(Candidate::passed_columns).any(|column| column.name.to_lowercase() == name)
    }

    /// The masked table may be another shard's, or have gone before its columns were noted. Then only its rule is known.
    fn compare_with_unseen_tables(&self, candidate: &Candidate, is_held: bool) -> Vec<Hold> {
        let table = candidate.table;
        let is_split = self.pipeline.shard().is_some_and(|shard| shard.count > 1);
        if !is_held && (candidate.has_own_rule() || (is_split && self.is_added_by_name(&table.id))) {
            return Vec::new();
        }
        let is_unseen =
            |rule: &&TransformRule| !self.candidates.iter().any(|other| rule.tables.matches(&other.table.id));
        let compare = |TransformRule { tables, rule, .. }: &TransformRule| {
            let could_run = rule.names().iter().all(|name| table.position(name).is_some() || is_metadata(name));
            let is_hidden =
                |column: &&Column| could_run && treatment(rule, &Memory::default(), column) != Treatment::Passed;
            let columns = candidate.passed_columns().filter(is_hidden).map(|column| column.name.clone()).collect();
            candidate.hold(columns, format!("it may be a copy of {}", tables.patterns().first()?.text))
        };
        self.pipeline.transforms.iter().filter(is_unseen).filter_map(compare).collect()
    }
}

impl MaskedTable {
    fn new(id: &TableId, rule: String) -> Self {
        Self {
            id: id.clone(),
            rule,
            identities: BTreeSet::new(),
            masked_names: BTreeSet::new(),
            omitted_names: BTreeSet::new(),
            passed_names: BTreeSet::new(),
            hidden_columns: BTreeMap::new(),
        }
    }

    fn learn(&mut self, candidate: &Candidate) {
        self.identities.extend(candidate.identities);
        self.passed_names.clear();
        for column in &candidate.table.columns {
            let treatment = candidate.treatment(column);
            let names = match treatment {
                Treatment::Passed => &mut self.passed_names,
                Treatment::Masked => &mut self.masked_names,
                Treatment::Omitted => &mut self.omitted_names,
            };
            names.insert(column.name.to_lowercase());
            if treatment != Treatment::Passed {
                self.hidden_columns.entry(column.id).or_insert_with(|| column.name.clone());
            }
        }
    }

    /// Whether the table has all the columns that this one passes on, and room for the hidden ones.
    fn has_shape_of(&self, table: &TableSchema) -> bool {
        let names: BTreeSet<String> = table.names().map(str::to_lowercase).collect();
        self.passed_names.is_subset(&names) && names.len() == self.passed_names.len() + self.hidden_columns.len()
    }

    /// Whether the table has all the columns that this one passes on, or only columns that this one has.
    fn resembles(&self, table: &TableSchema) -> bool {
        let names: BTreeSet<String> = table.names().map(str::to_lowercase).collect();
        let is_own = |name: &String| {
            self.passed_names.contains(name) || self.masked_names.contains(name) || self.omitted_names.contains(name)
        };
        self.passed_names.is_subset(&names) || names.iter().all(is_own)
    }
}

impl Masks {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn holds_back(&self, id: &TableId) -> bool {
        self.holds.iter().any(|hold| hold.table == *id)
    }

    /// The tables that a plan may have.
    pub fn admitted(&self, tables: &[Arc<TableSchema>]) -> Vec<Arc<TableSchema>> {
        tables.iter().filter(|table| !self.holds_back(&table.id)).cloned().collect()
    }

    pub fn held_back(&self) -> Vec<HeldBack> {
        let describe = |Hold { table, columns, reason, .. }: &Hold| {
            let masks: Vec<String> = columns.iter().map(|column| format!("SHA256({column}) AS {column}")).collect();
            let fix = format!(
                "put a transform with `source-table: {table}` first. `projection: \\*, {}` masks, and \
                 `projection: \\*, {}` delivers in clear. Or add the table to `tables.exclude`",
                masks.join(", "),
                columns.join(", ")
            );
            HeldBack { table: table.clone(), reason: reason.clone(), fix }
        };
        self.holds.iter().map(describe).collect()
    }

    /// Takes over what a former shard knew. `is_own` tells the tables that this shard has.
    pub fn inherit(&mut self, former: &Self, is_own: impl Fn(&TableId) -> bool) {
        for masked in &former.masked_tables {
            if self.masked_tables.iter().all(|known| known.id != masked.id) {
                self.masked_tables.push(masked.clone());
            }
        }
        self.screened.extend(former.screened.iter().filter(|(id, _)| is_own(id)).cloned());
        self.holds.extend(former.holds.iter().filter(|hold| is_own(&hold.table)).cloned());
    }
}
