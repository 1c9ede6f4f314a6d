//! The foreign keys that change their table's rows.

use pipeline_api::{Result, TableId};
use serde::{Deserialize, Serialize};

use crate::client::errors::{self, COLUMN_ACCESS_DENIED, DATABASE_ACCESS_DENIED, TABLE_ACCESS_DENIED};
use crate::client::{Session, sql};
use crate::ddl::{Cursor, tokenize};

/// What happens to the rows that refer to a parent row.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Cascade,
    SetNull,
}

/// Checkpoints store this. Column names are in lower case.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ForeignKey {
    pub name: String,
    pub columns: Vec<String>,
    pub parent: TableId,
    pub referenced: Vec<String>,
    pub on_delete: Option<Action>,
    pub on_update: Option<Action>,
    /// Only the server can tell what a row holds after this key has changed it.
    pub feeds_generated_column: bool,
}

/// The table's keys that have an [`Action`], or `None` if the user may not see them. A missing table has none.
///
/// This reads the table's definition, since MariaDB's catalog hides foreign keys from a user who may only read.
pub async fn cascading_keys(session: &mut Session, id: &TableId) -> Result<Option<Vec<ForeignKey>>> {
    let answer = match session.query(format!("SHOW CREATE TABLE {}", sql::table_name(id))).await {
        Ok(answer) => answer,
        Err(error) if errors::is_any(&error, &[DATABASE_ACCESS_DENIED, TABLE_ACCESS_DENIED, COLUMN_ACCESS_DENIED]) => {
            return Ok(None);
        }
        Err(error) if errors::is_table_altered(&error) => return Ok(Some(Vec::new())),
        Err(error) => return Err(session.error(error)),
    };
    let definition: Vec<u8> = answer.first().and_then(|row| row.get_opt(1)?.ok()).unwrap_or_default();
    Ok(Some(parse_definition(&String::from_utf8_lossy(&definition), &id.parts()[0])))
}

fn parse_definition(definition: &str, database: &str) -> Vec<ForeignKey> {
    let tokens = tokenize(definition);
    let opened = Cursor::new(&tokens).at_each_token().find_map(|mut cursor| cursor.eat_symbol('(').then_some(cursor));
    let items = opened.map(Cursor::split_list).unwrap_or_default();

    let expressions = items.iter().filter_map(|item| item.after("GENERATED ALWAYS AS"));
    let inputs: Vec<String> = expressions
        .flat_map(|expression| expression.rest())
        .filter_map(|token| Some(token.name()?.to_lowercase()))
        .collect();

    let mut keys: Vec<ForeignKey> = items.iter().filter_map(|item| parse_key(*item, database)).collect();
    keys.retain(|key| key.on_delete.is_some() || key.on_update.is_some());
    for key in &mut keys {
        key.feeds_generated_column = key.columns.iter().any(|column| inputs.contains(column));
    }
    keys
}

fn parse_key(mut item: Cursor, database: &str) -> Option<ForeignKey> {
    item.eat("CONSTRAINT").then_some(())?;
    let name = item.take_name()?.to_owned();
    item.eat("FOREIGN KEY").then_some(())?;

    let mut target = item.after("REFERENCES")?;
    let parent = target.take_table(database)?;
    Some(ForeignKey {
        name,
        columns: parse_names(item)?,
        parent,
        referenced: parse_names(target)?,
        on_delete: target.after("ON DELETE").and_then(parse_action),
        on_update: target.after("ON UPDATE").and_then(parse_action),
        feeds_generated_column: false,
    })
}

/// Reads a list in parentheses.
fn parse_names(mut list: Cursor) -> Option<Vec<String>> {
    list.eat_symbol('(').then_some(())?;
    list.split_list().into_iter().map(|mut name| Some(name.take_name()?.to_lowercase())).collect()
}

fn parse_action(mut action: Cursor) -> Option<Action> {
    if action.eat("CASCADE") { Some(Action::Cascade) } else { action.eat("SET NULL").then_some(Action::SetNull) }
}
