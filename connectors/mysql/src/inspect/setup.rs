//! Writes the script that prepares a server for a new pipeline, for the tables that it has and those that it will get.

use pipeline_api::Result;

use super::{retention, server};
use crate::client::{Session, Variables, sql};
use crate::config::MysqlConfig;

/// The script is empty if nothing is missing.
pub async fn setup_script(config: &MysqlConfig, database: &str) -> Result<String> {
    let mut session = Session::connect(&config.login).await?;
    let variables = Variables::read(&mut session).await?;
    let account = server::current_account(&mut session).await?;

    let mut problems = server::row_format_problems(&variables, session.product);
    problems.extend(server::grant_problems(&mut session, config, &variables, &account).await?);
    problems.extend(retention::find_short_retention(&mut session, config, &variables, &account).await?);
    let mut statements: Vec<String> = problems.into_iter().filter_map(|problem| problem.fix).collect();

    // In a grant on a database, `_` and `%` are wildcards unless the server has partial revokes.
    let has_partial_revokes = session.rows::<(String, String)>("SHOW VARIABLES LIKE 'partial_revokes'").await?;
    let pattern = match has_partial_revokes.first() {
        Some((_, value)) if value == "ON" => database.to_owned(),
        _ => database.replace('\\', r"\\").replace('_', r"\_").replace('%', r"\%"),
    };
    let grants: Vec<String> = session.rows("SHOW GRANTS").await?;
    let scopes = ["*".to_owned(), sql::identifier(database), sql::identifier(&pattern)];
    if !grants.iter().any(|grant| scopes.iter().any(|scope| grants_select(grant, scope))) {
        statements.push(format!("GRANT SELECT ON {}.* TO {account};", sql::identifier(&pattern)));
    }

    session.close().await;
    Ok(statements.join("\n"))
}

/// Whether a line of `SHOW GRANTS` lets the account read every table of a database, or of `*`.
fn grants_select(grant: &str, scope: &str) -> bool {
    let Some((privileges, _)) = grant.split_once(&format!(" ON {scope}.* TO ")) else { return false };
    privileges.contains("SELECT") || privileges.contains("ALL PRIVILEGES")
}
