//! The publication. Only one that this pipeline made is ever altered, since others may have subscribers of their own.

use pipeline_api::{HeldBack, Problem, Result};
use serde::Deserialize;

use crate::catalog::{CatalogTable, GENERATED_COLUMNS_VERSION};
use crate::client::Session;
use crate::client::locks::{self, Holders};
use crate::client::sql;
use crate::config::PostgresConfig;

#[derive(Deserialize)]
pub struct Publication {
    pub is_ours: bool,
    publishes_everything: bool,
    pub publishes_via_root: bool,
    tables: Vec<Member>,
}

#[derive(Deserialize)]
struct Member {
    oid: u32,
    sql_name: String,
}

/// The comment that marks a publication as this pipeline's own.
fn signature(config: &PostgresConfig) -> String {
    format!("managed by pipeline {}", config.pipeline)
}

pub async fn find(session: &Session, config: &PostgresConfig) -> Result<Option<Publication>> {
    let query = "
        SELECT COALESCE(obj_description(p.oid, 'pg_publication') = $2, false) AND pg_has_role(pubowner, 'USAGE') AS is_ours,
               pubinsert AND pubupdate AND pubdelete AND pubtruncate AS publishes_everything, pubviaroot AS publishes_via_root,
               ARRAY(SELECT json_build_object('oid', prrelid::int8, 'sql_name', prrelid::regclass::text)
                     FROM pg_publication_rel WHERE prpubid = p.oid) AS tables
        FROM pg_publication p WHERE pubname = $1";
    Ok(session.select(query, &[&config.publication, &signature(config)]).await?.pop())
}

/// Never `FOR ALL TABLES`: publishing a table that has no replica identity makes its application's updates fail.
pub fn create_statement(session: &Session, config: &PostgresConfig, tables: &[&CatalogTable]) -> String {
    let names = sql::list(tables.iter().map(|found| found.table.sql_name()));
    let generated =
        if session.version >= GENERATED_COLUMNS_VERSION { ", publish_generated_columns = stored" } else { "" };
    format!(
        "CREATE PUBLICATION {}{}{names} WITH (publish_via_partition_root = true{generated});",
        sql::identifier(&config.publication),
        if names.is_empty() { "" } else { " FOR TABLE " },
    )
}

pub fn add_statement(config: &PostgresConfig, found: &CatalogTable) -> String {
    format!("ALTER PUBLICATION {} ADD TABLE {};", sql::identifier(&config.publication), found.table.sql_name())
}

pub async fn create(session: &Session, config: &PostgresConfig) -> Result<()> {
    let name = sql::identifier(&config.publication);
    let comment = sql::literal(&signature(config));
    session
        .execute(&format!("{} COMMENT ON PUBLICATION {name} IS {comment}", create_statement(session, config, &[])))
        .await?;
    tracing::info!("created publication {}", config.publication);
    Ok(())
}

pub async fn drop_if_ours(session: &Session, config: &PostgresConfig) -> Result<()> {
    match find(session, config).await? {
        Some(Publication { is_ours: true, .. }) => {
            session.execute(&format!("DROP PUBLICATION {}", sql::identifier(&config.publication))).await
        }
        _ => Ok(()),
    }
}

#[derive(Default)]
pub struct Alignment {
    pub has_changed: bool,
    /// The tables that could not be added. The next survey tries again.
    pub locked: Vec<HeldBack>,
}

/// Runs a statement that locks one table, and returns who holds that lock if it was not to be had.
async fn alter(session: &Session, oid: u32, statement: &str) -> Result<Option<Holders>> {
    if session.try_execute(statement).await? {
        return Ok(None);
    }
    let holders = Holders::of(session, &[oid], locks::AGAINST_PUBLISHING).await?;
    // Autovacuum gives way, but only to someone who has waited for `deadlock_timeout`.
    if holders.are_autovacuum() && session.try_execute(&format!("SET LOCAL lock_timeout = '1.5s'; {statement}")).await?
    {
        return Ok(None);
    }
    Ok(Some(holders))
}

impl Publication {
    /// Makes it hold exactly these tables, if it is ours. Each has a transaction of its own, so that we never hold one
    /// table's lock while we wait for another's.
    pub async fn align(
        &self,
        session: &Session,
        config: &PostgresConfig,
        tables: &[CatalogTable],
    ) -> Result<Alignment> {
        let mut alignment = Alignment::default();
        if !self.is_ours {
            return Ok(alignment);
        }
        let name = sql::identifier(&config.publication);
        for member in self.tables.iter().filter(|member| !tables.iter().any(|found| found.table.oid == member.oid)) {
            let statement = format!("ALTER PUBLICATION {name} DROP TABLE ONLY {};", member.sql_name);
            if let Some(holders) = alter(session, member.oid, &statement).await? {
                tracing::warn!("{} stays in the publication while {} locks it", member.sql_name, holders.describe());
            }
        }
        for found in tables.iter().filter(|found| !self.tables.iter().any(|member| member.oid == found.table.oid)) {
            match alter(session, found.table.oid, &add_statement(config, found)).await? {
                None => alignment.has_changed = true,
                Some(holders) => alignment.locked.push(HeldBack {
                    table: found.id().clone(),
                    reason: format!("it cannot be published while {} locks it", holders.describe()),
                    fix: "let that end; a run tries again every few seconds".to_owned(),
                }),
            }
        }
        Ok(alignment)
    }

    pub fn refusal(&self, config: &PostgresConfig) -> Option<Problem> {
        let name = &config.publication;
        let fix =
            format!("ALTER PUBLICATION {} SET (publish = 'insert, update, delete, truncate');", sql::identifier(name));
        (!self.publishes_everything)
            .then(|| Problem::error(format!("publication {name} leaves out some kinds of change")).fix(fix))
    }
}
