//! Checks that a table can be read, and that all its changes reach the binlog.

use pipeline_api::{Code, Problem, Result, TableId, Warning};

use crate::catalog::CatalogTable;
use crate::client::errors::{self, COLUMN_ACCESS_DENIED, TABLE_ACCESS_DENIED};
use crate::client::{Session, sql};
use crate::ddl::{Cursor, tokenize};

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
    for name in &found.unsupported_columns {
        let message = format!("column {name} of {id} has a type or a character set that is not supported");
        problems.push(unsupported(message).fix("change the column, or add the table to `tables.exclude`"));
    }
    problems
}

/// Tries to read the table. Returns an error if the account may not, and otherwise the warnings about its foreign keys.
pub async fn access_problems(session: &mut Session, id: &TableId, account: &str) -> Result<Vec<Problem>> {
    let table = sql::table_name(id);
    match session.query_without_deadline(format!("SELECT * FROM {table} LIMIT 0")).await {
        Ok(_) => cascade_warnings(session, id).await,
        Err(error) if errors::is_any(&error, &[TABLE_ACCESS_DENIED, COLUMN_ACCESS_DENIED]) => {
            let problem = Problem::error(format!("{account} may not read all of {id}"))
                .fix(format!("GRANT SELECT ON {table} TO {account};"))
                .with_code(Code::PermissionDenied);
            Ok(vec![problem])
        }
        Err(error) if errors::is_table_altered_or_locked(&error) => Ok(Vec::new()),
        Err(error) => Err(session.error(error)),
    }
}

/// This reads the table's definition, since MariaDB's catalog hides foreign keys from a user who may only read.
async fn cascade_warnings(session: &mut Session, id: &TableId) -> Result<Vec<Problem>> {
    let answer = session.texts(format!("SHOW CREATE TABLE {}", sql::table_name(id))).await?;
    let definition = answer.concat().pop().unwrap_or_default();

    let mut warnings = Vec::new();
    for constraint in definition.lines().filter_map(cascading_constraint) {
        let message =
            format!("foreign key {constraint} of {id} cascades, and the binlog leaves out the rows that it changes");
        let fix = format!("change those rows in the application, or `pipeline resnapshot FILE {id}` now and then");
        warnings.push(Problem::warning(Warning::CascadingKey, message).fix(fix));
    }
    Ok(warnings)
}

/// The name of the foreign key that this line of a definition declares, if that key changes the table's rows.
fn cascading_constraint(line: &str) -> Option<String> {
    let tokens = tokenize(line);
    let mut cursor = Cursor::new(&tokens);
    let cascades = cursor.eat("CONSTRAINT") && (cursor.contains("CASCADE") || cursor.contains("SET NULL"));
    if !cascades {
        return None;
    }
    cursor.take_name().map(str::to_owned)
}
