//! Finds the tables that the file selects, and describes them as the catalog has them now.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use pipeline_api::{Column, ColumnType, Condition, Result, RowSet, TableId, TableSchema};
use serde::Deserialize;

use super::facts::{Bound, CatalogTable, ColumnFacts, Leaf, TableFacts};
use super::table::{Attribute, Excluded, Storage, Table};
use super::{bounds, queries};
use crate::client::{Session, Statement};
use crate::config::{PostgresConfig, PublicationKind};
use crate::lsn::Lsn;
use crate::types::Types;

/// The first release that can publish generated columns.
pub const GENERATED_COLUMNS_VERSION: i32 = 180_000;

pub struct Discovery {
    /// The ids of all the database's tables, selected or not.
    pub ids: Vec<TableId>,
    /// The selected tables that this shard captures.
    pub tables: Vec<CatalogTable>,
    /// The selected tables that other shards capture.
    pub elsewhere: BTreeSet<TableId>,
}

#[derive(Deserialize)]
struct TableName {
    oid: u32,
    namespace: String,
    name: String,
    /// The oids of the partitioned tables that this one is a part of.
    ancestors: Vec<u32>,
}

/// Finds the selected tables. A partition of a selected table is a part of that table, and is not listed by itself.
pub async fn discover(session: &Session, config: &PostgresConfig) -> Result<Discovery> {
    let names: Vec<TableName> = session.select(Statement::frequent(queries::TABLE_NAMES), &[]).await?;
    let ids: Vec<TableId> = names.iter().map(|name| config.table_id(&name.namespace, &name.name)).collect();
    let selected: HashSet<u32> =
        names.iter().zip(&ids).filter(|(_, id)| config.capture.selects(id)).map(|(name, _)| name.oid).collect();

    let mut own_oids = Vec::new();
    let mut elsewhere = BTreeSet::new();
    for (name, id) in names.iter().zip(&ids) {
        let has_selected_ancestor = name.ancestors.iter().any(|oid| selected.contains(oid));
        if !selected.contains(&name.oid) || has_selected_ancestor {
            continue;
        }
        if config.capture.takes(id) {
            own_oids.push(name.oid);
        } else {
            elsewhere.insert(id.clone());
        }
    }

    let tables = describe(session, config, &own_oids).await?;
    Ok(Discovery { ids, tables, elsewhere })
}

/// Describes the tables with these oids, in the order of their names. A table that has been dropped is left out.
pub async fn describe(session: &Session, config: &PostgresConfig, oids: &[u32]) -> Result<Vec<CatalogTable>> {
    let mut tables = read_facts(session, config, PublicationKind::AllChanges, oids).await?;
    let is_append_only =
        |facts: &TableFacts| config.capture.is_append_only(&config.table_id(&facts.namespace, &facts.name));
    let append_only: Vec<u32> = tables.extract_if(.., |facts| is_append_only(facts)).map(|facts| facts.oid).collect();
    if !append_only.is_empty() {
        tables.extend(read_facts(session, config, PublicationKind::Inserts, &append_only).await?);
        tables.sort_by(|left, right| (&left.namespace, &left.name).cmp(&(&right.namespace, &right.name)));
    }

    for facts in &mut tables {
        let id = config.table_id(&facts.namespace, &facts.name);
        for column in &mut facts.columns {
            column.excluded = config.excluded_column(facts.oid, &id, Some(column.number), &column.name);
        }
    }

    let type_oids: HashSet<u32> =
        tables.iter().flat_map(|table| &table.columns).map(|column| column.type_oid).collect();
    let types = Types::load(session, type_oids.into_iter()).await?;

    Ok(tables.into_iter().map(|facts| CatalogTable { table: table_of(&facts, &types, config), facts }).collect())
}

async fn read_facts(
    session: &Session,
    config: &PostgresConfig,
    kind: PublicationKind,
    oids: &[u32],
) -> Result<Vec<TableFacts>> {
    let query = Statement::frequent(queries::table_facts(session.version));
    let would_publish_generated = session.version >= GENERATED_COLUMNS_VERSION;
    session.select(query, &[&oids, &config.publication_name(kind), &would_publish_generated]).await
}

fn table_of(facts: &TableFacts, types: &Types, config: &PostgresConfig) -> Table {
    let id = config.table_id(&facts.namespace, &facts.name);
    let published: Vec<&ColumnFacts> = facts.captured_columns().collect();
    let columns = published.iter().map(|column| column_of(&id, column, types, config)).collect();

    // A key with a column that the log leaves out counts as no key.
    let index_of = |number: &i16| published.iter().position(|column| column.number == *number);
    let key: Option<Vec<usize>> = facts.key.iter().map(index_of).collect();

    let leaves = facts.leaves.iter().map(|leaf| (leaf.oid, Storage { file: leaf.file, attachment: leaf.attachment }));
    Table {
        oid: facts.oid,
        schema: Arc::new(TableSchema { id, columns, key: key.unwrap_or_default() }),
        attributes: published.iter().map(|column| attribute_of(column, types)).collect(),
        last_column_id: facts.columns.last().map_or(0, |column| column.number as u32),
        last_number: facts.last_number,
        unmatched_columns: BTreeMap::new(),
        key_constraint: facts.key_constraint,
        key_index: if facts.key_constraint.is_some() { None } else { facts.key_index },
        is_retyped: false,
        may_have_new_values: false,
        renamed_to: None,
        is_continued: false,
        is_partitioned: facts.is_partitioned,
        has_whole_old_rows: facts.has_full_identity && facts.leaves.iter().all(|leaf| leaf.has_full_identity),
        leaves: leaves.collect(),
        bounds: facts.leaves.iter().filter_map(|leaf| Some((leaf.oid, rows_of(leaf, &published)?))).collect(),
        new_leaves: BTreeSet::new(),
        excluded: excluded_of(facts),
        comments: published.iter().filter_map(|column| Some((column.number as u32, column.comment.clone()?))).collect(),
        defaults: BTreeMap::new(),
        defaulted: Vec::new(),
        unpublished: facts.unpublished_columns().map(|column| column.number).collect(),
        truncated_by: None,
        membership: facts.membership,
        membership_versions: facts.membership_versions,
        since: Lsn::default(),
    }
}

fn excluded_of(facts: &TableFacts) -> Vec<Excluded> {
    let logged = || facts.columns.iter().filter(|column| facts.is_logged(column));
    let excluded = |column: &ColumnFacts| {
        Some(Excluded {
            column: column.excluded.clone()?,
            number: Some(column.number),
            field: logged().position(|other| other.number == column.number),
        })
    };
    facts.columns.iter().filter_map(excluded).collect()
}

/// Returns `None` if no column tells which rows the leaf takes.
fn rows_of(leaf: &Leaf, columns: &[&ColumnFacts]) -> Option<RowSet> {
    let condition = |bound: &Bound| {
        let column = columns.iter().find(|column| column.name == bound.column)?;
        Some(Condition { column: column.number as u32, values: bounds::values(&bound.text, bound.key_type)? })
    };
    let rows = RowSet::meeting(leaf.bounds.iter().filter_map(condition).collect());
    (!rows.is_all()).then_some(rows)
}

fn column_of(table: &TableId, column: &ColumnFacts, types: &Types, config: &PostgresConfig) -> Column {
    let source_type =
        if column.dimensions > 1 { ColumnType::Text } else { types.resolve(column.type_oid, column.typmod) };
    let ty = config.capture.column_type(table, &column.name, &source_type);
    Column::new(column.number as u32, &column.name, ty, column.nullable)
}

fn attribute_of(column: &ColumnFacts, types: &Types) -> Attribute {
    Attribute {
        number: Some(column.number),
        type_oid: column.type_oid,
        typmod: column.typmod,
        cast: column.cast.clone(),
        version: Some(column.version),
        labels: types.labels(column.type_oid),
        members: types.members(column.type_oid),
        comparison: types.comparison(column.type_oid),
    }
}
