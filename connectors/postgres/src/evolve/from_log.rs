//! Gives a table the columns that the log shows.

use std::sync::Arc;

use pipeline_api::{Column, ColumnType, Result, TableSchema};

use super::attnums::{self, AttnumMatch};
use super::evolved::Evolved;
use super::exclusions;
use crate::catalog::{Attribute, CatalogTable, ColumnFacts, Excluded, Table, TableColumn};
use crate::config::PostgresConfig;
use crate::log::pgoutput::{Relation, RelationColumn};
use crate::types::{Types, keeps_text_form};

/// Whether rows with the relation's columns can be read with the table as it is.
pub fn fits(table: &Table, relation: &Relation) -> bool {
    let is_in_place = |excluded: &Excluded| {
        excluded
            .field
            .is_none_or(|field| relation.columns.get(field).is_some_and(|logged| logged.name == excluded.column.name))
    };
    let relation = &relation.without(&table.excluded_fields());
    if !table.excluded.iter().all(is_in_place) || relation.columns.len() != table.attributes.len() {
        return false;
    }
    // With `REPLICA IDENTITY FULL` every column is flagged, which says nothing of the key.
    let shows_key = !relation.has_full_identity && relation.columns.iter().any(|column| column.in_identity);
    relation.columns.iter().enumerate().all(|(index, logged)| {
        let known = table.column_at(index);
        let fits_key = !shows_key || logged.in_identity == table.schema.key.contains(&index);
        known.column.name == logged.name && has_type_of(known, logged) && fits_key
    })
}

/// The table with the relation's columns. `now` is the same table in the catalog, unless it has been dropped. `types`
/// must define those of the relation's columns.
pub fn from_relation(
    old: &Table,
    relation: &Relation,
    now: Option<&CatalogTable>,
    types: &Types,
    config: &PostgresConfig,
) -> Result<Evolved> {
    let mut matches = attnums::match_columns(old, &relation.columns, now.map(|now| &now.facts));
    let excluded = exclusions::find_in_relation(old, relation, &matches, config)?;
    let excluded_fields: Vec<usize> = excluded.iter().filter_map(|excluded| excluded.field).collect();
    let relation = &relation.without(&excluded_fields);
    for &field in excluded_fields.iter().rev() {
        matches.remove(field);
    }

    let may_have_new_values = old.may_have_new_values || now.is_some_and(|now| shows_new_values(old, now));
    let catalog_columns = now.map_or(&[][..], |now| &now.facts.columns);
    let now = now.map(|now| &now.table);
    let is_certain = matches.iter().all(|found| found.number.is_some() && !found.is_doubtful);

    let mut table = Table {
        attributes: Vec::new(),
        unmatched_columns: Default::default(),
        may_have_new_values,
        excluded,
        ..old.clone()
    };
    if !is_certain {
        let unmatched = old.numbered_columns().filter(|(number, _)| !is_matched(&matches, *number));
        table.unmatched_columns = unmatched.map(|(number, column)| (number, column.clone())).collect();
    }

    // An excluded column may have been dropped, added again and renamed, with only that last step showing in the log.
    let is_logged = |known: &&Excluded| known.field.is_some();
    let has_lost_excluded =
        table.excluded.iter().filter(is_logged).count() < old.excluded.iter().filter(is_logged).count();

    let mut columns = Vec::new();
    for (logged, matched) in relation.columns.iter().zip(&matches) {
        let ty =
            config.capture.column_type(&old.schema.id, &logged.name, &types.resolve(logged.type_oid, logged.typmod));
        let unmatched = matched.number.and_then(|number| old.unmatched_columns.get(&number));
        let by_number = matched.number.and_then(|number| old.column_numbered(number));
        // The name decides only where no `attnum` speaks against it.
        let by_name = old.column_named(&logged.name).filter(|namesake| match namesake.attribute.number {
            Some(number) => matched.number.is_none() && !is_matched(&matches, number),
            None => unmatched.is_none() && !is_id_taken(&columns, namesake.column.id),
        });
        let history = ColumnHistory {
            logged,
            matched: *matched,
            previous: by_number.or(by_name),
            unmatched,
            current: matched.number.and_then(|number| now?.column_numbered(number)),
        };

        let kept_id = history.earlier_column().map(|earlier| earlier.id).filter(|id| !is_id_taken(&columns, *id));
        let id = kept_id.unwrap_or_else(|| table.next_column_id());
        let mut column = history.to_column(id, ty);
        column.is_untraced |= has_lost_excluded && history.earlier_column().is_none();
        columns.push(column);
        table.attributes.push(history.to_attribute());
        table.is_retyped |= history.is_retyped();

        let facts = catalog_columns.iter().find(|facts| Some(facts.number) == matched.number);
        if let Some(facts) = facts.filter(|facts| facts.fills_old_rows && history.earlier_column().is_none()) {
            match old.constant_default(facts).filter(|_| is_certain && history.with_same_type().is_some()) {
                Some(text) => {
                    table.defaults.insert(id, text.clone());
                    table.defaulted.push(facts.number);
                }
                None => table.may_have_new_values = true,
            }
        }
    }

    let key = choose_key(old, relation, &columns, now);
    table.schema = Arc::new(TableSchema { id: old.schema.id.clone(), columns, key });
    let reason = if is_certain { None } else { Some("it was altered several times, and its columns cannot be traced") };
    Ok(Evolved::new(old, table, reason))
}

/// Whether the catalog shows that the table has been rewritten, or that a new column has values which must be read.
fn shows_new_values(old: &Table, now: &CatalogTable) -> bool {
    let has_new_file =
        now.facts.leaves.iter().any(|leaf| old.leaves.get(&leaf.oid).is_some_and(|old| old.file != leaf.file));
    let must_be_read = |column: &ColumnFacts| {
        column.fills_old_rows && old.column_numbered(column.number).is_none() && old.constant_default(column).is_none()
    };
    has_new_file || now.facts.captured_columns().any(must_be_read)
}

/// The table with these columns nullable, as a logged row has shown them to be. A key with such a column is no key.
pub fn with_nullable_columns(old: &Table, columns: &[usize]) -> Evolved {
    let mut schema = (*old.schema).clone();
    for &index in columns {
        schema.columns[index].nullable = true;
    }
    if columns.iter().any(|index| schema.key.contains(index)) {
        schema.key.clear();
    }
    Evolved::new(old, Table { schema: Arc::new(schema), ..old.clone() }, None)
}

/// All that is known of one column of a Relation message.
struct ColumnHistory<'a> {
    logged: &'a RelationColumn,
    matched: AttnumMatch,
    /// The column as the table had it before this message.
    previous: Option<TableColumn<'a>>,
    /// The column as the table had it before an earlier message, in which it could not be found.
    unmatched: Option<&'a Column>,
    /// The column as the catalog has it now.
    current: Option<TableColumn<'a>>,
}

impl<'a> ColumnHistory<'a> {
    /// The column as the sinks have seen it.
    fn earlier_column(&self) -> Option<&'a Column> {
        self.previous.map(|previous| previous.column).or(self.unmatched)
    }

    /// The previous or the current column, if one has the logged type. It tells what the log does not about that type.
    fn with_same_type(&self) -> Option<TableColumn<'a>> {
        self.previous.into_iter().chain(self.current).find(|known| has_type_of(*known, self.logged))
    }

    fn is_retyped(&self) -> bool {
        self.previous.is_some_and(|previous| !keeps_text_form(previous.attribute.type_oid, self.logged.type_oid))
    }

    fn to_column(&self, id: u32, logged_type: ColumnType) -> Column {
        let earlier = self.earlier_column();
        let ty = self.with_same_type().map_or(logged_type, |known| known.column.ty.clone());
        let nullable = earlier.is_none_or(|earlier| earlier.nullable);
        let is_untraced = self.matched.is_doubtful || earlier.is_some_and(|earlier| earlier.is_untraced);
        Column { is_untraced, ..Column::new(id, &self.logged.name, ty, nullable) }
    }

    fn to_attribute(&self) -> Attribute {
        let closest = self.with_same_type().or(self.current).or(self.previous);
        let same_type = self.with_same_type().map(|known| known.attribute);
        Attribute {
            number: self.matched.number,
            type_oid: self.logged.type_oid,
            typmod: self.logged.typmod,
            cast: closest.map(|known| known.attribute.cast.clone()).unwrap_or_default(),
            version: self.previous.and_then(|previous| previous.attribute.version),
            labels: same_type.map(|known| known.labels.clone()).unwrap_or_default(),
            members: same_type.map(|known| known.members.clone()).unwrap_or_default(),
            comparison: same_type.and_then(|known| known.comparison.clone()),
        }
    }
}

/// The indexes of the key among the new `columns`. The old key stays, unless the relation shows another.
fn choose_key(old: &Table, relation: &Relation, columns: &[Column], now: Option<&Table>) -> Vec<usize> {
    let index_of = |id: u32| columns.iter().position(|column| column.id == id);
    let old_key: Option<Vec<usize>> = old.schema.key_ids().into_iter().map(index_of).collect();
    let old_key = old_key.unwrap_or_default();

    let mut identity: Vec<usize> = (0..columns.len()).filter(|&index| relation.columns[index].in_identity).collect();
    let is_same_key = identity.len() == old_key.len() && identity.iter().all(|index| old_key.contains(index));
    if relation.has_full_identity || identity.is_empty() || is_same_key {
        return old_key;
    }

    // The log does not tell the order of a key's columns, so the catalog's order is taken.
    if let Some(now) = now {
        identity.sort_by_key(|&index| now.schema.key_columns().position(|column| column.name == columns[index].name));
    }
    identity
}

fn has_type_of(known: TableColumn, logged: &RelationColumn) -> bool {
    known.attribute.type_oid == logged.type_oid && known.attribute.typmod == logged.typmod
}

fn is_matched(matches: &[AttnumMatch], number: i16) -> bool {
    matches.iter().any(|found| found.number == Some(number))
}

fn is_id_taken(columns: &[Column], id: u32) -> bool {
    columns.iter().any(|column| column.id == id)
}
