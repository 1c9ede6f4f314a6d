//! Reads from the catalog how the targets are defined.

use std::collections::BTreeMap;

use pipeline_api::Result;
use pipeline_sql::{ForeignKey, Generation, TableName, Target, TargetColumn, UniqueKey};
use serde::Deserialize;

use super::ddl::table;
use super::types::{Resolved, TypeCache};
use crate::client::{Session, Statement};

/// A partition may have keys of its own, and those count as its table's.
const TABLES: &str = "
    SELECT c.oid::int8, wanted.schema, wanted.name, c.relkind::text AS kind, c.relispartition AS is_partition,
        ARRAY(SELECT DISTINCT tgname::text FROM pg_trigger
              WHERE tgrelid = ANY (family.oids) AND NOT tgisinternal AND tgenabled IN ('O', 'A') ORDER BY 1) AS triggers,
        ARRAY(SELECT json_build_object(
                'name', attname, 'oid', atttypid::int8, 'typmod', atttypmod, 'declaration', format_type(atttypid, atttypmod),
                'is_nullable', NOT attnotnull, 'has_default', atthasdef OR attidentity <> '',
                'is_computed', attgenerated <> '', 'is_always_identity', attidentity = 'a', 'sequence', (/* sequence */))
              FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum) AS columns,
        ARRAY(SELECT json_build_object(
                'name', (SELECT relname FROM pg_class WHERE oid = indexrelid), 'is_primary', indisprimary AND indrelid = c.oid,
                'columns', CASE WHEN indisunique AND indexprs IS NULL AND indpred IS NULL
                           THEN /* names indrelid (indkey::int2[])[:indnkeyatts - 1] */ ELSE '{}' END)
              FROM pg_index WHERE indrelid = ANY (family.oids) AND (indisunique OR indisexclusion)
                AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = indexrelid) ORDER BY indexrelid) AS unique_keys,
        ARRAY(SELECT json_build_object(
                'child', /* root conrelid */, 'child_columns', /* names conrelid conkey */,
                'parent', /* root confrelid */, 'parent_columns', /* names confrelid confkey */,
                'follows_updates', confupdtype NOT IN ('a', 'r'))
              FROM pg_constraint WHERE contype = 'f' AND conparentid = 0
                AND oid IN (SELECT objid FROM pg_depend WHERE classid = 'pg_constraint'::regclass
                              AND refclassid = 'pg_class'::regclass AND refobjid = ANY (family.oids))
              ORDER BY oid) AS foreign_keys
    FROM unnest($1::text[], $2::text[]) wanted (schema, name)
    JOIN pg_namespace n ON nspname = wanted.schema::name
    JOIN pg_class c ON relnamespace = n.oid AND relname = wanted.name::name,
    LATERAL (SELECT c.oid || CASE WHEN c.relkind = 'p' THEN ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid)) END AS oids) family";

/// The sequence of an identity, or one that the default of the row `a` of `pg_attribute` draws from.
pub const SEQUENCE: &str = "
    SELECT seqrelid::regclass FROM pg_sequence WHERE (a.atthasdef OR a.attidentity <> '') AND seqincrement > 0 AND seqrelid = ANY (ARRAY(
        SELECT objid FROM pg_depend WHERE refclassid = 'pg_class'::regclass AND refobjid = a.attrelid AND refobjsubid = a.attnum AND deptype = 'i'
        UNION ALL
        SELECT refobjid FROM pg_attrdef d JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = d.oid
        WHERE adrelid = a.attrelid AND adnum = a.attnum))
    LIMIT 1";

fn query() -> String {
    let mut query = TABLES.replace("/* sequence */", SEQUENCE);
    for (table, numbers) in
        [("indrelid", "(indkey::int2[])[:indnkeyatts - 1]"), ("conrelid", "conkey"), ("confrelid", "confkey")]
    {
        let names = format!(
            "ARRAY(SELECT attname FROM unnest({numbers}) WITH ORDINALITY k (number, place) \
             JOIN pg_attribute ON attrelid = {table} AND attnum = number ORDER BY place)"
        );
        let root = format!(
            "(SELECT json_build_object('schema', (SELECT nspname FROM pg_namespace WHERE oid = r.relnamespace), 'name', r.relname) \
             FROM pg_class r WHERE r.oid = CASE WHEN {table} = ANY (family.oids) THEN c.oid ELSE COALESCE(pg_partition_root({table}), {table}) END)"
        );
        query = query
            .replace(&format!("/* names {table} {numbers} */"), &names)
            .replace(&format!("/* root {table} */"), &root);
    }
    query
}

#[derive(Deserialize)]
struct TableFacts {
    oid: u32,
    schema: String,
    name: String,
    kind: String,
    is_partition: bool,
    triggers: Vec<String>,
    columns: Vec<ColumnFacts>,
    unique_keys: Vec<UniqueKey>,
    foreign_keys: Vec<ForeignKey>,
}

#[derive(Deserialize)]
struct ColumnFacts {
    name: String,
    oid: u32,
    typmod: i32,
    declaration: String,
    is_nullable: bool,
    has_default: bool,
    is_computed: bool,
    is_always_identity: bool,
    sequence: Option<String>,
}

pub async fn describe(
    session: &Session,
    types: &mut TypeCache,
    names: &[TableName],
) -> Result<BTreeMap<TableName, Target>> {
    let (schemas, tables): (Vec<&str>, Vec<&str>) =
        names.iter().map(|name| (name.schema.as_str(), name.name.as_str())).unzip();
    let mut targets = BTreeMap::new();
    for facts in session.select::<TableFacts>(Statement::frequent(query()), &[&schemas, &tables]).await? {
        let mut columns = Vec::new();
        for column in facts.columns {
            let Resolved { ty, is_lossy } =
                types.resolve(session, column.oid, column.typmod, column.declaration).await?;
            let generation = match (column.is_computed, column.is_always_identity) {
                (true, _) => Generation::Computed,
                (false, true) => Generation::AlwaysIdentity,
                (false, false) => Generation::None,
            };
            let ColumnFacts { name, is_nullable, has_default, sequence, .. } = column;
            columns.push(TargetColumn { name, ty, is_nullable, has_default, generation, sequence, is_lossy });
        }

        let name = TableName { schema: facts.schema, name: facts.name };
        let obstacle = match facts.kind.as_str() {
            "r" | "p" => {
                facts.is_partition.then_some("it is a partition, so its rows would also be those of its parent")
            }
            _ => Some("it is a view, or something else that is not a table"),
        };
        let target = Target {
            own_rows: if facts.kind == "r" { format!("ONLY {}", table(&name)) } else { table(&name) },
            columns,
            unique_keys: facts.unique_keys,
            foreign_keys: facts.foreign_keys,
            row_id: vec!["tableoid".to_owned(), "ctid".to_owned()],
            triggers: facts.triggers,
            may_hide_triggers: false,
            obstacle: obstacle.map(str::to_owned),
            incarnation: facts.oid.into(),
        };
        targets.insert(name, target);
    }
    Ok(targets)
}
