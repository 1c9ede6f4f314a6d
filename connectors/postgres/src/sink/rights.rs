//! Finds the grants that the sink's user lacks.

use pipeline_api::{Problem, Result};
use pipeline_sql::Right;
use serde::Deserialize;

use super::catalog::SEQUENCE;
use crate::client::Session;

/// Each row has a missing right, as the middle of a GRANT.
const MISSING: &str = "
    SELECT DISTINCT missing.privilege, quote_ident(current_user) AS role
    FROM unnest($1::text[], $2::text[], $3::text[]) wanted (action, schema, name)
    LEFT JOIN pg_namespace n ON nspname = wanted.schema::name
    LEFT JOIN pg_class c ON relnamespace = n.oid AND relname = wanted.name::name AND action = 'write',
    LATERAL (
        SELECT format('TEMPORARY ON DATABASE %I', current_database())
        WHERE action = 'temporary' AND NOT has_database_privilege(current_database(), 'TEMPORARY')
        UNION ALL SELECT format('CREATE ON DATABASE %I', current_database())
        WHERE action = 'create' AND n.oid IS NULL AND NOT has_database_privilege(current_database(), 'CREATE')
        UNION ALL SELECT format('USAGE, CREATE ON SCHEMA %I', nspname)
        WHERE action = 'create' AND NOT (has_schema_privilege(n.oid, 'CREATE') AND has_schema_privilege(n.oid, 'USAGE'))
        UNION ALL SELECT format('USAGE ON SCHEMA %I', nspname) WHERE action = 'write' AND NOT has_schema_privilege(n.oid, 'USAGE')
        UNION ALL SELECT format('SELECT, INSERT, UPDATE, DELETE ON %I.%I', nspname, relname)
        WHERE EXISTS (SELECT FROM unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) each WHERE NOT has_table_privilege(c.oid, each))
        UNION ALL SELECT format('SELECT, UPDATE ON SEQUENCE %s', s.name)
        FROM pg_attribute a, LATERAL (/* sequence */) s (name)
        WHERE attrelid = c.oid AND NOT (has_sequence_privilege(s.name, 'SELECT') AND has_sequence_privilege(s.name, 'UPDATE'))
    ) missing (privilege)
    ORDER BY 1";

#[derive(Deserialize)]
struct Missing {
    privilege: String,
    role: String,
}

pub async fn check(session: &Session, server: &str, rights: &[Right]) -> Result<Vec<Problem>> {
    let mut actions = Vec::new();
    let mut schemas = Vec::new();
    let mut names = Vec::new();
    for right in rights {
        let (action, schema, name) = match right {
            Right::Create(table) => ("create", &table.schema, table.name.as_str()),
            Right::Write(table) => ("write", &table.schema, table.name.as_str()),
            Right::Temporary(schema) => ("temporary", schema, ""),
        };
        actions.push(action);
        schemas.push(schema);
        names.push(name);
    }

    let missing: Vec<Missing> =
        session.select(MISSING.replace("/* sequence */", SEQUENCE), &[&actions, &schemas, &names]).await?;
    let problem = |Missing { privilege, role }| {
        Problem::error(format!("{role} lacks a right that the sink needs in {server}"))
            .fix(format!("GRANT {privilege} TO {role};"))
    };
    Ok(missing.into_iter().map(problem).collect())
}
