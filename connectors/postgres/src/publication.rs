//! The publications. We alter only one that this pipeline has made, since any other may have subscribers of its own.

use pipeline_api::{Code, Error, HeldBack, Problem, Result};
use serde::Deserialize;

use crate::catalog::{CatalogTable, GENERATED_COLUMNS_VERSION};
use crate::client::locks::{self, LockHolders};
use crate::client::{Session, Statement, sql};
use crate::config::{PostgresConfig, PublicationKind};

/// The publications that the file needs, as far as they exist.
pub struct Publications(Vec<(PublicationKind, Publication)>);

impl Publications {
    pub async fn find(session: &Session, config: &PostgresConfig) -> Result<Self> {
        let mut found = Vec::new();
        for &kind in config.publication_kinds() {
            found.extend(find(session, config, kind).await?.map(|publication| (kind, publication)));
        }
        Ok(Self(found))
    }

    pub fn get(&self, kind: PublicationKind) -> Option<&Publication> {
        self.0.iter().find(|(own, _)| *own == kind).map(|(_, publication)| publication)
    }

    /// Why the pipeline cannot read through them, if it cannot.
    pub fn problem(&self) -> Option<Problem> {
        self.0.iter().find_map(|(kind, publication)| publication.problem(*kind))
    }

    /// Makes each that is ours list exactly its part of these tables.
    pub async fn set_tables(
        &self,
        session: &Session,
        config: &PostgresConfig,
        tables: &[CatalogTable],
    ) -> Result<Update> {
        let mut update = Update::default();
        for (kind, publication) in self.0.iter().filter(|(_, publication)| publication.is_ours) {
            publication.set_tables(session, config, &of_kind(config, *kind, tables), &mut update).await?;
        }
        Ok(update)
    }
}

/// The tables that belong in the publication of this kind.
pub fn of_kind<'a>(
    config: &PostgresConfig,
    kind: PublicationKind,
    tables: &'a [CatalogTable],
) -> Vec<&'a CatalogTable> {
    tables.iter().filter(|found| config.publication_kind(found.id()) == kind).collect()
}

#[derive(Deserialize)]
pub struct Publication {
    pub name: String,
    /// This pipeline has made the publication, and may still alter it.
    pub is_ours: bool,
    /// It publishes inserts, updates, deletes and truncates.
    publishes_all_operations: bool,
    publishes_inserts: bool,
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

/// What [`Publications::set_tables`] has done.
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
    /// Each table has a transaction of its own, so that we never have one table's lock while we wait for another's.
    async fn set_tables(
        &self,
        session: &Session,
        config: &PostgresConfig,
        tables: &[&CatalogTable],
        update: &mut Update,
    ) -> Result<()> {
        let name = sql::identifier(&self.name);
        for member in &self.members {
            if tables.iter().any(|found| found.table.oid == member.oid) {
                continue;
            }
            let statement = format!("ALTER PUBLICATION {name} DROP TABLE ONLY {};", member.sql_name);
            if let Alteration::Blocked(holders) = alter(session, member.oid, &member.sql_name, &statement).await? {
                tracing::warn!("{} stays in the publication while {holders} locks it", member.sql_name);
            }
        }

        for found in tables {
            if self.members.iter().any(|member| member.oid == found.table.oid) {
                continue;
            }
            match alter(session, found.table.oid, &sql::table_name(found.id()), &add_statement(config, found)).await? {
                Alteration::Done => update.has_added = true,
                Alteration::Blocked(holders) => update.locked.push(HeldBack {
                    table: found.id().clone(),
                    reason: format!("it cannot be published while {holders} locks it"),
                    fix: "let that end; a run tries again every few seconds".to_owned(),
                }),
            }
        }
        Ok(())
    }

    fn problem(&self, kind: PublicationKind) -> Option<Problem> {
        let operations = match kind {
            PublicationKind::AllChanges if !self.publishes_all_operations => "insert, update, delete, truncate",
            PublicationKind::Inserts if !self.publishes_inserts => "insert",
            _ => return None,
        };
        let name = &self.name;
        let fix = format!("ALTER PUBLICATION {} SET (publish = '{operations}');", sql::identifier(name));
        let problem = Problem::error(format!("publication {name} leaves out some kinds of change"));
        Some(problem.fix(fix).with_code(Code::ServerSetting))
    }
}

pub async fn find(session: &Session, config: &PostgresConfig, kind: PublicationKind) -> Result<Option<Publication>> {
    let query = "
        SELECT pubname AS name, pubinsert AS publishes_inserts,
               COALESCE(obj_description(p.oid, 'pg_publication') = $2, false) AND pg_has_role(pubowner, 'USAGE')
               AND NOT pg_is_in_recovery() AS is_ours,
               pubinsert AND pubupdate AND pubdelete AND pubtruncate AS publishes_all_operations,
               pubviaroot AS publishes_via_root,
               ARRAY(SELECT json_build_object('oid', prrelid::int8, 'sql_name', prrelid::regclass::text)
                     FROM pg_publication_rel WHERE prpubid = p.oid) AS members
        FROM pg_publication p WHERE pubname = $1";
    Ok(session
        .select(Statement::frequent(query), &[&config.publication_name(kind), &ownership_comment(config)])
        .await?
        .pop())
}

/// Creates each missing publication that the file needs, with no tables.
pub async fn create_missing(session: &Session, config: &PostgresConfig) -> Result<()> {
    for &kind in config.publication_kinds() {
        if find(session, config, kind).await?.is_none() {
            let create = create_statement(session, config, kind, &[]);
            let name = config.publication_name(kind);
            let comment = sql::literal(&ownership_comment(config));
            session.execute(format!("{create} COMMENT ON PUBLICATION {} IS {comment}", sql::identifier(&name))).await?;
            tracing::info!("created publication {name}");
        }
    }
    Ok(())
}

/// The names of the publications that this pipeline has made, whether or not the file still needs them.
pub async fn owned(session: &Session, config: &PostgresConfig) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for kind in PublicationKind::ALL {
        names.extend(find(session, config, kind).await?.filter(|found| found.is_ours).map(|found| found.name));
    }
    Ok(names)
}

pub async fn drop_owned(session: &Session, config: &PostgresConfig) -> Result<()> {
    for name in owned(session, config).await? {
        session.execute(format!("DROP PUBLICATION {}", sql::identifier(&name))).await?;
    }
    Ok(())
}

/// This never says `FOR ALL TABLES`, since publishing a table with no replica identity makes the application's updates fail.
pub fn create_statement(
    session: &Session,
    config: &PostgresConfig,
    kind: PublicationKind,
    tables: &[&CatalogTable],
) -> String {
    let mut statement = format!("CREATE PUBLICATION {}", sql::identifier(&config.publication_name(kind)));
    if !tables.is_empty() {
        statement += " FOR TABLE ";
        statement += &sql::list(tables.iter().map(|found| found.table.sql_name()));
    }
    statement += " WITH (publish_via_partition_root = true";
    if kind == PublicationKind::Inserts {
        statement += ", publish = 'insert'";
    }
    if session.version >= GENERATED_COLUMNS_VERSION {
        statement += ", publish_generated_columns = stored";
    }
    statement + ");"
}

pub fn add_statement(config: &PostgresConfig, found: &CatalogTable) -> String {
    let name = config.publication_name(config.publication_kind(found.id()));
    format!("ALTER PUBLICATION {} ADD TABLE {};", sql::identifier(&name), found.table.sql_name())
}

/// The comment by which a pipeline knows its own publication.
fn ownership_comment(config: &PostgresConfig) -> String {
    format!("managed by pipeline {}", config.pipeline)
}

/// Runs a statement about the table with this oid. A statement can only name a table, and a migration may have given
/// that name to another. Publishing that one could make the application's updates fail.
async fn alter(session: &Session, oid: u32, sql_name: &str, statement: &str) -> Result<Alteration> {
    let has_name = format!("to_regclass({})::oid IS NOT DISTINCT FROM {oid}::oid", sql::literal(sql_name));
    // The statement's lock keeps the name where it is, and a division by zero undoes the statement.
    let outcome = run_unless_locked(session, oid, &format!("{statement} SELECT 1 / ({has_name})::int;")).await;
    if outcome.is_err() && !session.value::<bool>(format!("SELECT {has_name}"), &[]).await? {
        return Err(Error::new(Code::Conflict, format!("{sql_name} was replaced while the publication was altered")));
    }
    outcome
}

/// Runs a statement that needs a lock on the table with this oid.
async fn run_unless_locked(session: &Session, oid: u32, statement: &str) -> Result<Alteration> {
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
