//! Works out what a RENAME TABLE does to each name, and recognises the working copies of online migrations.

use std::collections::BTreeMap;

use pipeline_api::TableId;

/// What one statement does to one name. Tables are called by the names that they had before it.
pub struct NameChange {
    pub name: TableId,
    /// The table that has the name afterwards, if any has.
    pub taken_by: Option<TableId>,
    /// The name that the table which had this one has afterwards.
    pub moved_to: Option<TableId>,
}

/// Nets a statement's renames, each from one name to another, into one change for each name.
pub fn net_changes(renames: Vec<(TableId, TableId)>) -> Vec<NameChange> {
    let mut table_by_name: BTreeMap<TableId, Option<TableId>> = BTreeMap::new();
    for (from, to) in renames {
        let table = table_by_name.insert(from.clone(), None).unwrap_or(Some(from));
        table_by_name.insert(to, table);
    }

    let mut name_by_table: BTreeMap<TableId, TableId> =
        table_by_name.iter().filter_map(|(name, table)| Some((table.clone()?, name.clone()))).collect();
    table_by_name
        .into_iter()
        .map(|(name, taken_by)| NameChange { moved_to: name_by_table.remove(&name), name, taken_by })
        .collect()
}

/// The table of which this is the working copy, as gh-ost and pt-online-schema-change name it.
pub fn original_of(working_copy: &TableId) -> Option<TableId> {
    let name = working_copy.name().strip_prefix('_')?;
    let name = name.strip_suffix("_gho").or(name.strip_suffix("_new"))?;
    Some(TableId::new(working_copy.namespace().iter().map(String::as_str).chain([name])))
}
