//! Runs all the checks, in the order in which their fixes must be applied.

use pipeline_api::{FoundTable, Inspection, Problem, Result, SourceState, TableId};

use super::{retention, server, table};
use crate::catalog::{self, CatalogTable};
use crate::client::{Session, Variables};
use crate::config::MysqlConfig;
use crate::state::State;
use crate::{binlog, cascade};

/// Adds its findings to `inspection`, so that they are kept if an error ends it early. It changes nothing on the server.
pub async fn inspect(config: &MysqlConfig, saved: Option<&SourceState>, inspection: &mut Inspection) -> Result<()> {
    let state = saved.map(State::load).transpose()?.flatten();
    let state = state.as_ref();
    let mut session = Session::connect(&config.login).await?;
    let variables = Variables::read(&mut session).await?;
    if let Some(problem) = server::version_problem(&session, &variables) {
        inspection.problems.push(problem);
        return Ok(());
    }

    let account = server::current_account(&mut session).await?;
    inspection.problems.extend(server::setting_problems(&variables, session.product));
    inspection.problems.extend(server::grant_problems(&mut session, config, &variables, &account).await?);
    inspection.problems.extend(retention::find_short_retention(&mut session, config, &variables, &account).await?);

    let mut discovery = catalog::discover(&mut session, config).await?;
    discovery.adopt(state.iter().flat_map(|state| &state.details.tables), config);
    inspection.elsewhere =
        discovery.ids.iter().filter(|id| config.selects(id) && !config.captures(id)).cloned().collect();

    // These checks ask about the binlog, which takes the settings and the grants above.
    if !inspection.problems.iter().any(Problem::is_error) {
        inspection.problems.extend(server::find_unlogged_database(&mut session, &discovery.tables).await?);
        inspection.problems.extend(binlog::find_unlogged_replication(&mut session).await?);
        if let Some(state) = state.filter(|state| !state.details.abandoned) {
            inspection.problems.extend(binlog::find_gap(&mut session, &variables, state).await?);
        }
    }

    inspection.problems.extend(unmatched_patterns(config, &discovery.ids, state, &account));
    for found in &discovery.tables {
        let mut problems = table::definition_problems(found);
        problems.extend(config.capture.type_mapping.problems(&found.table.schema, &found.table.source_types()));
        problems.extend(table::access_problems(&mut session, config, found, &account).await?);
        add_table(config, found, problems, state, inspection);
    }
    let source_types = discovery.tables.iter().map(|found| found.table.source_types());
    inspection.problems.extend(config.capture.type_mapping.unused(source_types));
    // The catalog hides a column on which the account has no grant.
    inspection.problems.extend(config.capture.unmatched_exclusions(inspection, false));
    if !cascade::is_logged_by_server(&variables) {
        inspection.problems.extend(table::cascade_problems(&mut session, config, &discovery.tables, &account).await?);
    }
    session.close().await;
    Ok(())
}

/// The problems of the patterns in `tables` that match none of the `existing` tables.
fn unmatched_patterns(
    config: &MysqlConfig,
    existing: &[TableId],
    state: Option<&State>,
    account: &str,
) -> Vec<Problem> {
    let known: Vec<&TableId> = state.iter().flat_map(|state| state.details.known_tables()).collect();
    let mut problems = config.capture.unmatched_patterns(existing, "", &known);
    for problem in &mut problems {
        if problem.fix.is_none() {
            problem.fix =
                Some(format!("a table is seen only with a grant on it: GRANT SELECT ON DATABASE.* TO {account};"));
        }
    }
    problems
}

/// Adds a table's problems, and the table itself unless it is held back.
fn add_table(
    config: &MysqlConfig,
    found: &CatalogTable,
    problems: Vec<Problem>,
    state: Option<&State>,
    inspection: &mut Inspection,
) {
    let id = found.id();
    inspection.notes.insert(id.clone(), found.table.notes());
    let is_new = state.is_some_and(|state| !state.details.captures(id));
    let may_be_held_back = is_new && !config.capture.names_outright(id);
    if !config.capture.admit(id, may_be_held_back, problems, &mut inspection.problems) {
        return;
    }

    let schema = found.table.schema.with_logical_types(found.table.logical_types_with_collations());
    inspection.tables.push(FoundTable {
        schema: config.capture.type_mapping.apply(schema, &found.table.source_types()),
        estimated_rows: Some(found.estimated_rows),
        old_rows_fix: None,
    });
}
