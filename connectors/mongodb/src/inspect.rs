//! Looks at a server before a run, and samples its collections. Nothing here changes it.

use std::collections::BTreeSet;

use mongodb::bson::{RawDocument, doc};
use pipeline_api::{
    Change, ChangeBatch, Changes, Event, FoundTable, Inspection, Output, Problem, Result, SourceState, TableId,
    Warning, closest, now_micros,
};
use pipeline_cdc::CapturedTable;

use crate::catalog::{self, database_of};
use crate::client::{ClusterTime, Connection, Cursor};
use crate::config::MongodbConfig;
use crate::document::Inference;
use crate::source::history;
use crate::state::{Details, State};
use crate::table::{EarlierNames, Table};

const INFERENCE_DOCUMENTS: usize = 1000;
const SPELLING_DOCUMENTS: usize = 20;

pub async fn inspect(config: &MongodbConfig, saved: Option<&SourceState>, found: &mut Inspection) -> Result<()> {
    let state = saved.map(State::load).transpose()?.flatten();
    let details = state.as_ref().map(|state| state.details.clone()).unwrap_or_default();
    let earlier_names = details.all_earlier_names(config);
    let connection = Connection::open(&config.address).await?;
    let collections = catalog::list(&connection, config).await?;

    let existing: Vec<TableId> = collections.iter().map(|collection| collection.id.clone()).collect();
    let known: Vec<&TableId> = details.tables.iter().chain(&details.retired).map(Table::id).collect();
    found.problems.extend(config.capture.unmatched_patterns(&existing, "", &known));

    for collection in collections.iter().filter(|collection| config.capture.takes(&collection.id)) {
        let id = &collection.id;
        let may_wait = state.is_some() && !config.capture.names_outright(id);
        let problems = Vec::from_iter(collection.obstacle(config, &earlier_names));
        if !config.capture.admit(id, may_wait, problems, &mut found.problems) || collection.is_time_series {
            continue;
        }

        let table = Table::new(config, collection, ClusterTime::default(), &earlier_names);
        if config.declaration(id).is_some() {
            let misspelt = misspelt_columns(&connection, &table).await?;
            found.problems.extend(misspelt.into_iter().map(|problem| problem.at(config.capture.place).of_table(id)));
        }
        found.identities.insert(id.clone(), table.identities());
        let estimated_rows = Some(catalog::estimated_rows(&connection, id).await?);
        found.tables.push(FoundTable { schema: table.schema, estimated_rows, old_rows_fix: None });
    }
    history::check(&connection, config, state.as_ref()).await
}

/// A field that no document has gives NULL, so a misspelt column would go unnoticed.
async fn misspelt_columns(connection: &Connection, table: &Table) -> Result<Vec<Problem>> {
    let mut names = BTreeSet::new();
    let mut cursor = first_documents(connection, table.id(), SPELLING_DOCUMENTS).await?;
    while let Some(batch) = cursor.next().await? {
        let fields = batch.documents()?.into_iter().flat_map(RawDocument::iter_elements).flatten();
        names.extend(fields.map(|field| field.key().to_string()));
    }

    let undeclared = || names.iter().map(String::as_str).filter(|name| table.schema.position(name).is_none());
    let columns = table.schema.columns.iter().filter(|column| Some(column.id) != table.form.document_column);
    let misspelt = columns.filter(|column| !names.contains(&column.name)).filter_map(|column| {
        let message = format!("the first documents of {} have no field `{}`", table.id(), column.name);
        let similar = closest(&column.name, undeclared())?;
        Some(Problem::warning(Warning::MissingColumn, message).fix(format!("did you mean `{similar}`?")))
    });
    Ok(misspelt.collect())
}

async fn first_documents(connection: &Connection, id: &TableId, count: usize) -> Result<Cursor> {
    // A limit of zero would be none.
    let command = doc! { "find": id.name(), "limit": count.max(1) as i64 };
    Cursor::open(connection, database_of(id), command).await.map_err(|error| error.of_table(id))
}

pub async fn sample(
    config: &MongodbConfig,
    tables: &[TableId],
    saved: Option<&SourceState>,
    rows: usize,
    output: &mut dyn Output,
) -> Result<()> {
    let earlier_names = Details::load(saved)?.all_earlier_names(config);
    let connection = Connection::open(&config.address).await?;
    for collection in catalog::list(&connection, config).await?.iter().filter(|found| tables.contains(&found.id)) {
        let table = Table::new(config, collection, ClusterTime::default(), &earlier_names);
        let mut decoder = table.decoder();
        let mut cursor = first_documents(&connection, table.id(), rows).await?;
        let time = now_micros();
        while let Some(batch) = cursor.next().await? {
            let mut reads = Vec::new();
            for document in batch.documents()? {
                let change = Change { time, ..Change::default() };
                match decoder.push(document) {
                    Ok(row) => reads.push(Change { new: Some(row), ..change }),
                    Err(misfit) => output.reject(decoder.describe(document, misfit, change)).await?,
                }
            }
            let batch = ChangeBatch::gather(&table.schema, &decoder.finish()?, reads.into_iter())?;
            if !batch.is_empty() {
                output
                    .emit(Event::Changes(ChangeBatch { changes: Changes::Read { time, backfill: false }, ..batch }))
                    .await?;
            }
        }
    }
    Ok(())
}

/// The keys that suit a random sample of the first collection that the file selects.
pub async fn infer(config: &MongodbConfig) -> Result<Vec<(&'static str, String)>> {
    let connection = Connection::open(&config.address).await?;
    let collections = catalog::list(&connection, config).await?;
    let mut inference = Inference::default();
    if let Some(id) = collections.iter().map(|found| &found.id).find(|id| config.capture.takes(id)) {
        let stages = vec![doc! { "$sample": { "size": INFERENCE_DOCUMENTS as i64 } }];
        let command = doc! { "aggregate": id.name(), "pipeline": stages, "cursor": {} };
        let mut cursor = Cursor::open(&connection, database_of(id), command).await?;
        while let Some(batch) = cursor.next().await? {
            batch.documents()?.into_iter().for_each(|document| inference.add(document));
        }
    }
    Ok(inference.options())
}

/// The lines for mongosh that turn on the images which are missing.
pub async fn setup_script(config: &MongodbConfig) -> Result<String> {
    let connection = Connection::open(&config.address).await?;
    let collections = catalog::list(&connection, config).await?;
    let selected = collections.iter().filter(|found| config.capture.takes(&found.id) && !found.is_time_series);
    let lacking = selected.filter(|found| found.obstacle(config, &EarlierNames::new()).is_some());
    Ok(lacking.map(|found| catalog::images_command(&found.id) + "\n").collect())
}
