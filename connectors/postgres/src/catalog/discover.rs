//! What the catalog says of the tables now. None of these queries waits for a lock on a table.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use pipeline_api::{Column, ColumnType, Result, TableId, TableSchema};
use serde::Deserialize;

use crate::catalog::{Attribute, Storage, Table};
use crate::client::Session;
use crate::client::sql;
use crate::config::PostgresConfig;
use crate::lsn::Lsn;
use crate::types::Types;

/// The first release that can publish generated columns.
pub const GENERATED_COLUMNS_VERSION: i32 = 180_000;

#[derive(Debug, Clone)]
pub struct CatalogTable {
    pub table: Table,
    pub facts: TableFacts,
}

#[derive(Debug, Clone, Deserialize)]
pub struct TableFacts {
    oid: u32,
    namespace: String,
    name: String,
    is_partitioned: bool,
    has_full_identity: bool,
    pub can_select: bool,
    pub can_use_schema: bool,
    pub is_owned: bool,
    pub hides_rows: bool,
    /// The `attnum`s of the index that identifies a row.
    key: Vec<i16>,
    /// The oid of that index's constraint, which REINDEX keeps.
    key_constraint: Option<u32>,
    key_index: Option<crate::catalog::KeyIndex>,
    /// The schema and the name of each table that inherits from it and is no partition.
    pub children: Vec<[String; 2]>,
    /// The publication names it or a parent, and does not just take all tables of a schema or the database.
    pub is_listed: bool,
    /// No transaction from this id on had ended when these facts were read.
    pub next_transaction: u32,
    pub columns: Vec<ColumnFacts>,
    /// The highest `attnum` that has been given out.
    pub last_number: i16,
    pub leaves: Vec<Leaf>,
    membership: Option<u32>,
    membership_versions: Option<(u32, Option<u32>)>,
    /// The publication has a row filter or a column list for it.
    pub is_filtered: bool,
}

#[derive(Debug, Clone, Deserialize)]
pub struct ColumnFacts {
    pub number: i16,
    pub name: String,
    type_oid: u32,
    typmod: i32,
    dimensions: i32,
    nullable: bool,
    cast: String,
    version: u32,
    /// It is generated, and the log leaves it out.
    pub is_unpublished: bool,
    /// It was added with a default, which old rows now read.
    pub fills_old_rows: bool,
}

/// A partition, or a plain table itself.
#[derive(Debug, Clone, Deserialize)]
pub struct Leaf {
    pub oid: u32,
    pub sql_name: String,
    pub file: u32,
    attachment: u64,
    /// The transactions that last changed the `pg_class` rows of it and its indexes. A new file changes them all.
    pub versions: Vec<u32>,
    /// The columns of its identity index.
    pub identity: Vec<String>,
    pub has_full_identity: bool,
    pub is_logged: bool,
    /// The transaction that both created and attached it, if one did.
    pub born_attached_by: Option<u32>,
    /// It was created with PARTITION OF, and so has never had a row outside its parent.
    pub is_born_partition: bool,
    estimated_rows: u64,
}

impl CatalogTable {
    pub fn id(&self) -> &TableId {
        &self.table.schema.id
    }

    pub fn estimated_rows(&self) -> u64 {
        self.facts.leaves.iter().map(|leaf| leaf.estimated_rows).sum()
    }

    /// A key column that the log leaves out.
    pub fn unpublished_key_column(&self) -> Option<&ColumnFacts> {
        self.facts.columns.iter().find(|column| column.is_unpublished && self.facts.key.contains(&column.number))
    }
}

#[derive(Deserialize)]
struct Name {
    oid: u32,
    namespace: String,
    name: String,
    ancestors: Vec<u32>,
}

const NAMES: &str = "
    SELECT c.oid::int8, nspname AS namespace, relname AS name,
           ARRAY(SELECT relid::oid::int8 FROM pg_partition_ancestors(c.oid) WHERE relispartition AND relid <> c.oid) AS ancestors
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p') AND nspname <> 'information_schema' AND nspname !~ '^pg_'";

/// `$1` is the tables' oids and `$2` the publication. A deferrable key is no key, since rows may share it for a while.
const FACTS: &str = r#"
    WITH RECURSIVE tree(root, oid, attachment) AS (
        SELECT oid, oid, 0::int8 FROM unnest($1::oid[]) oid
        UNION ALL SELECT root, inhrelid, attachment + i.xmin::text::int8 FROM tree JOIN pg_inherits i ON inhparent = tree.oid
                  JOIN pg_class child ON child.oid = inhrelid AND relispartition),
    leaves AS (
        SELECT root, l.oid::int8, l.oid::regclass::text AS sql_name, relfilenode::int8 AS file, attachment,
               ARRAY(SELECT r.xmin::text::int8 FROM pg_class r
                     WHERE r.oid = ANY (ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = l.oid) || l.oid)) AS versions,
               relreplident = 'f' AS has_full_identity,
               relkind = 'r' AND relpersistence = 'p' AS is_logged,
               ARRAY(SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid
                     WHERE indrelid = l.oid AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1])
                     AND indimmediate AND indisvalid
                     AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END) AS identity,
               (SELECT i.xmin::text::int8 FROM pg_inherits i, pg_type t
                WHERE inhrelid = l.oid AND t.oid = reltype AND t.xmin = i.xmin LIMIT 1) AS born_attached_by,
               EXISTS (SELECT FROM pg_attribute own JOIN pg_attribute system USING (attrelid)
                       WHERE attrelid = l.oid AND own.attinhcount > 0 AND system.attnum = -1
                       AND own.xmin = system.xmin AND own.cmin = system.cmin) AS is_born_partition,
               CASE WHEN reltuples > 0 THEN reltuples ELSE greatest(pg_stat_get_live_tuples(l.oid), 0) END::int8 AS estimated_rows
        FROM tree JOIN pg_class l USING (oid) WHERE relkind <> 'p'),
    families AS (
        SELECT root, json_agg(leaves ORDER BY oid) AS leaves, array_agg(oid::oid) AS oids FROM leaves GROUP BY root)
    SELECT c.oid::int8, nspname AS namespace, relname AS name, relkind = 'p' AS is_partitioned,
           relreplident = 'f' AS has_full_identity, has_table_privilege(c.oid, 'SELECT') AS can_select,
           has_schema_privilege(n.oid, 'USAGE') AS can_use_schema, pg_has_role(relowner, 'USAGE') AS is_owned,
           row_security_active(c.oid) AS hides_rows, relnatts AS last_number, COALESCE(families.leaves, '[]') AS leaves,
           COALESCE((SELECT (indkey::int2[])[0:indnkeyatts - 1] FROM pg_index
                     WHERE indrelid = c.oid AND indimmediate AND indisvalid
                     AND (indisprimary OR indisreplident AND relreplident = 'i')
                     ORDER BY indisreplident AND relreplident = 'i' DESC LIMIT 1), '{}') AS key,
           (SELECT k.oid::int8 FROM pg_index JOIN pg_constraint k ON conindid = indexrelid AND conrelid = indrelid
            WHERE indrelid = c.oid AND contype IN ('p', 'u') AND (indisprimary OR indisreplident AND relreplident = 'i')
            ORDER BY indisreplident AND relreplident = 'i' DESC LIMIT 1) AS key_constraint,
           (SELECT json_build_object('oid', indexrelid::int8, 'table_version', c.xmin::text::int8) FROM pg_index
            WHERE indrelid = c.oid AND indisreplident AND relreplident = 'i' LIMIT 1) AS key_index,
           ARRAY(SELECT json_build_array(s.nspname, child.relname) FROM pg_inherits
                 JOIN pg_class child ON child.oid = inhrelid JOIN pg_namespace s ON s.oid = child.relnamespace
                 WHERE inhparent = c.oid AND NOT child.relispartition AND child.relpersistence <> 't' ORDER BY child.oid) AS children,
           EXISTS (SELECT FROM pg_publication_rel r WHERE r.oid = member.oid AND prpubid = p.oid) AS is_listed,
           pg_snapshot_xmax(pg_current_snapshot())::text::int8 % 4294967296 AS next_transaction,
           (SELECT COALESCE(json_agg(a ORDER BY number), '[]') FROM (
                SELECT attnum AS number, attname AS name, atttypid::int8 AS type_oid, atttypmod AS typmod,
                       attndims AS dimensions, NOT attnotnull AS nullable, a.xmin::text::int8 AS version,
                       /* cast */ AS "cast",
                       attgenerated = 'v' OR attgenerated = 's' AND NOT COALESCE(to_jsonb(p) ->> 'pubgencols' = 's', $3)
                           AS is_unpublished,
                       EXISTS (SELECT FROM pg_attribute m WHERE m.attrelid = ANY (oids) AND m.attname = a.attname
                               AND m.atthasmissing) AS fills_old_rows
                FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) a) AS columns,
           CASE WHEN member.oid IS NOT NULL THEN json_build_array(p.xmin::text::int8, (
                SELECT max(d.xmin::text::int8) FROM pg_depend d WHERE member.is_by_schema
                AND (classid, objid, objsubid, refclassid) = ('pg_class'::regclass, c.oid, 0, 'pg_namespace'::regclass)))
           END AS membership_versions,
member.oid::int8 AS membership, COALESCE(member.is_filtered, false) AS is_filtered
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    LEFT JOIN families ON root = c.oid
    LEFT JOIN pg_publication p ON pubname = $2
    LEFT JOIN LATERAL (
        SELECT entry.oid, is_filtered, is_by_schema, relid = c.oid AS is_direct
        FROM (SELECT c.oid AS relid UNION SELECT relid::oid FROM pg_partition_ancestors(c.oid)) line,
        LATERAL (SELECT p.oid, false AS is_filtered, false AS is_by_schema WHERE puballtables
                 UNION ALL SELECT r.oid, COALESCE(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL, false
                           FROM pg_publication_rel r WHERE prpubid = p.oid AND prrelid = relid
                 /* schemas */) entry
        ORDER BY is_direct, entry.oid LIMIT 1
    ) member ON CASE WHEN pubviaroot THEN member.is_direct ELSE relkind <> 'p' END
    WHERE c.oid = ANY ($1::oid[]) ORDER BY nspname, relname"#;

/// From PostgreSQL 15 on, a publication can take a whole schema.
const PUBLISHED_SCHEMAS: &str = "UNION ALL SELECT s.oid, false, true FROM pg_publication_namespace s
    WHERE pnpubid = p.oid AND pnnspid = (SELECT relnamespace FROM pg_class WHERE oid = relid)";

/// The ids of all tables, and the facts of those that the file names. A partition of one of those is part of it.
pub async fn discover(session: &Session, config: &PostgresConfig) -> Result<Discovery> {
    let names: Vec<Name> = session.select(NAMES, &[]).await?;
    let ids: Vec<_> = names.iter().map(|name| config.table_id(&name.namespace, &name.name)).collect();
    let named: HashSet<u32> =
        names.iter().zip(&ids).filter(|(_, id)| config.capture.selects(id)).map(|(name, _)| name.oid).collect();
    let is_root = |name: &Name| named.contains(&name.oid) && !name.ancestors.iter().any(|oid| named.contains(oid));
    let (own, others): (Vec<_>, Vec<_>) =
        names.iter().zip(&ids).filter(|(name, _)| is_root(name)).partition(|(_, id)| config.capture.takes(id));
    let tables = describe(session, config, &own.iter().map(|(name, _)| name.oid).collect::<Vec<_>>()).await?;
    Ok(Discovery { elsewhere: others.into_iter().map(|(_, id)| id.clone()).collect(), ids, tables })
}

pub struct Discovery {
    /// Of all the database's tables.
    pub ids: Vec<TableId>,
    pub tables: Vec<CatalogTable>,
    /// Those that other shards capture.
    pub elsewhere: std::collections::BTreeSet<TableId>,
}

pub async fn describe(session: &Session, config: &PostgresConfig, oids: &[u32]) -> Result<Vec<CatalogTable>> {
    let query = FACTS
        .replace("/* cast */", sql::CAST)
        .replace("/* schemas */", if session.version >= 150_000 { PUBLISHED_SCHEMAS } else { "" });
    let would_publish_generated = session.version >= GENERATED_COLUMNS_VERSION;
    let tables: Vec<TableFacts> =
        session.select(&query, &[&oids, &config.publication, &would_publish_generated]).await?;
    let type_oids: HashSet<u32> =
        tables.iter().flat_map(|table| &table.columns).map(|column| column.type_oid).collect();
    let types = Types::load(session, type_oids.into_iter()).await?;
    Ok(tables.into_iter().map(|facts| CatalogTable { table: table_of(&facts, &types, config), facts }).collect())
}

fn table_of(facts: &TableFacts, types: &Types, config: &PostgresConfig) -> Table {
    let id = config.table_id(&facts.namespace, &facts.name);
    let published: Vec<_> = facts.columns.iter().filter(|column| !column.is_unpublished).collect();
    let column = |column: &&ColumnFacts| {
        let ty = if column.dimensions > 1 { ColumnType::Text } else { types.resolve(column.type_oid, column.typmod) };
        Column::new(
            column.number as u32,
            &column.name,
            config.capture.column_type(&id, &column.name, &ty),
            column.nullable,
        )
    };
    let attribute = |column: &&ColumnFacts| Attribute {
        number: Some(column.number),
        type_oid: column.type_oid,
        typmod: column.typmod,
        cast: column.cast.clone(),
        version: Some(column.version),
        labels: types.labels(column.type_oid),
        members: types.members(column.type_oid),
        comparison: types.comparison(column.type_oid),
    };
    let key = facts.key.iter().map(|number| published.iter().position(|column| column.number == *number));
    let key = key.collect::<Option<_>>().unwrap_or_default();
    let columns = published.iter().map(column).collect();
    Table {
        oid: facts.oid,
        schema: Arc::new(TableSchema { id, columns, key }),
        attributes: published.iter().map(attribute).collect(),
        last_column_id: facts.columns.last().map_or(0, |column| column.number as u32),
        last_number: facts.last_number,
        mislaid: BTreeMap::new(),
        key_constraint: facts.key_constraint,
        key_index: facts.key_index.filter(|_| facts.key_constraint.is_none()),
        is_retyped: false,
        renamed_to: None,
        is_partitioned: facts.is_partitioned,
        has_whole_old_rows: facts.has_full_identity && facts.leaves.iter().all(|leaf| leaf.has_full_identity),
        leaves: facts
            .leaves
            .iter()
            .map(|leaf| (leaf.oid, Storage { file: leaf.file, attachment: leaf.attachment }))
            .collect(),
        new_leaves: BTreeSet::new(),
        unpublished: facts.columns.iter().filter(|column| column.is_unpublished).map(|column| column.number).collect(),
        truncated_by: None,
        membership: facts.membership,
        membership_versions: facts.membership_versions,
        since: Lsn::default(),
    }
}
