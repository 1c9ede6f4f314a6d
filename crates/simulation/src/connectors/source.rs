//! The `source` block for the fake database.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use pipeline_api::{
    Change, ChangeMode, Code, Declared, Error, FoundTable, Inspection, Options, Output, Rereading, Result, Source,
    SourceConfig, SourceContext, SourceProperties, SourceState, TableId, TableProperties, TypedState,
};
use pipeline_cdc::{CaptureLoop, CaptureOptions, ExistingRows, Settings};

use super::capture::{Capture, Details, Position};
use super::log_reader::FakeLogReader;
use super::reads::Reads;
use crate::link::Link;
use crate::servers::Database;

type State = TypedState<Position, Details>;

/// Ranges of this size overflow after a few rows, and are given up after a few changes.
const SMALL_RANGE_BYTES: usize = 400;

pub struct DatabaseSource {
    link: Link,
    options: CaptureOptions,
}

impl DatabaseSource {
    pub fn read(link: Link, options: &mut Options) -> Self {
        Self { link, options: CaptureOptions::read(options, "shop.orders") }
    }
}

fn check_log(database: &Database, state: Option<&State>) -> Result<()> {
    match state.map(|state| state.position.offset) {
        Some(offset) if !database.has_log_from(offset) => {
            let message = format!("the log is wanted from {offset}, and was confirmed up to {}", database.confirmed);
            Err(Error::new(Code::LogLost, message))
        }
        _ => Ok(()),
    }
}

fn unsupported() -> Error {
    Error::new(Code::Unsupported, "no schedule asks for this")
}

#[async_trait]
impl SourceConfig for DatabaseSource {
    fn properties(&self) -> SourceProperties {
        SourceProperties {
            product: "fake",
            rereading: Rereading::Snapshots { is_automatic: true },
            has_one_log: true,
            has_partitions: false,
            is_bounded: false,
        }
    }

    fn identity(&self) -> String {
        "the fake database".to_owned()
    }

    fn declared(&self) -> Declared<'_> {
        self.options.declared(2)
    }

    fn table_properties(&self, _: &TableId) -> TableProperties {
        TableProperties::of(ChangeMode::Changes)
    }

    fn locate(&self, _: &TableId, change: &Change) -> String {
        format!("transaction {}", change.transaction)
    }

    async fn inspect(&self, saved: Option<&SourceState>) -> Inspection {
        let mut inspection = Inspection::default();
        let inspected = self.link.request("inspect the database", |world| {
            for table in world.database.tables().values() {
                let schema = table.definition.schema();
                inspection.tables.push(FoundTable { schema, estimated_rows: None, old_rows_fix: None });
            }
            check_log(&world.database, saved.map(State::load).transpose()?.flatten().as_ref())
        });
        let outcome = inspected.await;
        inspection.conclude(outcome, self.options.place)
    }

    async fn sample(&self, _: &[TableId], _: Option<&SourceState>, _: usize, _: &mut dyn Output) -> Result<()> {
        Err(unsupported())
    }

    async fn open(&self, context: SourceContext<'_>) -> Result<Box<dyn Source>> {
        let saved = State::load(context.saved)?;
        let opened = self.link.request("open the log", |world| {
            check_log(&world.database, saved.as_ref()).map(|()| world.database.head())
        });
        let head = opened.await?;

        let mut settings = Settings::new(&context, &self.options, true);
        if self.link.world().one_in(4) {
            settings.range_size.bytes = SMALL_RANGE_BYTES;
        }
        let position = saved.as_ref().map_or(Position { offset: head, partial: None }, |state| state.position.clone());
        let reader = FakeLogReader::new(self.link.clone(), position.offset, head);
        let mut capture = Capture::new(Arc::new(Reads::new(self.link.clone())), settings, position, Vec::new());

        if let Some(State { details, .. }) = saved {
            let mut copies = BTreeMap::from_iter(details.copies);
            for table in details.tables {
                let schema = table.schema.clone();
                capture.restore_table(table, &schema, copies.remove(&schema.id))?;
            }
        } else {
            for table in self.link.world().database.tables_at(head).values() {
                capture.add_table(table.definition.clone().into(), ExistingRows::Snapshot)?;
            }
        }
        Ok(Box::new(CaptureLoop::new(reader, capture)))
    }

    fn abandon_log(&self, _: &SourceState) -> Result<SourceState> {
        Err(unsupported())
    }
}
