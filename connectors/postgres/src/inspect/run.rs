//! Runs all the checks in the order in which their fixes must be applied, and lists what a run would create.

use pipeline_api::{Code, FoundTable, HeldBack, Inspection, Problem, Result, SourceState, TableId};
use pipeline_cdc::CapturedTable;

use super::server::ServerFacts;
use super::slot::SlotCheck;
use super::table::{TableCheck, old_rows_fix};
use crate::catalog::{self, CatalogTable};
use crate::client::{Session, sql};
use crate::config::{PostgresConfig, PublicationKind};
use crate::publication::{self, Publication, Publications};
use crate::slot::{self, failover};
use crate::state::State;

/// Adds its findings to `inspection`, so that they are kept if an error ends it early. It changes nothing on the server.
pub async fn inspect(config: &PostgresConfig, saved: Option<&SourceState>, inspection: &mut Inspection) -> Result<()> {
    let state = saved.map(State::load).transpose()?.flatten();
    let state = state.as_ref();
    if state.is_some_and(|state| state.details.finished) {
        return Ok(());
    }

    let session = &Session::connect(&config.server).await?;
    let Some(server) = ServerFacts::of_supported(session).await? else {
        // The server of a pipeline that has run may be an old standby that is about to be promoted, so that case is retried.
        let code = if state.is_some() { Code::Busy } else { Code::ServerSetting };
        let problem =
            Problem::error(format!("{} must be of version 14 or later, or of 16 or later as a standby", config.server));
        inspection.problems.push(problem.with_code(code));
        return Ok(());
    };
    inspection.problems.extend(server.problems(config));
    inspection.problems.extend(failover::unsynchronized_standby(session).await?);
    inspection.problems.extend(failover::absent_standby(session, config).await?);

    let discovery = catalog::discover(session, config).await?;
    inspection.elsewhere = discovery.elsewhere;
    let tables = &discovery.tables;

    let publications = &Publications::find(session, config).await?;
    inspection.problems.extend(publications.problem());

    let publication = publications.get(PublicationKind::AllChanges);
    let slot_check = SlotCheck { session, config, server: &server, publication, saved, state };
    inspection.problems.extend(slot_check.problems().await?);

    let known: Vec<&TableId> = state.iter().flat_map(|state| state.details.known_tables()).collect();
    inspection.problems.extend(config.capture.unmatched_patterns(&discovery.ids, &config.pattern_prefix(), &known));
    let table_check = TableCheck { session, config, publications };
    for found in tables {
        inspect_table(&table_check, found, state, inspection);
    }
    let sees_all = state.is_none() && !inspection.problems.iter().any(Problem::is_error);
    inspection.problems.extend(config.capture.unmatched_exclusions(inspection, sees_all));

    inspection
        .problems
        .extend(config.capture.type_mapping.unused(tables.iter().map(|found| found.table.source_types())));

    // This comes after the tables' own problems, which the statement in its fix would run into.
    for &kind in config.publication_kinds() {
        let tables = publication::of_kind(config, kind, tables);
        let can_create = server.can_publish && tables.iter().all(|found| found.facts.is_owned);
        if publications.get(kind).is_none() && !can_create {
            inspection.problems.push(cannot_create_publication(session, config, kind, &tables));
        }
        inspection.actions.extend(publication_action(&config.publication_name(kind), publications.get(kind), &tables));
    }

    if slot::find(session, &config.slot).await?.is_none() {
        inspection.actions.push(format!("create replication slot {}", config.slot));
        inspection.problems.extend(slot::find_prepared_transaction(session, &config.slot).await?);
    }
    Ok(())
}

/// Adds a table's problems, and the table itself unless it is held back.
fn inspect_table(check: &TableCheck, found: &CatalogTable, state: Option<&State>, inspection: &mut Inspection) {
    let id = found.id();
    let options = &check.config.capture;
    inspection.notes.insert(id.clone(), found.table.notes());

    let is_known = state.is_some_and(|state| state.details.known_tables().any(|known| known == id));
    if is_known && let Some(problem) = check.breaks_writes(found) {
        inspection.problems.push(HeldBack::because_of(id, problem).warning().at(options.place));
        return;
    }

    let is_new = state.is_some_and(|state| !state.details.captures(id));
    let mut earlier = state.iter().flat_map(|state| state.details.tables.iter().chain(&state.details.retired));
    let is_replaced = earlier.any(|table| table.schema.id == *id && table.oid != found.table.oid);
    let may_be_held_back = is_replaced || (is_new && !options.names_outright(id));
    if !options.admit(id, may_be_held_back, check.problems(found), &mut inspection.problems) {
        return;
    }

    inspection.identities.insert(id.clone(), found.table.identities());
    inspection.tables.push(FoundTable {
        schema: found.table.declared_schema(&options.type_mapping),
        estimated_rows: Some(found.estimated_rows()),
        old_rows_fix: old_rows_fix(found).filter(|_| !options.is_append_only(id)),
    });
}

fn cannot_create_publication(
    session: &Session,
    config: &PostgresConfig,
    kind: PublicationKind,
    tables: &[&CatalogTable],
) -> Problem {
    let user = sql::identifier(&config.server.login.user);
    let database = sql::identifier(&config.server.database);
    let obstacle = match session.is_standby {
        true => "it can be created only on the primary".to_owned(),
        false => format!("to create it {user} must own the tables and have CREATE on database {database}"),
    };
    let message = format!("publication {} is missing, and {obstacle}", config.publication_name(kind));
    Problem::error(message)
        .fix(publication::create_statement(session, config, kind, tables))
        .about_writing()
        .with_code(Code::PermissionDenied)
        .at(config.capture.place)
}

/// What a run would do to the publication, if anything.
fn publication_action(name: &str, publication: Option<&Publication>, tables: &[&CatalogTable]) -> Option<String> {
    let unpublished = sql::list(tables.iter().filter(|found| found.table.membership.is_none()).map(|found| found.id()));
    match publication {
        None if tables.is_empty() => Some(format!("create publication {name}")),
        None => Some(format!("create publication {name} for {unpublished}")),
        Some(publication) if publication.is_ours && !unpublished.is_empty() => {
            Some(format!("add {unpublished} to publication {name}"))
        }
        Some(_) => None,
    }
}
