//! A block of `tables`, which gives collections typed columns.

use pipeline_api::{Column, ColumnType, Options, Problem, Selector};
use pipeline_expressions::{ColumnDefinition, Sql, parse_definitions};

use crate::document::{ID, IdType};
use crate::help;

const DOCUMENT: &str = "document";
const ID_TYPE: &str = "id.type";

#[derive(Debug, Clone)]
pub struct Declaration {
    pub tables: Selector,
    /// One of them is [`ID`].
    pub columns: Vec<Column>,
    /// The index of the column that holds the whole document.
    pub document_column: Option<usize>,
    pub id_type: IdType,
}

/// What a collection has if the file declares nothing.
impl Default for Declaration {
    fn default() -> Self {
        let columns = vec![id_column(), Column::new(0, DOCUMENT, ColumnType::Json, true)];
        Self { tables: Selector::default(), columns: with_ids(columns), document_column: Some(1), id_type: IdType::Any }
    }
}

impl Declaration {
    pub fn read(options: &mut Options) -> Option<Self> {
        options.explain(help::DECLARATION);
        let tables = options.require("name", "shop.orders").selector("name");
        let id_type =
            options.choice(ID_TYPE, &[("any", IdType::Any), ("string", IdType::String), ("uuid", IdType::Uuid)]);
        let definitions = Sql::read(options, "columns", parse_definitions);

        let mut declaration = Self { tables: tables?, id_type: id_type.unwrap_or(IdType::Any), ..Self::default() };
        if let Some(definitions) = definitions
            && let Err(problem) = declaration.set_columns(definitions.value)
        {
            options.report("columns", problem);
        }
        Some(declaration)
    }

    fn set_columns(&mut self, definitions: Vec<ColumnDefinition>) -> Result<(), Problem> {
        let mut columns = Vec::new();
        if definitions.iter().all(|definition| definition.column.name != ID) {
            columns.push(id_column());
        }

        self.document_column = None;
        for ColumnDefinition { column, metadata, .. } in definitions {
            if let Some(metadata) = metadata {
                let is_document = metadata == DOCUMENT && column.ty == ColumnType::Json && column.name != ID;
                if !is_document || self.document_column.replace(columns.len()).is_some() {
                    let problem = Problem::error("a collection's only METADATA is its whole document, once");
                    return Err(problem.about(column.name).fix("write `document JSON METADATA FROM 'document'`"));
                }
            }
            if column.name == ID {
                self.check_id(&column.ty)?;
            }
            // MongoDB has no NOT NULL, so the snapshot would find that out only when a sink fails.
            columns.push(Column { nullable: column.name != ID, ..column });
        }
        self.columns = with_ids(columns);
        Ok(())
    }

    fn check_id(&mut self, ty: &ColumnType) -> Result<(), Problem> {
        match ty {
            ColumnType::Text => Ok(()),
            ColumnType::Int32 | ColumnType::Int64 if self.id_type == IdType::Any => {
                self.id_type = IdType::Integer;
                Ok(())
            }
            _ => Err(Problem::error(format!("`{ID}` cannot be {ty} here"))
                .about(ID)
                .fix(format!("declare it STRING; or BIGINT, with no `{ID_TYPE}`, if all are whole numbers"))),
        }
    }
}

fn id_column() -> Column {
    Column::new(0, ID, ColumnType::Text, false)
}

fn with_ids(mut columns: Vec<Column>) -> Vec<Column> {
    for index in 0..columns.len() {
        columns[index].id = Column::id_by_name(0, &columns[index].name, &columns[..index]);
    }
    columns
}
