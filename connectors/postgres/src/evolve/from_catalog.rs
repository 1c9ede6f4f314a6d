//! What a table becomes when the log or the catalog shows that it has changed, and whether its old rows changed too.
//!
//! The log has the last word on each row's layout, but it cannot tell a rename from a drop and an add, and says nothing
//! of defaults, rewrites or partitions. The catalog tells those, but only for the present. Where the two leave a doubt, the
//! table is copied again.

use std::sync::Arc;

use pipeline_api::{Column, ColumnType, TableSchema};
use pipeline_cdc::Purpose;

use crate::catalog::{Attribute, Storage, Table};
use crate::catalog::{CatalogTable, Leaf};
use crate::evolve::attnums::trace;
use crate::log::pgoutput::{Relation, RelationColumn};
use crate::types::keeps_spelling;

pub struct Evolved {
    pub table: Table,
    /// With the reason, for the log.
    pub copy: Option<(Purpose, &'static str)>,
}

impl Evolved {
    fn new(old: &Table, table: Table, repair: Option<&'static str>) -> Self {
        let repair = repair.or((old.schema.key_ids() != table.schema.key_ids()).then_some("its key has changed"));
        Self { table, copy: repair.map(|reason| (Purpose::Repair, reason)) }
    }
}

/// Whether rows in this layout can be read with the table as it is.
pub fn fits(table: &Table, relation: &Relation) -> bool {
    let shows_key = !relation.has_full_identity && relation.columns.iter().any(|column| column.in_identity);
    let is_same = |(index, column): (usize, &RelationColumn)| {
        let name = &table.schema.columns[index].name;
        let attribute = &table.attributes[index];
        (name, attribute.type_oid, attribute.typmod) == (&column.name, column.type_oid, column.typmod)
            && (!shows_key || column.in_identity == table.schema.key.contains(&index))
    };
    relation.columns.len() == table.attributes.len() && relation.columns.iter().enumerate().all(is_same)
}

/// The table with the layout that the log shows. `now` is the same table in the catalog, and `types` has one for each column.
pub fn from_relation(old: &Table, relation: &Relation, now: Option<&CatalogTable>, types: Vec<ColumnType>) -> Evolved {
    let traced = trace(old, &relation.columns, now.map(|now| &now.facts));
    let is_certain = traced.iter().all(|traced| traced.number.is_some() && !traced.is_doubtful);
    let is_claimed = |number: i16| traced.iter().any(|traced| traced.number == Some(number));
    let now = now.map(|now| &now.table);
    let mut table = Table { attributes: Vec::new(), ..old.clone() };
    let unclaimed = old.numbered_columns().filter(|(number, _)| !is_certain && !is_claimed(*number));
    table.mislaid = unclaimed.map(|(number, column)| (number, column.clone())).collect();

    let mut columns = Vec::new();
    for ((column, traced), ty) in relation.columns.iter().zip(&traced).zip(types) {
        let index_in = |table: &Table| {
            traced.number.and_then(|number| table.attributes.iter().position(|known| known.number == Some(number)))
        };
        let mislaid = traced.number.and_then(|number| old.mislaid.get(&number));
        let namesake = position(old, &column.name).filter(|&index| match old.attributes[index].number {
            Some(number) => traced.number.is_none() && !is_claimed(number),
            None => mislaid.is_none() && !columns.iter().any(|taken: &Column| taken.id == old.schema.columns[index].id),
        });
        let current =
            now.and_then(|now| index_in(now).map(|index| (&now.schema.columns[index], &now.attributes[index])));
        let previous = index_in(old).or(namesake).map(|index| (&old.schema.columns[index], &old.attributes[index]));
        let alike = [previous, current]
            .into_iter()
            .flatten()
            .find(|(_, known)| (known.type_oid, known.typmod) == (column.type_oid, column.typmod));
        let known = previous.map(|(column, _)| column).or(mislaid);
        let free_id = known.map(|known| known.id).filter(|id| columns.iter().all(|taken| taken.id != *id));
        let id = free_id.unwrap_or_else(|| next_id(&mut table));
        let ty = alike.map_or(ty, |(column, _)| column.ty.clone());
        columns.push(Column {
            is_untraced: traced.is_doubtful || known.is_some_and(|known| known.is_untraced),
            ..Column::new(id, &column.name, ty, known.is_none_or(|known| known.nullable))
        });
        table.attributes.push(Attribute {
            number: traced.number,
            type_oid: column.type_oid,
            typmod: column.typmod,
            cast: alike.or(current).or(previous).map_or_else(String::new, |(_, known)| known.cast.clone()),
            version: previous.and_then(|(_, known)| known.version),
            labels: alike.map(|(_, known)| known.labels.clone()).unwrap_or_default(),
            members: alike.map(|(_, known)| known.members.clone()).unwrap_or_default(),
            comparison: alike.and_then(|(_, known)| known.comparison.clone()),
        });
        table.is_retyped |= previous.is_some_and(|(_, known)| !keeps_spelling(known.type_oid, column.type_oid));
    }

    let old_key = old.schema.key_ids().into_iter().map(|id| columns.iter().position(|column| column.id == id));
    let mut key: Vec<usize> = old_key.collect::<Option<_>>().unwrap_or_default();
    let identity: Vec<usize> = (0..columns.len()).filter(|&index| relation.columns[index].in_identity).collect();
    let is_same_key = identity.len() == key.len() && identity.iter().all(|index| key.contains(index));
    if !relation.has_full_identity && !identity.is_empty() && !is_same_key {
        // The log does not tell the order of a key's columns.
        key = identity;
        key.sort_by_key(|&index| {
            now.and_then(|now| now.schema.key_columns().position(|column| column.name == columns[index].name))
        });
    }
    table.schema = Arc::new(TableSchema { id: old.schema.id.clone(), columns, key });
    Evolved::new(old, table, (!is_certain).then_some("it was altered several times, and its columns cannot be traced"))
}

/// The table with these columns nullable, as a logged row has shown them to be.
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

/// The table as the catalog has it. The log must have passed the moment at which the catalog was read.
/// `unlogged` is what [`crate::evolve::unlogged::find_changes`] has found.
pub fn from_catalog(old: &Table, found: &CatalogTable, unlogged: Option<&'static str>) -> Evolved {
    let now = &found.table;
    let is_replaced = now.oid != old.oid;
    let origin = |(column, attribute): (&Column, &Attribute)| {
        let by_number = old.attributes.iter().position(|known| !is_replaced && known.number == attribute.number);
        let is_mislaid = attribute.number.is_some_and(|number| old.mislaid.contains_key(&number));
        let is_unnumbered = |index: usize| old.attributes[index].number.is_none() && !is_mislaid;
        by_number.or(position(old, &column.name).filter(|&index| is_replaced || is_unnumbered(index)))
    };
    let origins: Vec<Option<usize>> = now.schema.columns.iter().zip(&now.attributes).map(origin).collect();

    let last_column_id = old.last_column_id;
    let truncated_by = old.truncated_by;
    let since = old.since;
    let mut table = Table { last_column_id, truncated_by, since, ..now.clone() };
    let mut schema = (*now.schema).clone();
    let has_unnumbered = !is_replaced && old.attributes.iter().any(|attribute| attribute.number.is_none());
    let mislaid = |attribute: &Attribute| attribute.number.and_then(|number| old.mislaid.get(&number));
    let mut taken: Vec<u32> = now.attributes.iter().filter_map(mislaid).map(|column| column.id).collect();
    if is_replaced {
        taken.clear();
    }
    for ((column, attribute), origin) in schema.columns.iter_mut().zip(&now.attributes).zip(&origins) {
        let matched = origin.map(|index| &old.schema.columns[index]).filter(|known| !taken.contains(&known.id));
        let known = mislaid(attribute).filter(|_| !is_replaced).or(matched);
        column.id = known.map_or_else(|| next_id(&mut table), |known| known.id);
        // A column that is new by its number may be one that the log showed under another name.
        column.is_untraced = known.map_or(has_unnumbered, |known| known.is_untraced);
        taken.push(column.id);
    }
    // A key that the log has shown keeps the order that its records have had since.
    let is_reordered = schema.key.len() == old.schema.key.len()
        && schema.key_columns().all(|column| old.schema.key_ids().contains(&column.id));
    if is_reordered {
        schema.key = old
            .schema
            .key_ids()
            .iter()
            .filter_map(|id| schema.columns.iter().position(|column| column.id == *id))
            .collect();
    }
    table.schema = Arc::new(schema);

    let pairs = || {
        now.attributes
            .iter()
            .zip(&origins)
            .map(|(attribute, origin)| (attribute, origin.map(|index| &old.attributes[index])))
    };
    // TRUNCATE and ALTER in one transaction cannot be told apart.
    let truncation = truncated_by.filter(|_| now.attributes.iter().all(|attribute| attribute.version != truncated_by));
    let is_truncated = |leaf: &Leaf| truncation.is_some_and(|truncation| leaf.versions.contains(&truncation));
    // A table's first file has the number of its oid.
    let is_rewritten =
        found.facts.leaves.iter().any(|leaf| {
            old.leaves.get(&leaf.oid).map_or(leaf.oid, |known| known.file) != leaf.file && !is_truncated(leaf)
        });
    let is_detached =
        |(oid, known): (&u32, &Storage)| now.leaves.get(oid).is_none_or(|leaf| leaf.attachment != known.attachment);
    let has_lost_leaf =
        old.leaves.iter().any(is_detached) || old.new_leaves.iter().any(|oid| !now.leaves.contains_key(oid));
    let is_altered = pairs().any(|(attribute, before)| before.is_none_or(|before| before.version != attribute.version));
    let has_lost_label = |(attribute, before): (&Attribute, Option<&Attribute>)| {
        before.is_some_and(|before| {
            before.type_oid == attribute.type_oid && before.labels.iter().any(|label| !attribute.labels.contains(label))
        })
    };
    let has_lost_member = |(attribute, before): (&Attribute, Option<&Attribute>)| {
        before.is_some_and(|before| before.members.iter().any(|member| !attribute.members.contains(member)))
    };
    let is_retyped = |(attribute, before): (&Attribute, Option<&Attribute>)| {
        before.is_some_and(|before| !keeps_spelling(before.type_oid, attribute.type_oid))
    };
    let has_new_key = (old.key_constraint.is_some() && now.key_constraint != old.key_constraint)
        || now.key_index.zip(old.key_index).is_some_and(|(now, old)| now.replaces(old));
    let is_republished = old.membership_versions.is_some() && now.membership_versions != old.membership_versions;
    let reuses_name =
        |(column, origin): (&Column, &Option<usize>)| origin.is_none() && position(old, &column.name).is_some();
    let reasons = [
        (is_replaced, "another table has taken its name"),
        (now.membership != old.membership, "it was out of the publication for a while"),
        (is_republished, "its publication was altered, or it was out of its published schema for a while"),
        (has_lost_leaf, "a partition was detached or dropped"),
        (is_rewritten && is_altered, "ALTER TABLE rewrote its rows"),
        (is_rewritten && now.is_partitioned, "a partition was truncated or rewritten"),
        (unlogged.is_some(), unlogged.unwrap_or_default()),
        (old.is_retyped || pairs().any(is_retyped), "a column's new type may spell its values differently"),
        (pairs().any(has_lost_member), "a composite type of its columns was altered"),
        (has_new_key && old.schema.key_ids() == table.schema.key_ids(), "its key was dropped and added again"),
        (pairs().any(has_lost_label), "a label of an enum was renamed"),
        (now.schema.columns.iter().zip(&origins).any(reuses_name), "a new column has the name of an old one"),
    ];
    let mut evolved = Evolved::new(old, table, reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason)));

    let fills_old_rows = |number| {
        let mut filled = found
            .facts
            .columns
            .iter()
            .filter(|column| column.fills_old_rows || old.unpublished.contains(&column.number));
        filled.any(|column| Some(column.number) == number)
    };
    if pairs().any(|(attribute, before)| {
        before.is_none_or(|before| before.version.is_none()) && fills_old_rows(attribute.number)
    }) {
        evolved.copy.get_or_insert((Purpose::Backfill, "a column was added with a default"));
    }
    evolved
}

fn position(table: &Table, name: &str) -> Option<usize> {
    table.schema.columns.iter().position(|column| column.name == name)
}

fn next_id(table: &mut Table) -> u32 {
    table.last_column_id += 1;
    table.last_column_id
}
