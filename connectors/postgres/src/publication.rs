//! The publication. We alter only one that this pipeline has made, since any other may have subscribers of its own.

use pipeline_api::{Code, HeldBack, Problem, Result};
use serde::Deserialize;

use crate::catalog::{CatalogTable, GENERATED_COLUMNS_VERSION};
use crate::client::locks::{self, LockHolders};
use crate::client::{Session, Statement, sql};
use crate::config::PostgresConfig;

#[derive(Deserialize)]
pub struct Publication {
    /// This pipeline has made the publication, and may still alter it.
    pub is_ours: bool,
    /// It publishes inserts, updates, deletes and truncates.
    publishes_all_operations: bool,
    /// It publishes the changes of a partition under the name of the partitioned table.
    pub publishes_via_root: bool,
    /// The tables that it lists by name.
    members: Vec<Member>,
}

#[derive(Deserialize)]
struct Member {
    oid: u32,
    sql_name: String,
}

/// What [`Publication::set_tables`] has done.
#[derive(Default)]
pub struct Update {
    pub has_added: bool,
    /// The tables that could not be added, because someone has locked them. The next poll tries again.
    pub locked: Vec<HeldBack>,
}

/// How a statement that alters the publication has ended.
enum Alteration {
    Done,
    Blocked(LockHolders),
}

impl Publication {
    /// Makes the publication list exactly these tables, if it is ours. Each table has a transaction of its own, so that we
    /// never have one table's lock while we wait for another's.
    pub async fn set_tables(
        &self,
        session: &Session,
        config: &PostgresConfig,
        tables: &[CatalogTable],
    ) -> Result<Update> {
        let mut update = Update::default();
        if !self.is_ours {
            return Ok(update);
        }

        let name = sql::identifier(&config.publication);
        for member in &self.members {
            if tables.iter().any(|found| found.table.oid == member.oid) {
                continue;
            }
            let statement = format!("ALTER PUBLICATION {name} DROP TABLE ONLY {};", member.sql_name);
            if let Alteration::Blocked(holders) = alter(session, member.oid, &statement).await? {
                tracing::warn!("{} stays in the publication while {holders} locks it", member.sql_name);
            }
        }

        for found in tables {
            if self.members.iter().any(|member| member.oid == found.table.oid) {
                continue;
            }
            match alter(session, found.table.oid, &add_statement(config, found)).await? {
                Alteration::Done => update.has_added = true,
                Alteration::Blocked(holders) => update.locked.push(HeldBack {
                    table: found.id().clone(),
                    reason: format!("it cannot be published while {holders} locks it"),
                    fix: "let that end; a run tries again every few seconds".to_owned(),
                }),
            }
        }
        Ok(update)
    }

    /// Why the pipeline cannot read through this publication, if it cannot.
    pub fn problem(&self, config: &PostgresConfig) -> Option<Problem> {
        if self.publishes_all_operations {
            return None;
        }
        let name = &config.publication;
        let fix =
            format!("ALTER PUBLICATION {} SET (publish = 'insert, update, delete, truncate');", sql::identifier(name));
        let problem = Problem::error(format!("publication {name} leaves out some kinds of change"));
        Some(problem.fix(fix).with_code(Code::ServerSetting))
    }
}

pub async fn find(session: &Session, config: &PostgresConfig) -> Result<Option<Publication>> {
    let query = "
        SELECT COALESCE(obj_description(p.oid, 'pg_publication') = $2, false) AND pg_has_role(pubowner, 'USAGE')
               AND NOT pg_is_in_recovery() AS is_ours,
               pubinsert AND pubupdate AND pubdelete AND pubtruncate AS publishes_all_operations,
               pubviaroot AS publishes_via_root,
               ARRAY(SELECT json_build_object('oid', prrelid::int8, 'sql_name', prrelid::regclass::text)
                     FROM pg_publication_rel WHERE prpubid = p.oid) AS members
        FROM pg_publication p WHERE pubname = $1";
    Ok(session.select(Statement::frequent(query), &[&config.publication, &ownership_comment(config)]).await?.pop())
}

/// Creates the publication with no tables.
pub async fn create(session: &Session, config: &PostgresConfig) -> Result<()> {
    let create = create_statement(session, config, &[]);
    let name = sql::identifier(&config.publication);
    let comment = sql::literal(&ownership_comment(config));
    session.execute(format!("{create} COMMENT ON PUBLICATION {name} IS {comment}")).await?;
    tracing::info!("created publication {}", config.publication);
    Ok(())
}

pub async fn drop_if_ours(session: &Session, config: &PostgresConfig) -> Result<()> {
    if find(session, config).await?.is_some_and(|publication| publication.is_ours) {
        session.execute(format!("DROP PUBLICATION {}", sql::identifier(&config.publication))).await?;
    }
    Ok(())
}

/// This never says `FOR ALL TABLES`, since publishing a table with no replica identity makes the application's updates fail.
pub fn create_statement(session: &Session, config: &PostgresConfig, tables: &[CatalogTable]) -> String {
    let mut statement = format!("CREATE PUBLICATION {}", sql::identifier(&config.publication));
    if !tables.is_empty() {
        statement += " FOR TABLE ";
        statement += &sql::list(tables.iter().map(|found| found.table.sql_name()));
    }
    statement += " WITH (publish_via_partition_root = true";
    if session.version >= GENERATED_COLUMNS_VERSION {
        statement += ", publish_generated_columns = stored";
    }
    statement + ");"
}

pub fn add_statement(config: &PostgresConfig, found: &CatalogTable) -> String {
    format!("ALTER PUBLICATION {} ADD TABLE {};", sql::identifier(&config.publication), found.table.sql_name())
}

/// The comment by which a pipeline knows its own publication.
fn ownership_comment(config: &PostgresConfig) -> String {
    format!("managed by pipeline {}", config.pipeline)
}

/// Runs a statement that needs a lock on the table with this oid.
async fn alter(session: &Session, oid: u32, statement: &str) -> Result<Alteration> {
    if session.try_execute(statement).await? {
        return Ok(Alteration::Done);
    }

    let holders = LockHolders::find(session, &[oid], locks::BLOCKING_PUBLISHING).await?;
    // Autovacuum gives way, but only to someone who has waited for `deadlock_timeout`.
    if holders.are_autovacuum() && session.try_execute(format!("SET LOCAL lock_timeout = '1.5s'; {statement}")).await? {
        return Ok(Alteration::Done);
    }
    Ok(Alteration::Blocked(holders))
}
