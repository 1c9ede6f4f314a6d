//! Brings the source up from a checkpoint, or from the present. Nothing is ever created on the server.

use std::collections::BTreeMap;
use std::sync::Arc;

use pipeline_api::{Result, Source, SourceContext, TableId};
use pipeline_cdc::{CaptureLoop, KeyOrder, Progress, Purpose, Settings};

use super::collections::CollectionTracker;
use super::reader::StreamReader;
use super::stream::{ChangeStream, Scope};
use super::{Capture, history};
use crate::catalog::Catalog;
use crate::client::Connection;
use crate::config::MongodbConfig;
use crate::reads::CollectionReader;
use crate::state::{Position, State};
use crate::table::Table;

pub async fn open(config: MongodbConfig, context: SourceContext<'_>) -> Result<Box<dyn Source>> {
    let connection = Connection::open(&config.address).await?;
    let saved = State::load(context.saved)?;
    history::check(&connection, &config, saved.as_ref()).await?;
    let scope = Scope::of(&connection, &config).await?;
    let catalog = Catalog::read(&connection, &config).await?;

    let is_continued = saved.as_ref().is_some_and(|state| !state.details.abandoned);
    let State { position, details } = match saved {
        Some(state) if is_continued => state,
        other => State {
            position: Position::after(catalog.time),
            details: other.map(|abandoned| abandoned.details).unwrap_or_default(),
        },
    };
    let start = position.next.previous();
    tracing::debug!("starting after {start}");

    let settings = Settings::new(&context, &config.capture, config.takes_snapshots());
    let reads = Arc::new(CollectionReader::new(connection.clone()));
    let mut capture = Capture::new(reads.clone(), settings, position, details.retired.clone());
    let mut collections =
        CollectionTracker::new(config.clone(), connection.clone(), catalog, details.earlier_names.clone());
    let mut copies: BTreeMap<TableId, Progress> = details.copies.iter().cloned().collect();
    for table in &details.tables {
        let progress = copies.remove(table.id());
        if progress.is_some() {
            collections.estimate(table.id(), &mut capture).await?;
        }
        restore_table(&collections, table, progress, &mut capture)?;
    }

    if details.finished {
        tracing::info!("the snapshot was finished by an earlier run; there is nothing to do");
    } else {
        collections.review_with(config.takes_snapshots() || details.abandoned, &mut capture).await?;
    }
    let stream = (!details.finished).then(|| ChangeStream::start(connection, scope, start));
    Ok(Box::new(CaptureLoop::new(StreamReader::new(stream, start, collections, reads), capture)))
}

/// Moves a checkpoint's table into `capture`, and applies the edits of the file that concern it.
fn restore_table(
    collections: &CollectionTracker,
    stored: &Table,
    progress: Option<Progress>,
    capture: &mut Capture,
) -> Result<()> {
    let table = collections.new_table(&stored.collection(stored.id()), stored.since);
    // The updates that wait in the stream may have no images, so such a table comes back from the catalog.
    let needs_updates = stored.is_append_only && !table.is_append_only;
    if needs_updates || !collections.config.capture.takes(table.id()) {
        capture.retire_table(stored);
        return Ok(());
    }

    let schema = table.schema.clone();
    let has_new_keys = table.form.id_type != stored.form.id_type;
    let purpose = resnapshot_for_edit(stored, &table);
    capture.restore_table(table, &stored.schema, progress)?;
    if has_new_keys {
        capture.snapshot.change_schema(schema.clone(), KeyOrder::Changed)?;
    }
    match purpose {
        Some(purpose) => capture.snapshot.recopy(schema, purpose, "the file gives it other columns"),
        None => Ok(()),
    }
}

/// Why the delivered rows must be read again, if they must.
fn resnapshot_for_edit(old: &Table, new: &Table) -> Option<Purpose> {
    let old_type = |id: u32| old.schema.columns.iter().find(|column| column.id == id).map(|column| &column.ty);
    let is_retyped = new.schema.columns.iter().any(|column| old_type(column.id).is_some_and(|ty| *ty != column.ty));
    if is_retyped || old.form != new.form {
        Some(Purpose::Repair)
    } else {
        new.schema.columns.iter().any(|column| old_type(column.id).is_none()).then_some(Purpose::Backfill)
    }
}
