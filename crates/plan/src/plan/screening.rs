//! Keeps masked values from reaching a sink through another table or another column.
//!
//! **Invariant.** A table has a place in the plan only if it has been screened since it last became another table. One
//! that could show what a rule hides is held back, and the flow drops its events, until the file says what to do with it.
//!
//! **Crashes.** The masks are part of the stored history, and the source asks for a new plan before the first row of a
//! table that is new or replaced. A crash before the next checkpoint only repeats the screening.

use std::iter::repeat;
use std::sync::Arc;

use pipeline_api::{Column, Identities, Notes, TableId, TableSchema};
use pipeline_operators::transform::is_metadata;

use super::candidate::{AppliedRule, Candidate};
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
        if !pipeline.sources.have_patterns() {
            return Masks::default();
        }

        let tables = inputs.tables.iter().filter(|table| pipeline.sources.of(&table.id).has_patterns());
        let candidates = Vec::from_iter(tables.map(|table| Candidate::new(table, pipeline, self, inputs)));
        let masks = Masks { masked_tables: self.masks.masked_tables.clone(), ..Masks::default() };
        Screening { pipeline, previous: self, inputs, candidates: &candidates, masks }.run()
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

        for (rule, name) in candidate.rules().flat_map(|rule| repeat(rule).zip(rule.rule.names())) {
            let Some(position) = candidate.table.position(&name) else { continue };
            let column_id = candidate.table.columns[position].id;
            let Some(former) = masked.hidden_columns.get(&column_id) else { continue };
            let is_read_already = rule.read_columns().iter().any(|read| read.name == name && read.id == column_id);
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

        let is_unseen = |rule: &AppliedRule| !self.candidates.iter().any(|other| rule.tables.matches(other.id()));
        let is_namesake = |rule: &AppliedRule| {
            let mut names =
                rule.tables.patterns().iter().filter_map(|pattern| pattern.literal(pattern.parts.len() - 1));
            names.any(|name| is_named_after(candidate.id(), name))
        };
        let unseen_rules = rules_for_the_source(self.pipeline).filter(is_unseen);
        let unseen_rules = unseen_rules.filter(|rule| self.inputs.has_run || is_namesake(rule));
        unseen_rules.filter_map(|rule| compare_with_rule(candidate, &rule)).collect()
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
        match &candidate.own {
            Some(rule) => !rule.tables.matches(&masked.id),
            None if candidate.has_own_rule() => candidate.rules().all(|rule| !rule.tables.matches(&masked.id)),
            None => self.is_candidate(&masked.id) && self.is_added_by_name(candidate.id()),
        }
    }

    /// Whether an edit has just put this very name into the source's `tables`.
    fn is_added_by_name(&self, id: &TableId) -> bool {
        let has_been_seen = self.was_held_back(id) || self.previous.has_delivered(id);
        self.pipeline.sources.of(id).names_outright(id) && !has_been_seen && !self.may_be_missed_by_prefix(id)
    }

    /// Whether a mask would apply to the table but for a `table-id.prefix`, its own or that of the masked table.
    fn may_be_missed_by_prefix(&self, id: &TableId) -> bool {
        let sources = &self.pipeline.sources;
        let inner = |id: &TableId| sources.of(id).prefix.inner(id).unwrap_or_else(|| id.clone());
        let own = inner(id);
        let mut masked = self.candidates.iter().filter(|other| other.id() != id && other.hides_columns());
        sources.is_list()
            && masked.any(|other| inner(other.id()) == own || other.rules().any(|rule| rule.tables.matches(&own)))
    }

    /// Whether a table that the history knows passes on a column of this name.
    fn is_delivered(&self, name: &str) -> bool {
        let known = self.candidates.iter().filter(|other| self.is_known(other));
        known.flat_map(Candidate::passed_columns).any(|column| column.name.to_lowercase() == name)
    }
}

/// The transforms, named or not, that read no table which the pipeline makes itself.
fn rules_for_the_source(pipeline: &Pipeline) -> impl Iterator<Item = AppliedRule<'_>> {
    let operators = || pipeline.operators.iter();
    let late_tables = operators().flat_map(|operator| &operator.inputs).flat_map(|input| &input.late_table);
    let names = pipeline.branches.iter().map(|branch| &branch.name).chain(operators().map(|operator| &operator.name));
    let derived = Vec::from_iter(names.chain(late_tables));

    let named = pipeline.branches.iter().map(|branch| AppliedRule::new(&branch.tables, &branch.rule));
    let named = named.filter(move |rule| !derived.iter().any(|id| rule.tables.matches(id)));
    pipeline.transforms.iter().map(|rule| AppliedRule::new(&rule.tables, &rule.rule)).chain(named)
}

/// Finds the columns that the table would pass on, and that another table's rule would hide if it ran on this one.
fn compare_with_rule(candidate: &Candidate, other: &AppliedRule) -> Option<Exposure> {
    let could_run = other.rule.names().iter().all(|name| candidate.table.position(name).is_some() || is_metadata(name));
    if !could_run {
        return None;
    }
    let is_hidden = |column: &&Column| other.treatment(column) != Treatment::Passed;
    let columns = candidate.passed_columns().filter(is_hidden).map(|column| column.name.clone()).collect();
    candidate
        .exposure(columns, format!("it may be a copy of {}, whose transform", other.tables.patterns().first()?.text))
}
