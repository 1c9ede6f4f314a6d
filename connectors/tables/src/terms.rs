//! Reads a key that gives some tables a list each, as Flink CDC's `partition.key` does.

use std::collections::BTreeMap;

/// Each list is found by its table's id as text.
pub fn parse_terms(text: &str) -> Result<BTreeMap<String, Vec<String>>, String> {
    let mut by_table = BTreeMap::new();
    for entry in text.split(';').filter(|entry| !entry.trim().is_empty()) {
        let (id, terms) = entry.split_once(':').ok_or("write TABLE:TERM,TERM;TABLE:TERM")?;
        let terms = terms.split(',').map(|term| term.trim().to_owned()).collect();
        by_table.insert(id.trim().to_owned(), terms);
    }
    Ok(by_table)
}
