//! A captured table as of the log's position. Checkpoints store it, so its serialized form must not change.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow_array::{Array, ArrayRef, BooleanArray, RecordBatch, StringArray};
use pipeline_api::{
    ColumnType, ConstantDefault, ExcludedColumn, LogicalType, NativeType, Result, RowSet, RowsBuilder, TableId,
    TableNotes, TableSchema, cast, text,
};
use pipeline_cdc::{Purpose, SourceTypes};
use serde::{Deserialize, Serialize};

use super::partitions::Partitions;
use crate::ddl::Alteration;
use crate::types::{DeclaredType, PRODUCT, declaration, logical};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub schema: Arc<TableSchema>,
    /// There is one attribute for each column of `schema`, in the same order.
    pub attributes: Vec<Attribute>,
    /// The highest column id that has been given out.
    pub last_column_id: u32,
    /// The [identity](Table::identity) of the last table that has taken this name. It is zero until one has.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub successor: u64,
    /// The new name of a table that is no longer captured because it was renamed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renamed_to: Option<TableId>,
    /// The table has gone on under that name with no gap, and the engine has yet to be told so.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_continued: bool,
    /// Only its inserts have been captured.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_append_only: bool,
    /// The declared types, by column name in lower case. A column that the log has yet to show may be here already.
    pub declared: BTreeMap<String, DeclaredType>,
    /// The ids of the declared booleans that have held another number, and are integers since.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub integers: BTreeSet<u32>,
    /// The columns that the file excludes, in the order of their names. `schema` lacks them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub excluded: Vec<ExcludedColumn>,
    /// The columns' comments as of the last review, by column id.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub comments: BTreeMap<u32, String>,
    /// By column id, the text of each constant default that the engine has yet to be told of.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub defaults: BTreeMap<u32, String>,
    #[serde(default, skip_serializing_if = "Partitions::is_default")]
    pub partitions: Partitions,
    /// Events before this ordinal are skipped, and the table's snapshot includes their rows.
    pub since: u64,
    /// What the log has shown since the last review. The table is not read until the next one.
    pub unreviewed: Option<Unreviewed>,
    /// Each ALTER of the working copy of an online migration, once the log has shown that copy's creation.
    pub migration: Option<Vec<Vec<Alteration>>>,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

impl Table {
    /// A table that has no columns yet.
    pub fn unknown(id: &TableId) -> Self {
        Self {
            schema: Arc::new(TableSchema { id: id.clone(), columns: Vec::new(), key: Vec::new() }),
            attributes: Vec::new(),
            last_column_id: 0,
            successor: 0,
            renamed_to: None,
            is_continued: false,
            is_append_only: false,
            declared: BTreeMap::new(),
            integers: BTreeSet::new(),
            excluded: Vec::new(),
            comments: BTreeMap::new(),
            defaults: BTreeMap::new(),
            partitions: Partitions::default(),
            since: 0,
            unreviewed: None,
            migration: None,
        }
    }

    /// Tells this table from others that have had its name. The server has no lasting number for a table that a reader
    /// may see, so this one follows the logged renames.
    pub fn identity(&self) -> u64 {
        if self.successor == 0 { Self::new_identity(&self.schema.id, 0) } else { self.successor }
    }

    /// An identity for the table that has this name from this position of the binlog on.
    pub fn new_identity(id: &TableId, position: u64) -> u64 {
        xxhash_rust::xxh3::xxh3_64_with_seed(id.to_string().as_bytes(), position)
    }

    /// The index of the column with this name. Like the server, it ignores case.
    pub fn position(&self, name: &str) -> Option<usize> {
        let name = name.to_lowercase();
        self.schema.columns.iter().position(|column| column.name.to_lowercase() == name)
    }

    pub fn declared(&self, column: usize) -> Option<DeclaredType> {
        self.declared.get(&self.schema.columns[column].name.to_lowercase()).copied()
    }

    /// The type that a table map gives the column.
    pub fn logged_type(&self, column: usize) -> ColumnType {
        match (self.declared(column), &self.attributes[column].decoded) {
            (Some(DeclaredType::Boolean), ColumnType::Boolean) => ColumnType::Int16,
            (Some(DeclaredType::Uuid | DeclaredType::Inet4 | DeclaredType::Inet6), ColumnType::Text)
            | (Some(DeclaredType::Vector), ColumnType::Array(_)) => ColumnType::Bytes,
            (_, decoded) => decoded.clone(),
        }
    }

    /// Gives the columns in `integers` that type.
    pub fn apply_integers(&mut self) {
        for index in 0..self.attributes.len() {
            let is_boolean = self.attributes[index].decoded == ColumnType::Boolean && self.declared(index).is_some();
            if is_boolean && self.integers.contains(&self.schema.columns[index].id) {
                self.attributes[index].decoded = ColumnType::Int16;
                let column = &mut Arc::make_mut(&mut self.schema).columns[index];
                if column.ty == ColumnType::Boolean {
                    column.ty = ColumnType::Int16;
                }
            }
        }
    }

    /// Takes over what the catalog cannot tell: which booleans are integers, and which excluded columns have new names.
    pub fn adopt(&mut self, captured: &Self) {
        self.adopt_exclusions(captured);
        let integers = captured.schema.columns.iter().filter(|column| captured.integers.contains(&column.id));
        let indexes: Vec<usize> = integers.filter_map(|column| self.position(&column.name)).collect();
        self.integers = indexes.into_iter().map(|index| self.schema.columns[index].id).collect();
        self.apply_integers();
    }

    pub fn notes(&self) -> TableNotes {
        let mut types = BTreeMap::new();
        for (column, attribute) in self.schema.columns.iter().zip(&self.attributes) {
            types.insert(column.id, NativeType { product: PRODUCT.to_owned(), declaration: attribute.declaration() });
        }
        TableNotes { excluded: self.excluded.clone(), comments: self.comments.clone(), types }
    }

    pub fn take_defaults(&mut self) -> Vec<ConstantDefault> {
        let texts = std::mem::take(&mut self.defaults);
        let mut defaults = Vec::new();
        for (column, attribute) in self.schema.columns.iter().zip(&self.attributes) {
            let Some(text) = texts.get(&column.id) else { continue };
            let value = parse_default(text, &column.ty).filter(|_| column.ty == attribute.decoded);
            defaults.push(ConstantDefault { table: self.schema.id.clone(), column: column.id, value });
        }
        defaults
    }

    pub fn source_types(&self) -> SourceTypes {
        let name = |attribute: &Attribute| attribute.changed_type.as_ref().unwrap_or(&attribute.sql_type).clone();
        SourceTypes { names: self.attributes.iter().map(name).collect(), has_unsized_numeric: false }
    }

    pub fn logical_types(&self) -> Vec<Option<LogicalType>> {
        self.attributes.iter().map(Attribute::logical_type).collect()
    }

    /// Also marks the text that ignores case, for the checks of a file. A run has no use for that, since it compares
    /// exactly.
    pub fn logical_types_with_collations(&self) -> Vec<Option<LogicalType>> {
        let logical_type = |attribute: &Attribute| match attribute.logical_type() {
            None if attribute.ignores_case() => Some(LogicalType::CaseInsensitive),
            other => other,
        };
        self.attributes.iter().map(logical_type).collect()
    }

    /// Notes that old rows have changed, so that the next review takes a re-snapshot. The weightiest purpose stays.
    pub fn require_resnapshot(&mut self, purpose: Purpose, reason: &str) {
        let resnapshot = &mut self.unreviewed.get_or_insert_default().resnapshot;
        if resnapshot.as_ref().is_none_or(|known| known.purpose < purpose) {
            *resnapshot = Some(Resnapshot { purpose, reason: reason.to_owned() });
        }
    }

    /// Notes that the rows of these partitions have changed, so that the next review reads them again.
    pub fn require_read_of(&mut self, partitions: &[String]) {
        let rows = self.partitions.rows(partitions, &self.schema);
        self.unreviewed.get_or_insert_default().changed_partitions.add(&rows);
    }

    /// The attributes of the key's columns, in the order of the key.
    pub fn key_attributes(&self) -> impl Iterator<Item = &Attribute> {
        self.schema.key.iter().map(|&index| &self.attributes[index])
    }

    /// Whether ranges of keys mean the same in both tables.
    pub fn has_key_order_of(&self, other: &Self) -> bool {
        self.schema.key_ids() == other.schema.key_ids() && self.key_attributes().eq(other.key_attributes())
    }

    /// A builder whose columns have the types that values are decoded to.
    pub fn rows_builder(&self) -> RowsBuilder {
        let mut schema = (*self.schema).clone();
        for (column, attribute) in schema.columns.iter_mut().zip(&self.attributes) {
            column.ty = attribute.decoded.clone();
        }
        RowsBuilder::new(&Arc::new(schema))
    }

    /// Takes the rows of a [`Table::rows_builder`], and turns the columns that `text-columns` names into text.
    pub fn finish_rows(&self, builder: &mut RowsBuilder) -> Result<RecordBatch> {
        let rows = builder.finish()?;
        let columns = || self.schema.columns.iter().zip(&self.attributes);
        if columns().all(|(column, attribute)| column.ty == attribute.decoded) {
            return Ok(rows);
        }

        let mut arrays = rows.columns().to_vec();
        for (array, (column, attribute)) in arrays.iter_mut().zip(columns()) {
            if column.ty != attribute.decoded {
                *array = Arc::new(to_text(&attribute.decoded, array.as_ref()));
            }
        }
        Ok(RecordBatch::try_new(self.schema.arrow(), arrays)?)
    }
}

fn parse_default(text: &str, ty: &ColumnType) -> Option<ArrayRef> {
    match (ty, text) {
        (ColumnType::Boolean, "0" | "1") => Some(Arc::new(BooleanArray::from(vec![text == "1"]))),
        _ if *ty == ColumnType::Text || ty.is_number() => {
            cast::convert(&(Arc::new(StringArray::from(vec![text])) as ArrayRef), &ColumnType::Text, ty)
        }
        _ => None,
    }
}

fn to_text(ty: &ColumnType, array: &dyn Array) -> StringArray {
    (0..array.len()).map(|row| array.is_valid(row).then(|| text::value(ty, array, row))).collect()
}

/// What is known of a column beside its entry in the schema.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Attribute {
    /// The type that values are decoded to. It differs from the column's type where `text-columns` names the column.
    pub decoded: ColumnType,
    /// The type as of the last review. It is empty if the log has brought the column since.
    pub sql_type: String,
    /// The type that the log has shown, if that is a number or a time and differs from `sql_type`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changed_type: Option<String>,
    /// The same for a type of any other kind, with its collation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changed_declaration: Option<String>,
    /// Only text has a collation.
    pub collation: Option<Collation>,
    /// The logical type that the log has shown, if that differs from the one of `sql_type`. In JSON, the array keeps a
    /// change to no logical type apart from no change.
    #[serde(rename = "logged_flavor", default, skip_serializing_if = "Option::is_none")]
    pub changed_logical_type: Option<[Option<LogicalType>; 1]>,
}

impl Attribute {
    /// The type as of the log's position, with its collation.
    pub fn declaration(&self) -> String {
        let collation = self.collation.as_ref().map(|collation| collation.name.as_str());
        let changed = self.changed_declaration.clone().or_else(|| self.changed_type.clone());
        changed.unwrap_or_else(|| declaration::with_collation(&self.sql_type, collation))
    }

    fn logical_type(&self) -> Option<LogicalType> {
        match &self.changed_logical_type {
            Some([logged]) => logged.clone(),
            None => logical::of_sql(&self.sql_type),
        }
    }

    fn ignores_case(&self) -> bool {
        self.collation.as_ref().is_some_and(|collation| collation.name.ends_with("_ci"))
    }
}

/// A checkpoint stores this as a pair.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "(String, String)", into = "(String, String)")]
pub struct Collation {
    pub charset: String,
    pub name: String,
}

impl From<(String, String)> for Collation {
    fn from((charset, name): (String, String)) -> Self {
        Self { charset, name }
    }
}

impl From<Collation> for (String, String) {
    fn from(collation: Collation) -> Self {
        (collation.charset, collation.name)
    }
}

/// What the next review must know of the statements that the log has shown.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Unreviewed {
    /// This is set if old rows have changed.
    #[serde(rename = "copy")]
    pub resnapshot: Option<Resnapshot>,
    /// Another table has taken the name, and no statement says how its columns relate to the old ones.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_replaced: bool,
    /// The rows of the partitions that have been dropped, truncated or exchanged.
    #[serde(default, skip_serializing_if = "RowSet::is_empty")]
    pub changed_partitions: RowSet,
    /// Where rows have come in that the log has not shown. Even an append-only table needs those.
    #[serde(default, skip_serializing_if = "RowSet::is_empty")]
    pub new_rows: RowSet,
    /// The ids of the columns that have been given a type.
    pub retyped: Vec<u32>,
    /// The constant defaults of the new columns that the table lacks so far, by their names in lower case.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub defaults: BTreeMap<String, String>,
    /// A statement has added a column that no table map has shown yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lacks_columns: bool,
    /// The statements that apply together with that table map, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub postponed: Vec<Vec<Alteration>>,
}

/// A re-snapshot that is due. A checkpoint stores this as a pair.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "(Purpose, String)", into = "(Purpose, String)")]
pub struct Resnapshot {
    pub purpose: Purpose,
    pub reason: String,
}

impl From<(Purpose, String)> for Resnapshot {
    fn from((purpose, reason): (Purpose, String)) -> Self {
        Self { purpose, reason }
    }
}

impl From<Resnapshot> for (Purpose, String) {
    fn from(resnapshot: Resnapshot) -> Self {
        (resnapshot.purpose, resnapshot.reason)
    }
}
