//! The checks that come before a run: those that need no server, and those that look at the cluster.

use std::collections::BTreeMap;

use pipeline_api::{ChangeMode, Code, Error, Problem, Result, SinkInspection, SinkTable};
use uuid::Uuid;

use crate::client::Client;
use crate::config::ElasticsearchConfig;
use crate::index::{self, Index, Owner, name_of};
use crate::mapping;
use crate::progress::ProgressDocument;
use crate::sender::of_table;

pub fn check(config: &ElasticsearchConfig, tables: &[SinkTable]) -> Vec<Problem> {
    let mut problems = Vec::new();
    let mut owners = BTreeMap::new();
    for table in tables {
        let id = &table.schema.id;
        let name = name_of(id);
        let mut refuse = |cause: String, fix: &str| {
            let problem = Problem::error(format!("{id} cannot be written to an index: {cause}"))
                .with_code(Code::UnsupportedTable);
            problems.push(problem.of_table(id).at(config.place).fix(fix));
        };

        let route = "give the table another id with a `route`";
        if let Some(cause) = index::check_name(&name) {
            refuse(format!("the name of an index {cause}"), route);
        }
        if let Some(other) = owners.insert(name.clone(), id) {
            refuse(format!("{other} would go to the same index, {name}"), route);
        }
        if name == config.marker_index {
            refuse("the sink keeps its markers there".to_owned(), route);
        }
        for cause in table.schema.columns.iter().filter_map(mapping::check_names) {
            refuse(cause, "give the column another name with a `projection`");
        }
        if table.schema.key.is_empty() && table.change_mode != ChangeMode::Appends {
            refuse(
                "it has no key, so an update or a delete could not find its document".to_owned(),
                "give it one with `primary-keys` in a transform, name it in the source's `append-only-tables`, or leave it out of this sink's `tables`",
            );
        }
        if table.origins.len() > 1 && table.origins.iter().any(|origin| !table.origin_rows.contains_key(origin)) {
            refuse(
                "it merges several tables, and nothing in its key tells their documents apart".to_owned(),
                "add `__schema_name__` or `__table_name__` to the projection and to `primary-keys`",
            );
        }
    }
    problems
}

fn forget_writer(config: &ElasticsearchConfig, writer: &str) -> String {
    format!("DELETE /{}/_doc/{writer}", config.marker_index)
}

/// Fails unless an index that this state has not written may be taken over.
pub async fn check_takeover(config: &ElasticsearchConfig, client: &Client, index: &Index) -> Result<()> {
    if let Some(Owner { writer, .. }) = index.owner().filter(|owner| owner.writer != config.writer())
        && ProgressDocument::read(client, &config.marker_index, &writer).await?.exists()
    {
        let fix =
            "`route` this pipeline's table to another name; or, if that pipeline is gone for good, delete the index";
        return Err(Error::new(Code::DestinationTaken, format!("pipeline {writer} writes it")).with_fix(fix));
    }
    if !index::is_empty(client, &index.name).await? {
        let message =
            "it has documents that this pipeline's state has not written, and only an empty index is taken over";
        return Err(Error::new(Code::DestinationTaken, message)
            .with_fix("delete the index, or `route` this pipeline's table to another name"));
    }
    Ok(())
}

pub async fn inspect(config: &ElasticsearchConfig, tables: &[SinkTable], lineage: Option<Uuid>) -> SinkInspection {
    let mut found = SinkInspection::default();
    if let Err(error) = inspect_cluster(config, tables, lineage, &mut found).await {
        found.problems.push(error.into());
    }
    found.problems = found.problems.into_iter().map(|problem| problem.at(config.place)).collect();
    found
}

async fn inspect_cluster(
    config: &ElasticsearchConfig,
    tables: &[SinkTable],
    lineage: Option<Uuid>,
    found: &mut SinkInspection,
) -> Result<()> {
    let client = Client::connect(config).await?;
    let writer = config.writer();
    let document = ProgressDocument::read(&client, &config.marker_index, &writer).await?;
    if let Some(marker) = document.progress.marker.filter(|marker| Some(marker.lineage) != lineage) {
        let fix = format!(
            "restore the state that belongs to it. To start afresh, delete the pipeline's indexes and send: {}",
            forget_writer(config, &writer)
        );
        found.problems.push(marker.foreign(&format!("index {} of {client}", config.marker_index), lineage).fix(fix));
    }

    let owner = lineage.map(|lineage| Owner { writer, lineage });
    for id in tables.iter().map(|table| &table.schema.id) {
        let name = name_of(id);
        if index::check_name(&name).is_some() {
            continue;
        }
        let action = async {
            match Index::find(&client, &name).await? {
                None => Ok(Some("create")),
                Some(index) if owner.is_some() && index.owner() == owner => Ok(None),
                Some(index) => check_takeover(config, &client, &index).await.map(|()| Some("take over the empty")),
            }
        };
        match action.await {
            Ok(verb) => found.actions.extend(verb.map(|verb| format!("{verb} index {name}"))),
            Err(error) if error.is_transient() => return Err(error),
            Err(error) => found.problems.push(of_table(error, id).into()),
        }
    }
    Ok(())
}
