//! Checks that a table can be read, and that all its changes reach the binlog.

use pipeline_api::{Code, Problem, Result, TableId, Warning, counted};
use pipeline_cdc::excluded_key_column;

use crate::cascade::Graph;
use crate::catalog::CatalogTable;
use crate::client::errors::{self, COLUMN_ACCESS_DENIED, TABLE_ACCESS_DENIED};
use crate::client::{Session, sql};
use crate::config::MysqlConfig;

/// The errors that the catalog's facts show alone. This sends nothing to the server.
pub fn definition_problems(found: &CatalogTable) -> Vec<Problem> {
    let id = found.id();
    let unsupported = |message: String| Problem::error(message).with_code(Code::UnsupportedTable);

    let mut problems = Vec::new();
    if found.engine != "InnoDB" {
        let message = format!("table {id} uses {}, which cannot be read without blocking its writers", found.engine);
        problems.push(unsupported(message).fix(format!("ALTER TABLE {} ENGINE = InnoDB;", sql::table_name(id))));
    }
    if found.is_versioned {
        let message = format!("table {id} is system-versioned, which is not supported");
        problems.push(unsupported(message).fix("add it to `tables.exclude`"));
    }
    let excluded_key_names = found.key_names.iter().filter(|name| found.table.position(name).is_none());
    problems.extend(excluded_key_names.map(|name| excluded_key_column(id, name)));
    for name in &found.unsupported_columns {
        let message = format!("column {name} of {id} has a type or a character set that is not supported");
        problems.push(unsupported(message).fix("change the column, or add the table to `tables.exclude`"));
    }
    problems
}

/// Tries to read the table. Returns an error if the account may not.
pub async fn access_problems(
    session: &mut Session,
    config: &MysqlConfig,
    found: &CatalogTable,
    account: &str,
) -> Result<Vec<Problem>> {
    let id = found.id();
    let table = sql::table_name(id);
    let names = sql::list(found.table.schema.names().map(sql::identifier));
    let (selected, granted) =
        if found.has_exclusions(config) { (&*names, format!(" ({names})")) } else { ("*", String::new()) };
    match session.query_without_deadline(format!("SELECT {selected} FROM {table} LIMIT 0")).await {
        Ok(_) => Ok(Vec::new()),
        Err(error) if errors::is_any(&error, &[TABLE_ACCESS_DENIED, COLUMN_ACCESS_DENIED]) => {
            let problem = Problem::error(format!("{account} may not read all of {id}"))
                .fix(format!("GRANT SELECT{granted} ON {table} TO {account};"))
                .with_code(Code::PermissionDenied);
            Ok(vec![problem])
        }
        Err(error) if errors::is_table_altered_or_locked(&error) => Ok(Vec::new()),
        Err(error) => Err(session.error(error)),
    }
}

/// The problems with cascades that would not reach the sinks.
pub async fn cascade_problems(
    session: &mut Session,
    config: &MysqlConfig,
    captured: &[CatalogTable],
    account: &str,
) -> Result<Vec<Problem>> {
    let graph = Graph::read(session, captured, config, &mut Default::default()).await?;
    let warning =
        |message: String, fix: String| Problem::warning(Warning::CascadingKey, message).fix(fix).at(config.place);

    if config.follows_cascades {
        let of_hidden = |(parent, child): (&TableId, &TableId)| {
            let message =
                format!("{account} may not see the foreign keys of {parent}, whose cascades would reach {child}");
            warning(message, format!("GRANT SELECT ON {} TO {account};", sql::table_name(parent)))
        };
        let mut problems = graph.exclusion_problems(captured, config, account);
        problems.extend(graph.hidden.iter().map(of_hidden));
        return Ok(problems);
    }

    let children: Vec<&TableId> =
        captured.iter().map(CatalogTable::id).filter(|id| graph.keys.contains_key(id)).collect();
    let Some(first) = children.first() else { return Ok(Vec::new()) };
    let message = format!(
        "foreign keys change the rows of {}, such as {first}, and the binlog leaves those changes out",
        counted(children.len() as u64, "table")
    );
    Ok(vec![warning(message, "remove `scan.cascades.enabled: false`".to_owned())])
}
