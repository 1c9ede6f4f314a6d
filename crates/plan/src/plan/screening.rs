//! Keeps masked values from reaching a sink through another table or another column.
//!
//! **Invariant.** A table has a place in the plan only if it has been screened since it last became another table. One
//! that could show what a rule hides is held back, and the flow drops its events, until the file says what to do with it.
//!
//! **Crashes.** The masks are part of the stored history, and the source asks for a new plan before the first row of a
//! table that is new or replaced. A crash before the next checkpoint only repeats the screening.

use std::sync::Arc;

use pipeline_api::{Column, Declared, ExcludedColumn, Identities, Notes, TableId, TableSchema};
use pipeline_expressions::Item;
use pipeline_operators::transform::{ColumnMemory, Rule, TransformRule, is_metadata};

use super::digest::digest;
use super::history::History;
use super::masks::{Exposure, MaskedTable, Masks, Treatment, is_named_after};
use crate::config::Pipeline;

/// The source's tables as they are now, for [`History::screen`].
pub struct ScreenInputs<'a> {
    pub tables: &'a [Arc<TableSchema>],
    pub identities: &'a Identities,
    pub notes: &'a Notes,
    /// See [`super::PlanInputs::catalog`].
    pub catalog: &'a [Arc<TableSchema>],
    /// The pipeline has run before. At a first start the file was written for these very tables, so it takes more than a
    /// column's name to hold one back.
    pub has_run: bool,
    /// The tables come from the catalog, so their columns' ids cannot be compared with those of the history.
    pub is_inspection: bool,
}

impl History {
    /// The masks for the source's tables as they are now.
    pub fn screen(&self, pipeline: &Pipeline, inputs: &ScreenInputs) -> Masks {
        // Where the file declares each table, none can appear by itself.
        if matches!(pipeline.source.declared(), Declared::Tables(_)) {
            return Masks::default();
        }

        let no_memory = ColumnMemory::default();
        let mut candidates = Vec::new();
        for table in inputs.tables {
            let record = if inputs.is_inspection { None } else { self.records.get(&table.id) };
            candidates.push(Candidate {
                table,
                identities: inputs.identities.get(&table.id).map_or(&[], Vec::as_slice),
                excluded: inputs.notes.get(&table.id).map_or(&[], |notes| &notes.excluded),
                rule: pipeline.transforms.iter().find(|rule| rule.tables.matches(&table.id)),
                memory: record.map_or(&no_memory, |record| &record.memory),
            });
        }

        let masks = Masks { masked_tables: self.masks.masked_tables.clone(), ..Masks::default() };
        Screening { pipeline, previous: self, inputs, candidates: &candidates, masks }.run()
    }
}

/// A table of the source, with what the file and the history say of it.
struct Candidate<'a> {
    table: &'a TableSchema,
    identities: &'a [u64],
    excluded: &'a [ExcludedColumn],
    rule: Option<&'a TransformRule>,
    memory: &'a ColumnMemory,
}

fn treatment(rule: &Rule, memory: &ColumnMemory, column: &Column) -> Treatment {
    // The rule follows a column through a rename, and so may know it by its former name.
    let read_as = memory.read.iter().find(|read| read.id == column.id).map_or(&column.name, |read| &read.name);
    let item_name = memory.masked.get(&column.id).unwrap_or(&column.name);

    let is_replaced = rule.named().any(|(name, _)| name == item_name) || rule.excepted().any(|name| name == item_name);
    let has_star = rule.items().iter().any(|item| matches!(item, Item::All { .. }));
    if (has_star && !is_replaced) || rule.named().any(|(_, syntax)| syntax.as_column() == Some(read_as)) {
        Treatment::Passed
    } else if is_replaced || rule.named().any(|(_, syntax)| syntax.names().contains(read_as)) {
        Treatment::Masked
    } else {
        Treatment::Omitted
    }
}

impl Candidate<'_> {
    fn id(&self) -> &TableId {
        &self.table.id
    }

    fn treatment(&self, column: &Column) -> Treatment {
        self.rule.map_or(Treatment::Passed, |rule| treatment(&rule.rule, self.memory, column))
    }

    fn passed_columns(&self) -> impl Iterator<Item = &Column> {
        self.table.columns.iter().filter(|column| self.treatment(column) == Treatment::Passed)
    }

    fn hides_columns(&self) -> bool {
        !self.excluded.is_empty() || self.passed_columns().count() < self.table.columns.len()
    }

    fn rule_digest(&self) -> String {
        let Some(rule) = self.rule else { return String::new() };
        let patterns: Vec<&str> = rule.tables.patterns().iter().map(|pattern| pattern.text.as_str()).collect();
        digest(&format!("{patterns:?};{}", rule.rule.recipe()))
    }

    /// Whether the table's rule names it without a wildcard.
    fn has_own_rule(&self) -> bool {
        self.rule.is_some_and(|rule| rule.tables.names_outright(self.id()))
    }

    /// Whether the table's projection passes this column on by name, and not just with a `*`.
    fn passes_by_name(&self, column: &str) -> bool {
        self.rule.is_some_and(|rule| rule.rule.named().any(|(_, syntax)| syntax.as_column() == Some(column)))
    }

    /// There is no exposure without a column that would be shown.
    fn exposure(&self, columns: Vec<String>, reason: String) -> Option<Exposure> {
        if columns.is_empty() {
            return None;
        }
        Some(Exposure { table: self.id().clone(), columns, reason, rule: self.rule_digest() })
    }

    fn record_in(&self, masked: &mut MaskedTable) {
        masked.identities.extend(self.identities);
        masked.passed_names.clear();
        for column in &self.table.columns {
            masked.record_column(column, self.treatment(column));
        }
        masked.record_excluded(self.excluded);
    }
}

struct Screening<'a> {
    pipeline: &'a Pipeline,
    previous: &'a History,
    inputs: &'a ScreenInputs<'a>,
    candidates: &'a [Candidate<'a>],
    /// The result so far.
    masks: Masks,
}

impl Screening<'_> {
    fn run(mut self) -> Masks {
        let (known, new): (Vec<_>, Vec<_>) =
            self.candidates.iter().partition(|candidate| self.is_known(candidate) || self.is_vouched_for(candidate));

        // The known tables come first, since a new one is compared with what their rules hide now.
        for candidate in known {
            let exposure = self.find_exposed_rename(candidate).or_else(|| self.find_untraced(candidate));
            self.decide(candidate, exposure);
        }
        for candidate in new {
            let exposure = self.find_exposed_rename(candidate).or_else(|| self.find_untraced(candidate));
            self.decide(candidate, exposure.or_else(|| self.find_lookalike(candidate)));
        }

        if self.masks.masked_tables.is_empty() {
            self.masks.screened.clear();
        }
        self.masks
    }

    fn decide(&mut self, candidate: &Candidate, exposure: Option<Exposure>) {
        match exposure {
            Some(exposure) => {
                tracing::debug!("holding back {}: {}", exposure.table, exposure.reason);
                self.masks.exposures.push(exposure);
            }
            None => {
                self.masks.screened.push((candidate.id().clone(), candidate.identities.to_vec()));
                self.record_hidden_columns(candidate);
            }
        }
    }

    /// Whether the history has this very table, and the table has not gained a masked table as a partition since.
    fn is_known(&self, candidate: &Candidate) -> bool {
        let id = candidate.id();
        if !self.previous.captured.contains(id) {
            return false;
        }
        let Some(earlier) = self.previous.masks.screened_identities(id) else { return true };

        let is_masked_elsewhere = |identity: &u64| {
            self.masks.masked_tables.iter().any(|masked| masked.id != *id && masked.identities.contains(identity))
        };
        let is_replaced = candidate.identities.first().zip(earlier.first()).is_some_and(|(now, then)| now != then);
        let mut gained = candidate.identities.iter().filter(|identity| !earlier.contains(identity));
        !is_replaced && !gained.any(is_masked_elsewhere)
    }

    /// Whether the file of a first start shows that its author has thought of this table.
    fn is_vouched_for(&self, candidate: &Candidate) -> bool {
        !self.inputs.has_run
            && (candidate.hides_columns() || candidate.has_own_rule() || self.is_added_by_name(candidate.id()))
    }

    /// Notes what the table's rule hides.
    fn record_hidden_columns(&mut self, candidate: &Candidate) {
        let tables = &mut self.masks.masked_tables;
        let rule = candidate.rule_digest();
        let Some(masked) = tables.iter_mut().find(|masked| masked.id == *candidate.id()) else {
            if candidate.hides_columns() {
                let mut masked = MaskedTable::new(candidate.id(), rule);
                candidate.record_in(&mut masked);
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
        candidate.record_in(masked);
        tables.retain(MaskedTable::hides_anything);
    }

    /// Finds a hidden column that has taken a name which the rule reads, and so would be read in that column's place.
    fn find_exposed_rename(&self, candidate: &Candidate) -> Option<Exposure> {
        let masked = self.masks.masked_tables.iter().find(|masked| masked.id == *candidate.id())?;
        if self.inputs.is_inspection || masked.rule != candidate.rule_digest() {
            return None;
        }

        for name in candidate.rule?.rule.names() {
            let Some(position) = candidate.table.position(&name) else { continue };
            let column_id = candidate.table.columns[position].id;
            let Some(former) = masked.hidden_columns.get(&column_id) else { continue };
            let is_read_already = candidate.memory.read.iter().any(|read| read.name == name && read.id == column_id);
            if !is_read_already && *former != name {
                let reason = format!("its hidden column {former} is now named {name}, which its transform reads");
                return candidate.exposure(vec![name], reason);
            }
        }
        None
    }

    /// Finds the new columns that the source cannot tell from one that it has excluded.
    fn find_untraced(&self, candidate: &Candidate) -> Option<Exposure> {
        let masked = self.masks.masked_tables.iter().find(|masked| masked.id == *candidate.id())?;
        let excluded = masked.excluded_names.first()?;
        let is_suspect = |column: &&Column| {
            let is_new = !masked.passed_names.contains(&column.name.to_lowercase());
            column.is_untraced && is_new && !candidate.passes_by_name(&column.name)
        };
        let columns: Vec<String> =
            candidate.passed_columns().filter(is_suspect).map(|column| column.name.clone()).collect();
        let reason =
            format!("{} may be an excluded column, such as {excluded}, under a new name", columns.join(" or "));
        candidate.exposure(columns, reason)
    }

    /// Finds the columns that the table would pass on, and that may contain what a rule hides.
    fn find_lookalike(&self, candidate: &Candidate) -> Option<Exposure> {
        let masked_tables = self.masks.masked_tables.iter();
        let mut exposures: Vec<Exposure> = masked_tables.filter_map(|masked| self.compare(candidate, masked)).collect();
        exposures.extend(self.compare_with_unseen_tables(candidate));

        // Once a table is held back, only a new rule that names each of those columns releases it.
        let earlier = self.previous.masks.exposure(candidate.id());
        if earlier.is_some_and(|earlier| earlier.rule != candidate.rule_digest()) {
            for exposure in &mut exposures {
                exposure.columns.retain(|column| !candidate.passes_by_name(column));
            }
        }

        let mut columns: Vec<String> = exposures.iter().flat_map(|exposure| exposure.columns.clone()).collect();
        columns.sort();
        columns.dedup();
        if columns.is_empty() {
            return None;
        }

        // The reason names the first of the tables that have the most columns in common with this one.
        let closest = exposures.into_iter().rev().max_by_key(|exposure| exposure.columns.len())?;
        let reason = format!("{} hides what may be in {}", closest.reason, closest.columns.join(" and "));
        let rule = earlier.map_or(closest.rule, |earlier| earlier.rule.clone());
        Some(Exposure { table: closest.table, columns, reason, rule })
    }

    fn compare(&self, candidate: &Candidate, masked: &MaskedTable) -> Option<Exposure> {
        let is_same_table = candidate.identities.iter().any(|identity| masked.identities.contains(identity));
        if !is_same_table && !self.was_held_back(candidate.id()) && self.is_configured_apart(candidate, masked) {
            return None;
        }

        if !self.inputs.has_run && !masked.is_probably_copied_by(candidate.table) {
            return None;
        }

        let is_copy = is_same_table || masked.resembles(candidate.table);
        // Where the source cannot follow a table through a rename, a hidden column may have been renamed with it.
        // So may one in a table that has taken this one's name.
        let has_taken_name = masked.id == *candidate.id() && !is_same_table;
        let has_its_rows = is_same_table && masked.id != *candidate.id();
        // A table that has gained a partition may still show its columns by the names that they had before.
        let has_its_partition =
            has_its_rows && candidate.identities.first().is_some_and(|own| !masked.identities.contains(own));
        // No rule has followed the columns of a table that is held back, so any new name may be a hidden column's.
        let is_unfollowed = self.was_held_back(candidate.id()) || masked.has_hidden_name_not_in(candidate.table);
        let may_be_renamed = has_its_partition
            || (has_its_rows && is_unfollowed)
            || ((self.is_gone(&masked.id) || has_taken_name || has_its_rows)
                && masked.matches_but_for_hidden_names(candidate.table));

        let mut columns = Vec::new();
        for column in candidate.passed_columns() {
            let name = column.name.to_lowercase();
            let is_masked = masked.masked_names.contains(&name);
            // A projection also leaves out plain columns such as `updated_at`, which many tables have.
            let is_omitted = masked.omitted_names.contains(&name) && (is_copy || !self.is_delivered(&name));
            let is_unaccounted = may_be_renamed && !masked.passed_names.contains(&name);
            if is_masked || is_omitted || is_unaccounted {
                columns.push(column.name.clone());
            }
        }
        let relation = if is_same_table { "holds rows" } else { "may be a copy" };
        let rule = if masked.excluded_names.is_empty() { "transform" } else { "transform or `columns.exclude`" };
        candidate.exposure(columns, format!("it {relation} of {}, whose {rule}", masked.id))
    }

    /// Compares the table with the rules that match no table here. Their masked tables may be another shard's, or may
    /// have gone before their columns were noted.
    fn compare_with_unseen_tables(&self, candidate: &Candidate) -> Vec<Exposure> {
        let is_sharded = self.pipeline.shard().is_some_and(|shard| shard.count > 1);
        let is_deliberate = candidate.has_own_rule() || (is_sharded && self.is_added_by_name(candidate.id()));
        if is_deliberate && !self.was_held_back(candidate.id()) {
            return Vec::new();
        }

        let is_unseen = |rule: &&TransformRule| !self.candidates.iter().any(|other| rule.tables.matches(other.id()));
        let is_namesake = |rule: &&TransformRule| {
            let mut names =
                rule.tables.patterns().iter().filter_map(|pattern| pattern.literal(pattern.parts.len() - 1));
            names.any(|name| is_named_after(candidate.id(), name))
        };
        let unseen_rules = self.pipeline.transforms.iter().filter(is_unseen);
        let unseen_rules = unseen_rules.filter(|rule| self.inputs.has_run || is_namesake(rule));
        unseen_rules.filter_map(|rule| compare_with_rule(candidate, rule)).collect()
    }

    fn was_held_back(&self, id: &TableId) -> bool {
        self.previous.masks.holds_back(id)
    }

    fn is_candidate(&self, id: &TableId) -> bool {
        self.candidates.iter().any(|candidate| candidate.id() == id)
    }

    fn is_gone(&self, id: &TableId) -> bool {
        !self.is_candidate(id) || self.inputs.catalog.iter().all(|table| table.id != *id)
    }

    /// Whether the file speaks of this table apart from the masked one.
    fn is_configured_apart(&self, candidate: &Candidate, masked: &MaskedTable) -> bool {
        match candidate.rule {
            Some(rule) => !rule.tables.matches(&masked.id),
            None => self.is_candidate(&masked.id) && self.is_added_by_name(candidate.id()),
        }
    }

    /// Whether an edit has just put this very name into the source's `tables`.
    fn is_added_by_name(&self, id: &TableId) -> bool {
        let Declared::Patterns { tables, .. } = self.pipeline.source.declared() else { return false };
        let has_been_seen = self.was_held_back(id) || self.previous.has_delivered(id);
        tables.names_outright(id) && !has_been_seen
    }

    /// Whether a table that the history knows passes on a column of this name.
    fn is_delivered(&self, name: &str) -> bool {
        let known = self.candidates.iter().filter(|other| self.is_known(other));
        known.flat_map(Candidate::passed_columns).any(|column| column.name.to_lowercase() == name)
    }
}

/// Finds the columns that the table would pass on, and that another table's rule would hide if it ran on this one.
fn compare_with_rule(candidate: &Candidate, other: &TransformRule) -> Option<Exposure> {
    let could_run = other.rule.names().iter().all(|name| candidate.table.position(name).is_some() || is_metadata(name));
    if !could_run {
        return None;
    }
    let is_hidden = |column: &&Column| treatment(&other.rule, &ColumnMemory::default(), column) != Treatment::Passed;
    let columns = candidate.passed_columns().filter(is_hidden).map(|column| column.name.clone()).collect();
    candidate
        .exposure(columns, format!("it may be a copy of {}, whose transform", other.tables.patterns().first()?.text))
}
