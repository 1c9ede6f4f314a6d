//! The `file` source: a file of JSON Lines for each table, read in turns from start to end.
//!
//! **Crashes.** No state outlasts the run, so the next one starts over. Within a run, a sink's recovery continues from
//! the checkpoint's offsets.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use pipeline_api::{
    Change, ChangeMode, Declared, Error, FoundTable, Inspection, Options, Output, Place, Problem, Rereading, Result,
    Source, SourceConfig, SourceContext, SourceProperties, SourceState, Step, TableId, TableProperties, TableSchema,
    TypedState,
};
use pipeline_formats::DeclaredTable;

use crate::lines::{Lines, Position};

/// Two tables take turns this often, so that a join of them holds little.
const TURN_LINES: usize = 8192;

type State = TypedState<Vec<Position>, ()>;

struct FileTable {
    declared: DeclaredTable,
    path: PathBuf,
    place: Place,
}

pub struct FileConfig(Vec<FileTable>);

impl FileConfig {
    pub fn read(options: &mut Options) -> Self {
        let tables = options.require("tables", "[{name: orders, path: orders.jsonl, columns: id BIGINT}]").blocks(
            "tables",
            |options| {
                let declared = DeclaredTable::read(options, false);
                let path = options.require("path", "orders.jsonl").path("path");
                Some(FileTable { declared: declared?, path: path.unwrap_or_default(), place: options.place("path") })
            },
        );
        DeclaredTable::check_all(tables.iter().map(|table| &table.declared), options);
        Self(tables)
    }

    fn table(&self, id: &TableId) -> Option<&FileTable> {
        self.0.iter().find(|table| table.declared.schema.id == *id)
    }

    fn schemas(&self) -> Vec<Arc<TableSchema>> {
        self.0.iter().map(|table| table.declared.schema.clone()).collect()
    }
}

#[async_trait]
impl SourceConfig for FileConfig {
    async fn inspect(&self, _: Option<&SourceState>) -> Inspection {
        let mut inspection = Inspection::default();
        for FileTable { declared, path, place } in &self.0 {
            let cause = match std::fs::metadata(path) {
                Ok(found) => found.is_dir().then(|| "it is a folder".to_owned()),
                Err(cause) => Some(cause.to_string()),
            };
            let problem = |cause| {
                Problem::from(Error::io("read", path, cause)).at(*place).fix("a path starts at this file's folder")
            };
            inspection.problems.extend(cause.map(problem));
            inspection.tables.push(FoundTable {
                schema: declared.schema.clone(),
                estimated_rows: None,
                old_rows_fix: None,
            });
        }
        inspection
    }

    async fn open(&self, context: SourceContext<'_>) -> Result<Box<dyn Source>> {
        let saved = State::load(context.saved)?.map(|state| state.position).unwrap_or_default();
        let open = |(index, table): (usize, &FileTable)| {
            Lines::open(&table.declared, &table.path, saved.get(index).copied().unwrap_or_default())
        };
        let files = self.0.iter().enumerate().map(open).collect::<Result<_>>()?;
        Ok(Box::new(FileSource { tables: self.schemas(), files, sequence: 0 }))
    }

    fn abandon_log(&self, saved: &SourceState) -> Result<SourceState> {
        Ok(saved.clone())
    }

    fn properties(&self) -> SourceProperties {
        SourceProperties { product: "", rereading: Rereading::EveryRun, is_bounded: true }
    }

    fn declared(&self) -> Declared<'_> {
        Declared::Tables(self.schemas())
    }

    fn identity(&self) -> String {
        "files".to_owned()
    }

    fn locate(&self, table: &TableId, change: &Change) -> String {
        format!(
            "{}:{}",
            self.table(table).map(|table| table.path.to_string_lossy()).unwrap_or_default(),
            change.position
        )
    }

    async fn sample(&self, tables: &[TableId], rows: usize, output: &mut dyn Output) -> Result<()> {
        for table in tables.iter().filter_map(|id| self.table(id)) {
            Lines::open(&table.declared, &table.path, Position::default())?.emit(rows, &mut 0, output).await?;
        }
        Ok(())
    }

    fn table_properties(&self, table: &TableId) -> TableProperties {
        TableProperties::of(self.table(table).map_or(ChangeMode::Changes, |table| table.declared.change_mode()))
    }
}

struct FileSource {
    tables: Vec<Arc<TableSchema>>,
    files: Vec<Lines>,
    sequence: u64,
}

#[async_trait]
impl Source for FileSource {
    fn tables(&self) -> Vec<Arc<TableSchema>> {
        self.tables.clone()
    }

    async fn step(&mut self, output: &mut dyn Output, _: Instant) -> Result<Step> {
        for file in self.files.iter_mut().filter(|file| !file.has_ended) {
            file.emit(TURN_LINES, &mut self.sequence, output).await?;
        }
        let finished = self.files.iter().all(|file| file.has_ended);
        let offset = self.files.iter().map(|file| file.position.bytes).sum();
        Ok(Step { offset, copying: !finished, caught_up: finished, finished, ..Step::default() })
    }

    fn checkpoint(&mut self) -> Result<SourceState> {
        State { position: self.files.iter().map(|file| file.position).collect(), details: () }.store()
    }

    fn confirm(&mut self) -> Result<()> {
        Ok(())
    }

    async fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
