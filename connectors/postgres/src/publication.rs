//! The publication. Only one that this pipeline made is ever altered, since others may have subscribers of their own.

use pipeline_api::{Problem, Result};
use serde::Deserialize;

use crate::catalog::{Found, GENERATED_COLUMNS_VERSION};
use crate::config::PostgresConfig;
use crate::connect::Session;
use crate::sql;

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
pub fn create_statement(session: &Session, config: &PostgresConfig, tables: &[&Found]) -> String {
    let names = sql::list(tables.iter().map(|found| found.table.sql_name()));
    let generated =
        if session.version >= GENERATED_COLUMNS_VERSION { ", publish_generated_columns = stored" } else { "" };
    format!(
        "CREATE PUBLICATION {}{}{names} WITH (publish_via_partition_root = true{generated});",
        sql::identifier(&config.publication),
        if names.is_empty() { "" } else { " FOR TABLE " },
    )
}

pub fn add_statement(config: &PostgresConfig, found: &Found) -> String {
    format!("ALTER PUBLICATION {} ADD TABLE {};", sql::identifier(&config.publication), found.table.sql_name())
}

pub async fn create(session: &Session, config: &PostgresConfig) -> Result<()> {
    let (name, comment) = (sql::identifier(&config.publication), sql::literal(&signature(config)));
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

impl Publication {
    /// Makes it hold exactly these tables, if it is ours. Returns whether that changed it.
    pub async fn hold(&self, session: &Session, config: &PostgresConfig, tables: &[Found]) -> Result<bool> {
        let name = sql::identifier(&config.publication);
        let surplus = self.tables.iter().filter(|member| !tables.iter().any(|found| found.table.oid == member.oid));
        let missing = tables.iter().filter(|found| !self.tables.iter().any(|member| member.oid == found.table.oid));
        let statements: Vec<String> = (surplus
            .map(|member| format!("ALTER PUBLICATION {name} DROP TABLE ONLY {};", member.sql_name)))
        .chain(missing.map(|found| add_statement(config, found)))
        .filter(|_| self.is_ours)
        .collect();
        // In parts, because each table takes a place in the server's lock table until the commit.
        for part in statements.chunks(200) {
            session.execute(&part.concat()).await?;
        }
        Ok(!statements.is_empty())
    }

    pub fn refusal(&self, config: &PostgresConfig) -> Option<Problem> {
        let name = &config.publication;
        let fix =
            format!("ALTER PUBLICATION {} SET (publish = 'insert, update, delete, truncate');", sql::identifier(name));
        (!self.publishes_everything)
            .then(|| Problem::error(format!("publication {name} leaves out some kinds of change")).fix(fix))
    }
}
