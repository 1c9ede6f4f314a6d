//! Pieces of SQL that several modules need.

use pipeline_api::TableId;

pub fn identifier(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// A table's quoted name, after that of its database.
pub fn table_name(id: &TableId) -> String {
    let parts: Vec<String> = id.parts().iter().map(|part| identifier(part)).collect();
    parts.join(".")
}

/// Text as a literal. It is written in hex, so that no character in the text can end it.
pub fn literal(text: &str) -> String {
    format!("_utf8mb4 X'{}'", hex::encode(text))
}

/// Joins the items with commas.
pub fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}
