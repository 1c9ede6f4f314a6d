use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::{Array, RecordBatch, StringArray};
use pipeline_api::{ColumnType, LogicalType, Result, RowsBuilder, TableId, TableSchema, text};
use pipeline_cdc::Purpose;
use serde::{Deserialize, Serialize};

use crate::ddl::parser::Alteration;
use crate::types::declared::DeclaredType;

/// A captured table as of the log's position. Checkpoints store it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub schema: Arc<TableSchema>,
    /// One for each column of `schema`.
    pub attributes: Vec<Attribute>,
    pub last_column_id: u32,
    /// See [`Table::identity`]. It is zero until another table has taken the name.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub successor: u64,
    /// The name that a table which is no longer captured has gone on under.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renamed_to: Option<TableId>,
    /// By column name in lower case. A column that the log has yet to show may be here already.
    pub declared: BTreeMap<String, DeclaredType>,
    /// Earlier events are skipped, and the table's copy holds their rows.
    pub since: u64,
    /// What the log has shown since the catalog was last reviewed. The table is not read until then.
    pub unreviewed: Option<Unreviewed>,
    /// Each ALTER of the working copy of an online migration, once its creation has been seen.
    pub migration: Option<Vec<Vec<Alteration>>>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Unreviewed {
    /// Why old rows have changed.
    pub copy: Option<(Purpose, String)>,
    /// The ids of the columns that have been given a type.
    pub retyped: Vec<u32>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Attribute {
    /// What its values are decoded to. It differs from the column's type where `text-columns` names it.
    pub decoded: ColumnType,
    /// As of the last review. Empty if the log brought it since.
    pub sql_type: String,
    /// The character set and the collation of text.
    pub collation: Option<(String, String)>,
    /// Where the log has shown another than `sql_type` has. The array keeps "none" apart from "no news" in JSON.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "logged_flavor")]
    pub logged_type: Option<[Option<LogicalType>; 1]>,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

impl Table {
    pub fn logical_types(&self) -> Vec<Option<LogicalType>> {
        let flavor = |attribute: &Attribute| {
            attribute
                .logged_type
                .clone()
                .map_or_else(|| crate::types::logical::of_sql(&attribute.sql_type), |[logged]| logged)
        };
        self.attributes.iter().map(flavor).collect()
    }

    /// For the checks of a file. A run has no use for the collations, since it compares exactly.
    pub fn logical_types_with_collations(&self) -> Vec<Option<LogicalType>> {
        let flavor = |(attribute, flavor): (&Attribute, Option<LogicalType>)| {
            let ignores_case = attribute.collation.as_ref().is_some_and(|(_, collation)| collation.ends_with("_ci"));
            flavor.or(ignores_case.then_some(LogicalType::CaseInsensitive))
        };
        self.attributes.iter().zip(self.logical_types()).map(flavor).collect()
    }

    /// One that has no columns until its first table map.
    pub fn unknown(id: &TableId) -> Self {
        let schema = Arc::new(TableSchema { id: id.clone(), columns: Vec::new(), key: Vec::new() });
        Self {
            schema,
            attributes: Vec::new(),
            last_column_id: 0,
            successor: 0,
            renamed_to: None,
            declared: BTreeMap::new(),
            since: 0,
            unreviewed: None,
            migration: None,
        }
    }

    /// The server has no lasting number for a table that a reader may see, so this one follows the logged renames.
    pub fn identity(&self) -> u64 {
        if self.successor == 0 { Self::new_identity(&self.schema.id, 0) } else { self.successor }
    }

    /// For the table that has this name from this position of the binlog on.
    pub fn new_identity(id: &TableId, position: u64) -> u64 {
        xxhash_rust::xxh3::xxh3_64_with_seed(id.to_string().as_bytes(), position)
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.schema.columns.iter().position(|column| column.name.to_lowercase() == name.to_lowercase())
    }

    pub fn declared(&self, column: usize) -> Option<DeclaredType> {
        self.declared.get(&self.schema.columns[column].name.to_lowercase()).copied()
    }

    /// Notes that old rows have changed.
    pub fn require_resnapshot(&mut self, purpose: Purpose, reason: &str) {
        let copy = &mut self.unreviewed.get_or_insert_default().copy;
        if copy.as_ref().is_none_or(|(known, _)| *known < purpose) {
            *copy = Some((purpose, reason.to_owned()));
        }
    }

    /// Whether ranges of keys mean the same in both.
    pub fn has_key_order_of(&self, other: &Self) -> bool {
        let attributes =
            |table: &Self| table.schema.key.iter().map(|&index| table.attributes[index].clone()).collect::<Vec<_>>();
        self.schema.key_ids() == other.schema.key_ids() && attributes(self) == attributes(other)
    }

    pub fn builder(&self) -> RowsBuilder {
        let mut decoded = (*self.schema).clone();
        decoded
            .columns
            .iter_mut()
            .zip(&self.attributes)
            .for_each(|(column, attribute)| column.ty = attribute.decoded.clone());
        RowsBuilder::new(&Arc::new(decoded))
    }

    /// Takes the rows of a [`Table::builder`].
    pub fn finish(&self, builder: &mut RowsBuilder) -> Result<RecordBatch> {
        let rows = builder.finish()?;
        let mut arrays = rows.columns().to_vec();
        let mut is_converted = false;
        for ((array, column), Attribute { decoded, .. }) in
            arrays.iter_mut().zip(&self.schema.columns).zip(&self.attributes)
        {
            if column.ty != *decoded {
                let texts = (0..array.len()).map(|row| array.is_valid(row).then(|| text::value(decoded, array, row)));
                (*array, is_converted) = (Arc::new(texts.collect::<StringArray>()), true);
            }
        }
        Ok(if is_converted { RecordBatch::try_new(self.schema.arrow(), arrays)? } else { rows })
    }
}
