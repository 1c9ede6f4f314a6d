//! The `source` block of type `file`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use async_trait::async_trait;
use pipeline_api::{
    Change, ChangeMode, Declared, Error, Inspection, Options, Output, Place, Problem, Rereading, Result, Source,
    SourceConfig, SourceContext, SourceProperties, SourceReplay, SourceState, TableId, TableProperties,
};
use pipeline_formats::DeclaredTable;

use super::lines::{LineReader, Position};
use super::reader::{FileSource, State};

pub struct FileConfig {
    tables: Vec<FileTable>,
}

struct FileTable {
    declared: DeclaredTable,
    path: PathBuf,
    /// Where the pipeline file gives the path.
    place: Place,
}

impl FileTable {
    fn read(options: &mut Options) -> Option<Self> {
        let declared = DeclaredTable::read_for_file(options);
        let path = options.require("path", "orders.jsonl").path("path");
        Some(Self { declared: declared?, path: path.unwrap_or_default(), place: options.place("path") })
    }

    /// Finds what would keep the file from being read. It does not open the file, which may be a pipe.
    fn problem(&self) -> Option<Problem> {
        let cause = match std::fs::metadata(&self.path) {
            Ok(found) if found.is_dir() => "it is a folder".to_owned(),
            Ok(_) => return None,
            Err(cause) => cause.to_string(),
        };
        let problem = Problem::from(Error::io("read", &self.path, cause));
        Some(problem.at(self.place).fix("a path starts at this file's folder"))
    }

    fn open(&self, position: Position) -> Result<LineReader> {
        LineReader::open(&self.declared, &self.path, position)
    }
}

impl FileConfig {
    pub fn read(options: &mut Options) -> Self {
        options.explain(&[("tables", "A list of the tables to read. Each names its file and declares its columns.")]);
        options.require("tables", "[{name: orders, path: orders.jsonl, columns: id BIGINT}]");
        let tables = options.blocks("tables", FileTable::read);
        DeclaredTable::check_all(tables.iter().map(|table| &table.declared), options);
        Self { tables }
    }

    fn table(&self, id: &TableId) -> Option<&FileTable> {
        self.tables.iter().find(|table| table.declared.id() == id)
    }
}

#[async_trait]
impl SourceConfig for FileConfig {
    fn properties(&self) -> SourceProperties {
        SourceProperties {
            product: "",
            rereading: Rereading::EveryRun,
            has_one_log: false,
            has_partitions: false,
            is_bounded: true,
        }
    }

    fn identity(&self) -> String {
        "files".to_owned()
    }

    fn declared(&self) -> Declared<'_> {
        Declared::Tables(self.tables.iter().map(|table| table.declared.schema.clone()).collect())
    }

    fn table_properties(&self, table: &TableId) -> TableProperties {
        let change_mode = self.table(table).map_or(ChangeMode::Changes, |table| table.declared.change_mode());
        TableProperties::of(change_mode)
    }

    fn locate(&self, table: &TableId, change: &Change) -> String {
        let path = self.table(table).map(|table| table.path.to_string_lossy()).unwrap_or_default();
        format!("{path}:{}", change.position)
    }

    async fn inspect(&self, _saved: Option<&SourceState>) -> Inspection {
        Inspection {
            tables: self.tables.iter().map(|table| table.declared.to_found()).collect(),
            problems: self.tables.iter().filter_map(FileTable::problem).collect(),
            ..Inspection::default()
        }
    }

    async fn sample(
        &self,
        tables: &[TableId],
        _: Option<&SourceState>,
        rows: usize,
        output: &mut dyn Output,
    ) -> Result<()> {
        for table in tables.iter().filter_map(|id| self.table(id)) {
            let mut sequence = 0;
            table.open(Position::default())?.emit(rows, &mut sequence, output).await?;
        }
        Ok(())
    }

    async fn open(&self, context: SourceContext<'_>) -> Result<Box<dyn Source>> {
        let positions = State::load(context.saved)?.map(|state| state.position).unwrap_or_default();
        let mut files = Vec::new();
        for table in &self.tables {
            let position = positions.get(&table.declared.id().to_string()).copied().unwrap_or_default();
            files.push(table.open(position)?);
        }
        Ok(Box::new(FileSource::new(files)))
    }

    fn abandon_log(&self, saved: &SourceState) -> Result<SourceState> {
        Ok(saved.clone())
    }

    fn as_replay(&self) -> Option<&dyn SourceReplay> {
        Some(self)
    }
}

/// This serves a file that is read beside a log, and so only once.
#[async_trait]
impl SourceReplay for FileConfig {
    fn companions(&self, _table: &TableId) -> Vec<TableId> {
        Vec::new()
    }

    fn retracting_tables(&self, _saved: &SourceState) -> BTreeSet<TableId> {
        BTreeSet::new()
    }

    async fn gaps(&self, _tables: &BTreeSet<TableId>) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn rewind(&self, saved: &SourceState, tables: &BTreeSet<TableId>) -> Result<SourceState> {
        let Some(mut state) = State::load(saved)? else { return Ok(saved.clone()) };
        for id in tables {
            state.position.remove(&id.to_string());
        }
        state.store()
    }
}
