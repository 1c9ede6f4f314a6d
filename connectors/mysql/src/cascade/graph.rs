//! Finds the children in the catalog.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use pipeline_api::{Code, Problem, Result, TableId, TableSchema};

use crate::catalog::{self, CatalogTable, ForeignKey, Table};
use crate::client::{Session, Variables, sql};
use crate::config::MysqlConfig;

/// From version 9.6 on, MySQL logs the rows that its foreign keys change, unless it is told to leave those to InnoDB.
pub fn is_logged_by_server(variables: &Variables) -> bool {
    variables.get("innodb_native_foreign_keys") == "OFF"
}

/// The children as the catalog has them now.
#[derive(Default)]
pub struct Graph {
    pub keys: BTreeMap<TableId, Vec<ForeignKey>>,
    /// The parents whose own keys the user may not see, each with one of its children.
    pub hidden: BTreeMap<TableId, TableId>,
    /// The captured tables whose keys the user may not see, since the grants are on their columns.
    pub hidden_captured: BTreeSet<TableId>,
}

impl Graph {
    /// `known` has the keys of tables that need not be asked about, and gains those of the others.
    pub async fn read(
        session: &mut Session,
        captured: &[CatalogTable],
        config: &MysqlConfig,
        known: &mut HashMap<TableId, Vec<ForeignKey>>,
    ) -> Result<Self> {
        let mut graph = Self::default();
        let wants_cascades = |id: &&TableId| !config.capture.is_append_only(id);
        let mut seen: BTreeSet<TableId> =
            captured.iter().map(CatalogTable::id).filter(wants_cascades).cloned().collect();
        let mut waiting: Vec<(TableId, Option<TableId>)> = seen.iter().map(|id| (id.clone(), None)).collect();
        while let Some((id, child)) = waiting.pop() {
            if !known.contains_key(&id) {
                let Some(keys) = catalog::cascading_keys(session, &id).await? else {
                    match child {
                        Some(child) => drop(graph.hidden.insert(id, child)),
                        None => drop(graph.hidden_captured.insert(id)),
                    }
                    continue;
                };
                known.insert(id.clone(), keys);
            }
            let keys = &known[&id];
            let new_parents = keys.iter().filter(|key| seen.insert(key.parent.clone()));
            waiting.extend(new_parents.map(|key| (key.parent.clone(), Some(id.clone()))));
            if !keys.is_empty() {
                graph.keys.insert(id, keys.clone());
            }
        }
        Ok(graph)
    }

    /// An error for each captured table whose cascades cannot be worked out because of `columns.exclude`.
    pub fn exclusion_problems(&self, captured: &[CatalogTable], config: &MysqlConfig, account: &str) -> Vec<Problem> {
        let mut problems = Vec::new();
        for found in captured.iter().filter(|found| found.has_exclusions(config)) {
            let id = found.id();
            let mut key_columns = self.keys.get(id).into_iter().flatten().flat_map(|key| &key.columns);
            let problem = if self.hidden_captured.contains(id) {
                Problem::error(format!(
                    "{account} may not see the foreign keys of {id}, whose cascades the binlog lacks"
                ))
                .fix(format!("GRANT SHOW VIEW ON {} TO {account};", sql::table_name(id)))
                .with_code(Code::PermissionDenied)
            } else if let Some(name) = key_columns.find(|name| found.table.position(name).is_none()) {
                Problem::error(format!("cascades reach {id} through column {name}, which `columns.exclude` matches"))
                    .fix("take it out of `columns.exclude`, and leave it out in a transform")
                    .with_code(Code::UnsupportedTable)
            } else {
                continue;
            };
            problems.push(problem.of_table(id));
        }
        problems
    }

    /// Each child with the columns that its index needs, in the types that a table map gives them. A child that is not
    /// captured needs only those of its keys.
    pub async fn indexed_tables(
        &self,
        session: &mut Session,
        captured: &[CatalogTable],
        config: &MysqlConfig,
    ) -> Result<BTreeMap<TableId, Table>> {
        let mut tables = BTreeMap::new();
        for found in captured.iter().filter(|found| self.keys.contains_key(found.id())) {
            tables.insert(found.id().clone(), as_logged(&found.table, |_| true));
        }

        let others: Vec<TableId> = self.keys.keys().filter(|id| !tables.contains_key(id)).cloned().collect();
        for CatalogTable { table, .. } in catalog::describe_all(session, &others, &config.without_exclusions()).await? {
            let id = &table.schema.id;
            let own = self.keys.get(id).into_iter().flatten().flat_map(|key| &key.columns);
            let referenced =
                self.keys.values().flatten().filter(|key| key.parent == *id).flat_map(|key| &key.referenced);
            let mut needed: BTreeSet<usize> = own.chain(referenced).filter_map(|name| table.position(name)).collect();
            needed.extend(&table.schema.key);
            tables.insert(id.clone(), as_logged(&table, |column| needed.contains(&column)));
        }
        Ok(tables)
    }
}

fn as_logged(table: &Table, is_kept: impl Fn(usize) -> bool) -> Table {
    let kept: Vec<usize> = (0..table.attributes.len()).filter(|column| is_kept(*column)).collect();
    let schema = TableSchema {
        id: table.schema.id.clone(),
        columns: kept.iter().map(|&column| table.schema.columns[column].clone()).collect(),
        key: table.schema.key.iter().filter_map(|column| kept.iter().position(|other| other == column)).collect(),
    };
    let as_logged =
        |&column: &usize| catalog::Attribute { decoded: table.logged_type(column), ..table.attributes[column].clone() };
    Table { schema: Arc::new(schema), attributes: kept.iter().map(as_logged).collect(), ..table.clone() }
}
