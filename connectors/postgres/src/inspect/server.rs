//! Everything that must hold on the server before a run, each with the statement that makes it hold.

use pipeline_api::{FoundTable, HeldBack, Inspection, Problem, Result, SourceState, TableId, Warning};
use pipeline_cdc::SKIP_LOG;
use serde::Deserialize;

use crate::catalog::{self, CatalogTable, GENERATED_COLUMNS_VERSION, Leaf};
use crate::client::Session;
use crate::client::sql;
use crate::config::{PostgresConfig, Startup};
use crate::publication::{self, Publication};
use crate::slot;
use crate::state::State;

#[derive(Deserialize)]
struct ServerFacts {
    wal_level: String,
    is_standby: bool,

    can_replicate: bool,
    can_publish: bool,
    most_slots: i64,
    slots: i64,
    most_senders: i64,
    senders: i64,
}

/// Amazon RDS grants replication through a role.
const SERVER_FACTS: &str = "
    SELECT current_setting('wal_level') AS wal_level, pg_is_in_recovery() AS is_standby,
           rolsuper OR rolreplication OR COALESCE(pg_has_role(to_regrole('rds_replication'), 'MEMBER'), false) AS can_replicate,
           has_database_privilege(current_database(), 'CREATE') AS can_publish,
           current_setting('max_replication_slots')::int AS most_slots, (SELECT count(*) FROM pg_replication_slots) AS slots,
           current_setting('max_wal_senders')::int AS most_senders, (SELECT count(*) FROM pg_stat_replication) AS senders
    FROM pg_roles WHERE rolname = current_user";

pub async fn inspect(config: &PostgresConfig, saved: Option<&SourceState>, inspection: &mut Inspection) -> Result<()> {
    let problems = &mut inspection.problems;
    let state = saved.map(State::load).transpose()?.flatten();
    if state.as_ref().is_some_and(|state| state.details.finished) {
        return Ok(());
    }
    let session = Session::connect(&config.server).await?;
    let server: Option<ServerFacts> = session.select(SERVER_FACTS, &[]).await?.pop();
    let Some(server) = server.filter(|server| !server.is_standby && session.version >= 140_000) else {
        // The server of a pipeline that has run may be about to be promoted.
        let problem = Problem::error(format!("{} must be a primary, of version 14 or later", config.server));
        problems.push(problem.with_code(if state.is_some() {
            pipeline_api::Code::Busy
        } else {
            pipeline_api::Code::ServerSetting
        }));
        return Ok(());
    };
    problems.extend(server_problems(config, &server));
    problems.extend(crate::slot::failover::check(&session).await?);
    problems.extend(crate::slot::failover::absent_standby(&session, config).await?);

    let catalog::Discovery { ids, tables, elsewhere } = catalog::discover(&session, config).await?;
    inspection.elsewhere = elsewhere;
    let publication = publication::find(&session, config).await?;
    problems.extend(publication.as_ref().and_then(|publication| publication.refusal(config)));
    problems.extend(slot_problems(&session, config, &server, saved, state.as_ref(), publication.is_some()).await?);

    let known = state.iter().flat_map(|state| state.details.tables.iter().chain(&state.details.retired));
    let prefix = if config.ids_have_database { String::new() } else { format!("{}.", config.server.database) };
    problems.extend(config.capture.unmatched_patterns(
        &ids,
        &prefix,
        &known.map(|table| &table.schema.id).collect::<Vec<_>>(),
    ));
    let check = TableCheck { session: &session, config, publication: publication.as_ref() };
    for found in &tables {
        let is_new = state.as_ref().is_some_and(|state| !state.details.captures(found.id()));
        let is_known = state.as_ref().is_some_and(|state| state.details.has_captured(found.id()));
        if let Some(problem) = check.breaks_writes(found).filter(|_| is_known) {
            problems.push(HeldBack::because_of(found.id(), problem).warning().at(config.capture.place));
            continue;
        }
        let may_wait = is_new && !config.capture.names_outright(found.id());
        if config.capture.admit(found.id(), may_wait, check.problems(found), problems) {
            inspection.identities.insert(found.id().clone(), found.table.identities());
            let schema = found.table.schema.with_logical_types(found.table.logical_types());
            let estimated_rows = Some(found.estimated_rows());
            inspection.tables.push(FoundTable { schema, estimated_rows, old_rows_fix: old_rows_fix(found) });
        }
    }
    // Last, because its statement needs those before it to have run.
    if publication.is_none() && (!server.can_publish || tables.iter().any(|found| !found.facts.is_owned)) {
        let user = sql::identifier(&config.server.login.user);
        let database = sql::identifier(&config.server.database);
        let problem = format!(
            "publication {} is missing, and to create it {user} must own the tables and have CREATE on database {database}",
            config.publication
        );
        let statement = publication::create_statement(&session, config, &tables.iter().collect::<Vec<_>>());
        // After the tables' own problems, which its statement would run into.
        problems.push(Problem::error(problem).fix(statement).about_writing().at(config.capture.place));
    }
    let name = &config.publication;
    let unpublished = tables.iter().filter(|found| found.table.membership.is_none());
    let unpublished = sql::list(unpublished.map(CatalogTable::id));
    match publication {
        None => inspection.actions.push(format!("create publication {name} for {unpublished}")),
        Some(found) if found.is_ours && !unpublished.is_empty() => {
            inspection.actions.push(format!("add {unpublished} to publication {name}"))
        }
        Some(_) => {}
    }
    if slot::find(&session, &config.slot).await?.is_none() {
        inspection.actions.push(format!("create replication slot {}", config.slot));
        problems.extend(slot::find_prepared_transaction(&session, &config.slot).await?);
    }
    Ok(())
}

fn old_rows_fix(found: &CatalogTable) -> Option<String> {
    let is_all_key = found.table.schema.key.len() == found.table.schema.columns.len();
    let leaves = found.facts.leaves.iter().filter(|leaf| found.table.is_partitioned && !leaf.has_full_identity);
    let names = [sql::table_name(found.id())].into_iter().chain(leaves.map(|leaf| leaf.sql_name.clone()));
    let statements: Vec<String> = names.map(|name| format!("ALTER TABLE {name} REPLICA IDENTITY FULL;")).collect();
    (!found.table.has_whole_old_rows && !is_all_key).then(|| statements.join(" "))
}

fn server_problems(config: &PostgresConfig, server: &ServerFacts) -> Vec<Problem> {
    let mut problems = Vec::new();
    if server.wal_level != "logical" {
        let fix = "ALTER SYSTEM SET wal_level = logical; -- then restart the server";
        problems.push(Problem::error(format!("wal_level is {}, and must be logical", server.wal_level)).fix(fix));
    }

    if !server.can_replicate {
        let user = sql::identifier(&config.server.login.user);
        problems.push(
            Problem::error(format!("role {user} may not replicate"))
                .fix(format!("ALTER ROLE {user} REPLICATION;"))
                .about_writing(),
        );
    }
    problems
}

fn exhausted(what: &str, setting: &str, most: i64) -> Problem {
    let fix = format!("ALTER SYSTEM SET {setting} = {}; -- then restart the server", most + 4);
    Problem::error(format!("no {what} is free: {setting} is {most}")).fix(fix)
}

async fn slot_problems(
    session: &Session,
    config: &PostgresConfig,
    server: &ServerFacts,
    saved: Option<&SourceState>,
    state: Option<&State>,
    has_publication: bool,
) -> Result<Vec<Problem>> {
    let name = &config.slot;
    let slot = slot::find(session, name).await?;
    let mut problems = Vec::from_iter(slot.as_ref().and_then(|slot| slot.nearly_lost()));
    match slot.as_ref().and_then(|slot| slot.active_pid) {
        Some(pid) => problems
            .push(Problem::warning(Warning::SlotInUse, format!("slot {name} is in use by server process {pid}"))),
        None if server.senders >= server.most_senders => {
            problems.push(
                exhausted("WAL sender", "max_wal_senders", server.most_senders).with_code(pipeline_api::Code::Busy),
            );
        }
        None => {}
    }
    let drop_it = format!("if nothing needs it: SELECT pg_drop_replication_slot('{name}');");
    let refusal = match (state, &slot) {
        (Some(state), _) if state.details.abandoned => return Ok(problems),
        (Some(state), _) => slot::find_gap(session, config, name, state).await?,
        (None, None) if config.startup == Startup::CommittedOffset && config.slot_is_named => Some(
            Problem::error(format!("`committed-offset` goes on from slot {name}, and there is no such slot"))
                .fix("correct `slot.name`; or, to start from now, use `latest-offset`"),
        ),
        (None, None) => {
            (server.slots >= server.most_slots).then(|| exhausted("slot", "max_replication_slots", server.most_slots))
        }
        (None, Some(_)) if saved.is_none() && !config.slot_is_named => Some(
            Problem::error(format!("slot {name} exists, but this pipeline has no state"))
                .fix(format!("restore `state.dir`; or adopt the slot with `slot.name: {name}`; or, {drop_it}")),
        ),
        (None, Some(slot)) => slot.adoption_problem(config),
    };
    // The server decodes with the catalog of each change's time, in which a later publication does not exist.
    let lacks_publication = (slot.is_some() && !has_publication).then(|| {
        let fix = match state {
            Some(_) => SKIP_LOG.to_owned(),
            None => format!("name the slot's own with `debezium.publication.name`; or, {drop_it}"),
        };
        Problem::error(format!("slot {name} exists, but publication {} does not", config.publication)).fix(fix)
    });
    problems.extend(refusal.or(lacks_publication));
    Ok(problems)
}

pub struct TableCheck<'a> {
    pub session: &'a Session,
    pub config: &'a PostgresConfig,
    pub publication: Option<&'a Publication>,
}

impl TableCheck<'_> {
    pub fn problems(&self, found: &CatalogTable) -> Vec<Problem> {
        let id = found.id();
        let facts = &found.facts;
        let name = sql::table_name(id);
        let user = sql::identifier(&self.config.server.login.user);
        let mut problems = self.log_gaps(found);
        let mut require = |holds: bool, message: String, fix: String| {
            problems.extend((!holds).then(|| Problem::error(message).fix(fix)));
        };
        let namespace = sql::identifier(id.namespace().last().map_or("", String::as_str));
        require(
            facts.can_use_schema,
            format!("role {user} may not use the schema of {id}"),
            format!("GRANT USAGE ON SCHEMA {namespace} TO {user};"),
        );
        require(
            facts.can_select,
            format!("role {user} may not read {id}"),
            format!("GRANT SELECT ON {name} TO {user};"),
        );
        require(
            !facts.hides_rows,
            format!("row security would hide rows of {id} from the snapshot"),
            format!("ALTER ROLE {user} BYPASSRLS;"),
        );
        require(
            !found.table.attributes.is_empty(),
            format!("table {id} has no column to capture"),
            "add it to `tables.exclude`".to_owned(),
        );
        problems.extend(self.identity_problems(found));
        problems.extend(self.generated_column_problems(found));
        problems
    }

    /// Why some of the table's changes would not reach us.
    pub fn log_gaps(&self, found: &CatalogTable) -> Vec<Problem> {
        let mut problems = Vec::from_iter(self.unpublished(found));
        for leaf in found.facts.leaves.iter().filter(|leaf| !leaf.is_logged) {
            let problem = Problem::error(format!("changes to {} are not in the WAL", leaf.sql_name));
            problems.push(problem.fix(format!("ALTER TABLE {} SET LOGGED;", leaf.sql_name)));
        }
        problems.extend(self.uncaptured_children(found));
        problems
    }

    /// A query of a table also gives the rows of those that inherit from it, but the log keeps them apart.
    fn uncaptured_children(&self, found: &CatalogTable) -> Option<Problem> {
        let id = found.id();
        let capture = &self.config.capture;
        let children: Vec<TableId> =
            found.facts.children.iter().map(|[namespace, name]| self.config.table_id(namespace, name)).collect();
        let missing: Vec<&TableId> =
            children.iter().filter(|child| !capture.selects(child) && !capture.excludes(child)).collect();
        let first = missing.first()?;
        let database =
            if self.config.ids_have_database { String::new() } else { format!("{}.", self.config.server.database) };
        let patterns = sql::list(missing.iter().map(|child| format!("{database}{child}")));
        let fix = format!(
            "add `{patterns}` to `tables`, and to deliver them as one table add the route \
             `{{source-table: \"{}\", sink-table: {id}}}`. Or leave their rows out with `tables.exclude`",
            sql::list(&children)
        );
        Some(Problem::error(format!("{id} has rows in {first}, which inherits from it and is not captured")).fix(fix))
    }

    /// Why having the table in our own publication would make the application's updates and deletes fail, if it would.
    pub fn breaks_writes(&self, found: &CatalogTable) -> Option<Problem> {
        let lacks_identity = |leaf: &Leaf| !leaf.has_full_identity && leaf.identity.is_empty();
        if !self.publication?.is_ours || !found.facts.leaves.iter().any(lacks_identity) {
            return None;
        }
        let fix = self.identity_problems(found).pop()?.fix?;
        let message =
            "it has no primary key or replica identity, so publishing it would make your own UPDATEs and DELETEs fail";
        let first_choice = if found.table.schema.key.is_empty() { "a primary key" } else { "REPLICA IDENTITY DEFAULT" };
        Some(Problem::error(message).fix(format!("give it {first_choice}, or: {fix}")))
    }

    fn unpublished(&self, found: &CatalogTable) -> Option<Problem> {
        let id = found.id();
        let publication = self.publication?;
        let name = &self.config.publication;
        let quoted = sql::identifier(&self.config.publication);
        let add = publication::add_statement(self.config, found);
        let (cause, fix) = if found.facts.is_filtered {
            let drop = format!("ALTER PUBLICATION {quoted} DROP TABLE {};", found.table.sql_name());
            ("has a row filter or a column list for", format!("{drop} {add}"))
        } else if found.table.is_partitioned && !publication.publishes_via_root {
            (
                "publishes by partition, not as",
                format!("ALTER PUBLICATION {quoted} SET (publish_via_partition_root = true);"),
            )
        } else if found.table.membership.is_none() && !(publication.is_ours && found.facts.is_owned) {
            ("does not hold", add)
        } else {
            return None;
        };
        let problem = Problem::error(format!("publication {name} {cause} table {id}")).fix(fix);
        Some(Problem { is_about_writing: found.table.membership.is_none(), ..problem })
    }

    fn identity_problems(&self, found: &CatalogTable) -> Vec<Problem> {
        let id = found.id();
        let is_keyless = found.table.schema.key.is_empty();
        let lacking = found.facts.leaves.iter().filter(|leaf| {
            let logs_key =
                !is_keyless && found.table.schema.key_columns().all(|column| leaf.identity.contains(&column.name));
            !logs_key && !leaf.has_full_identity
        });
        let mut names: Vec<String> = lacking.map(|leaf| leaf.sql_name.clone()).collect();
        if is_keyless && found.table.is_partitioned && !found.table.has_whole_old_rows {
            names.push(sql::table_name(id));
        }
        if names.is_empty() {
            return Vec::new();
        }
        let lack = if is_keyless {
            "has no primary key that is checked at once"
        } else {
            "has no replica identity that holds its key"
        };
        let problem = match found.table.membership {
            None => {
                Problem::error(format!("table {id} {lack}; publishing it could make your own UPDATEs and DELETEs fail"))
            }
            Some(_) => Problem::warning(
                Warning::NoReplicaIdentity,
                format!("table {id} {lack} and is published, so its UPDATEs and DELETEs will fail or stop the run"),
            ),
        };
        let statements: Vec<_> =
            names.iter().map(|name| format!("ALTER TABLE {name} REPLICA IDENTITY FULL;")).collect();
        vec![problem.fix(statements.join(" "))]
    }

    fn generated_column_problems(&self, found: &CatalogTable) -> Vec<Problem> {
        let id = found.id();
        let has_full_identity = found.facts.leaves.iter().any(|leaf| leaf.has_full_identity);
        let breaks_updates = has_full_identity && self.session.version >= GENERATED_COLUMNS_VERSION;
        let problem = |name: &String| match found.unpublished_key_column() {
            Some(key) if key.name == *name => {
                Problem::error(format!("the key of {id} has generated column {name}, which the log leaves out"))
                    .fix("choose another unique index with ALTER TABLE ... REPLICA IDENTITY USING INDEX")
            }
            _ if breaks_updates => Problem::error(format!(
                "generated column {name} of {id} is not published, so your own UPDATEs would fail"
            ))
            .fix(format!("ALTER TABLE {} REPLICA IDENTITY DEFAULT;", sql::table_name(id))),
            _ => Problem::warning(
                Warning::GeneratedColumn,
                format!("generated column {name} of {id} is left out, because the log does not carry it"),
            ),
        };
        found.facts.columns.iter().filter(|column| column.is_unpublished).map(|column| problem(&column.name)).collect()
    }
}
