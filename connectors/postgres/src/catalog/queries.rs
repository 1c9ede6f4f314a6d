//! The SQL that reads the catalog. None of it waits for a lock on a table.

use crate::client::sql;

/// Lists every table that is not the system's, with the partitioned tables that it is a part of.
pub const TABLE_NAMES: &str = "
    SELECT c.oid::int8, nspname AS namespace, relname AS name,
           ARRAY(SELECT relid::oid::int8 FROM pg_partition_ancestors(c.oid) WHERE relispartition AND relid <> c.oid) AS ancestors
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p') AND nspname <> 'information_schema' AND nspname !~ '^pg_'";

/// Gives the [`super::TableFacts`] of the tables whose oids are in `$1`. `$2` is the name of the publication, and `$3` says
/// whether a publication that we create would publish generated columns.
///
/// A deferrable key does not count as a key, since two rows may share it for a while.
const TABLE_FACTS: &str = r#"
    WITH RECURSIVE partition_keys AS (
        SELECT partrelid, attname, key_type FROM pg_partitioned_table
        JOIN pg_attribute ON (attrelid, attnum, attcollation) = (partrelid, partattrs[0], partcollation[0])
        JOIN pg_opclass o ON o.oid = partclass[0] AND opcdefault
        LEFT JOIN pg_collation k ON k.oid = attcollation,
        LATERAL (SELECT CASE WHEN atttypid = ANY ('{int2,int4,int8}'::regtype[]) THEN 'integer'
                             WHEN atttypid = ANY ('{date,timestamp,timestamptz}'::regtype[]) THEN 'time'
                             WHEN atttypid = ANY ('{text,varchar}'::regtype[]) AND collisdeterministic
                                  AND current_setting('server_encoding') <> 'SQL_ASCII' THEN 'text' END AS key_type) t
        WHERE partnatts = 1 AND key_type IS NOT NULL),
    tree(root, oid, attachment, bounds) AS (
        SELECT oid, oid, 0::int8, '[]'::jsonb FROM unnest($1::oid[]) oid
        UNION ALL SELECT root, inhrelid, attachment + i.xmin::text::int8,
                         CASE WHEN key_type IS NULL THEN bounds ELSE bounds || jsonb_build_object(
                             'column', attname, 'key_type', key_type, 'text', pg_get_expr(relpartbound, 0)) END
                  FROM tree JOIN pg_inherits i ON inhparent = tree.oid AND NOT inhdetachpending
                  JOIN pg_class child ON child.oid = inhrelid AND relispartition
                  LEFT JOIN partition_keys ON partrelid = inhparent),
    leaves AS (
        SELECT root, l.oid::int8, l.oid::regclass::text AS sql_name, relfilenode::int8 AS file, attachment, bounds,
               ARRAY(SELECT r.xmin::text::int8 FROM pg_class r
                     WHERE r.oid = ANY (ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = l.oid) || l.oid)) AS versions,
               relreplident = 'f' AS has_full_identity,
               relkind = 'r' AND relpersistence = 'p' AS is_logged,
               ARRAY(SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid
                     WHERE indrelid = l.oid AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1])
                     AND indimmediate AND indisvalid
                     AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END) AS identity,
               (SELECT i.xmin::text::int8 FROM pg_inherits i, pg_type t
                WHERE inhrelid = l.oid AND t.oid = reltype AND t.xmin = i.xmin LIMIT 1) AS created_and_attached_by,
               EXISTS (SELECT FROM pg_attribute own JOIN pg_attribute system USING (attrelid)
                       WHERE attrelid = l.oid AND own.attinhcount > 0 AND system.attnum = -1
                       AND own.xmin = system.xmin AND own.cmin = system.cmin) AS is_created_as_partition,
               CASE WHEN reltuples > 0 THEN reltuples ELSE greatest(pg_stat_get_live_tuples(l.oid), 0) END::int8 AS estimated_rows
        FROM tree JOIN pg_class l USING (oid) WHERE relkind <> 'p'),
    families AS (
        SELECT root, json_agg(leaves ORDER BY oid) AS leaves, array_agg(oid::oid) AS oids FROM leaves GROUP BY root)
    SELECT c.oid::int8, nspname AS namespace, relname AS name, relkind = 'p' AS is_partitioned,
           relreplident = 'f' AS has_full_identity, has_table_privilege(c.oid, 'SELECT') AS can_select,
           has_column_privilege(c.oid, 'xmin', 'SELECT') AS can_select_xmin,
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
           (SELECT i.relname FROM pg_index JOIN pg_class i ON i.oid = indexrelid
            WHERE indrelid = c.oid AND c.relkind = 'r' AND indisunique AND NOT indisprimary AND indimmediate AND indisvalid
            AND indpred IS NULL AND indexprs IS NULL
            AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum = ANY (indkey::int2[])
                            AND (NOT attnotnull OR attgenerated <> ''))
            ORDER BY indnkeyatts, i.relname LIMIT 1) AS spare_key_index,
           ARRAY(SELECT json_build_object('namespace', s.nspname, 'name', child.relname) FROM pg_inherits
                 JOIN pg_class child ON child.oid = inhrelid JOIN pg_namespace s ON s.oid = child.relnamespace
                 WHERE inhparent = c.oid AND NOT child.relispartition AND child.relpersistence <> 't' ORDER BY child.oid) AS children,
           EXISTS (SELECT FROM pg_publication_rel r WHERE r.oid = member.oid AND prpubid = p.oid) AS is_listed,
           pg_snapshot_xmax(pg_current_snapshot())::text::int8 % 4294967296 AS next_transaction,
           (SELECT COALESCE(json_agg(a ORDER BY number), '[]') FROM (
                SELECT attnum AS number, attname AS name, atttypid::int8 AS type_oid, atttypmod AS typmod,
                       attndims AS dimensions, NOT attnotnull AS nullable, a.xmin::text::int8 AS version,
                       /* cast */ AS "cast",
                       COALESCE(has_column_privilege(c.oid, attnum, 'SELECT'), false) AS can_select,
                       (SELECT description FROM pg_description
                        WHERE (objoid, classoid, objsubid) = (c.oid, 'pg_class'::regclass, attnum::int)
                        AND (getdatabaseencoding() <> 'SQL_ASCII' OR description !~ '[^ -~]')) AS comment,
                       attgenerated = 'v' OR attgenerated = 's' AND NOT COALESCE(
                           attnum = ANY (member.column_list), to_jsonb(p) ->> 'pubgencols' = 's', $3) AS is_unpublished,
                       EXISTS (SELECT FROM pg_attribute m WHERE m.attrelid = ANY (oids) AND m.attname = a.attname
                               AND m.atthasmissing) AS fills_old_rows,
                       (SELECT min(missing[1]) FROM (
                            SELECT CASE WHEN m.atthasmissing THEN m.attmissingval::text::text[] END AS missing
                            FROM pg_attribute m JOIN pg_class leaf ON leaf.oid = m.attrelid AND leaf.relkind = 'r'
                            WHERE m.attrelid = ANY (oids) AND m.attname = a.attname) leaves
                        HAVING count(DISTINCT missing) = 1 AND bool_and(COALESCE(cardinality(missing), 0) = 1)
                        AND length(min(missing[1])) <= 1000
                        AND (getdatabaseencoding() <> 'SQL_ASCII' OR min(missing[1]) !~ '[^ -~]')) AS constant_default
                FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) a) AS columns,
           CASE WHEN member.oid IS NOT NULL THEN json_build_array(p.xmin::text::int8, (
                SELECT max(d.xmin::text::int8) FROM pg_depend d WHERE member.is_by_schema
                AND (classid, objid, objsubid, refclassid) = ('pg_class'::regclass, c.oid, 0, 'pg_namespace'::regclass)))
           END AS membership_versions,
           member.oid::int8 AS membership, COALESCE(member.has_row_filter, false) AS has_row_filter, member.column_list
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    LEFT JOIN families ON root = c.oid
    LEFT JOIN pg_publication p ON pubname = $2
    LEFT JOIN LATERAL (
        SELECT entry.oid, has_row_filter, column_list, is_by_schema, relid = c.oid AS is_direct
        FROM (SELECT c.oid AS relid UNION SELECT relid::oid FROM pg_partition_ancestors(c.oid)) line,
        LATERAL (SELECT p.oid, false AS has_row_filter, NULL::int2[] AS column_list, false AS is_by_schema
                 WHERE puballtables
                 UNION ALL SELECT r.oid, to_jsonb(r) ->> 'prqual' IS NOT NULL,
                                  translate(to_jsonb(r) ->> 'prattrs', '[]', '{}')::int2[], false
                           FROM pg_publication_rel r WHERE prpubid = p.oid AND prrelid = relid
                 /* schemas */) entry
        ORDER BY is_direct, entry.oid LIMIT 1
    ) member ON CASE WHEN pubviaroot THEN member.is_direct ELSE relkind <> 'p' END
    WHERE c.oid = ANY ($1::oid[]) ORDER BY nspname, relname"#;

/// From PostgreSQL 15 on, a publication can take a whole schema.
const PUBLISHED_SCHEMAS: &str = "UNION ALL SELECT s.oid, false, NULL, true FROM pg_publication_namespace s
    WHERE pnpubid = p.oid AND pnnspid = (SELECT relnamespace FROM pg_class WHERE oid = relid)";

pub const PUBLISHED_SCHEMAS_VERSION: i32 = 150_000;

/// Completes [`TABLE_FACTS`] for a server of this version.
pub fn table_facts(version: i32) -> String {
    let schemas = if version >= PUBLISHED_SCHEMAS_VERSION { PUBLISHED_SCHEMAS } else { "" };
    TABLE_FACTS.replace("/* cast */", sql::CAST).replace("/* schemas */", schemas)
}
