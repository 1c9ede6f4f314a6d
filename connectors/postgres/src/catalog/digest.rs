//! Short texts that change whenever the catalog does, and cost far less than describing every table.

use pipeline_api::Result;

use super::queries::PUBLISHED_SCHEMAS_VERSION;
use crate::client::{Session, Statement};

/// The catalogs that [`super::discover`] and the publications are read from. Oids under 16384 are the system's.
const CATALOGS: [&str; 12] = [
    "pg_class WHERE relpersistence <> 't'",
    "pg_attribute WHERE attrelid >= 16384 AND attnum > 0",
    "pg_index",
    "pg_inherits",
    "pg_constraint",
    "pg_namespace",
    "pg_type WHERE oid >= 16384",
    "pg_enum",
    "pg_collation WHERE oid >= 16384",
    "pg_description WHERE objoid >= 16384",
    "pg_publication",
    "pg_publication_rel",
];

/// Only a superuser may see the versions of roles, so this lists those whose rights we have.
const ROLES: &str =
    "(SELECT array_agg((oid, rolsuper, rolbypassrls) ORDER BY oid) FROM pg_roles WHERE pg_has_role(oid, 'USAGE'))";

/// Every change of a catalog's row gives it the `xmin` of another transaction.
fn versions(catalog: &str) -> String {
    format!("(SELECT coalesce(sum(hashtext(xmin::text)), 0) FROM {catalog})")
}

pub async fn catalog_digest(session: &Session) -> Result<String> {
    let schemas = (session.version >= PUBLISHED_SCHEMAS_VERSION).then_some("pg_publication_namespace");
    let parts: Vec<String> = CATALOGS.into_iter().chain(schemas).map(versions).collect();
    session.value(Statement::frequent(format!("SELECT concat_ws(' ', {}, {ROLES})", parts.join(", "))), &[]).await
}

/// This changes when a partition is attached, detached or dropped.
pub async fn partitions_digest(session: &Session) -> Result<String> {
    session.value(Statement::frequent(format!("SELECT {}::text", versions("pg_inherits"))), &[]).await
}

/// This stays the same as long as no transaction that has written anything ends, on any database of the server.
pub async fn transactions_digest(session: &Session) -> Result<String> {
    session.value(Statement::frequent("SELECT pg_current_snapshot()::text".to_owned()), &[]).await
}
