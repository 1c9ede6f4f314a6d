//! Decides which column of a target takes which planned column, and how the target must be altered for that.
//!
//! A column is known by its id, so the sink stores a [`Layout`] that ties each id to a column of the target. A column that
//! the layout lacks takes over the target's column of the same name, with the type that the user has given it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pipeline_api::{Code, Column, ColumnType, Error, Result, SinkTable, TableId};
use pipeline_tables::identity_columns;
use serde::{Deserialize, Serialize};

use crate::dialect::{Connection, Dialect, KeyShare};
use crate::target::{Alteration, Generation, NewColumn, NewKey, NewTable, TableName, Target, TargetColumn};
use crate::types::{SqlType, Values};

/// The column that tells the rows of a merged table's origins apart, where no other does.
pub const ORIGIN_COLUMN: &str = "_origin";
pub const ORIGIN_ID: u32 = u32::MAX;
/// The invisible key of a table with none, in a database that has no other [`Target::row_id`].
pub const ROW_ID_COLUMN: &str = "_row_id";

/// The planned columns as of the last time that the target was altered for them. Every later release must be able to read this.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub columns: Vec<LaidColumn>,
    pub key: LaidKey,
    /// See [`SinkTable::masks`].
    pub masks: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct LaidKey {
    pub columns: Vec<u32>,
    pub is_nullable: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LaidColumn {
    pub planned: Column,
    /// Its name in the target, which may differ in letter case.
    pub name: String,
    /// The type that a new table would have had for it.
    pub wanted: String,
}

impl Layout {
    pub fn column(&self, id: u32) -> Option<&LaidColumn> {
        self.columns.iter().find(|laid| laid.planned.id == id)
    }

    pub fn has_origin_column(&self) -> bool {
        self.column(ORIGIN_ID).is_some()
    }

    /// Gives each column the id that its name has here. A plan that is made outside a run may have other ids.
    fn renumber(&self, planned: &SinkTable) -> SinkTable {
        let laid_id = |column: &Column| {
            self.columns.iter().find(|laid| laid.planned.name == column.name).map(|laid| laid.planned.id)
        };
        let mut schema = (*planned.schema).clone();
        let mut taken = BTreeSet::from_iter(schema.columns.iter().filter_map(laid_id));
        let mut native_types = BTreeMap::new();
        for column in &mut schema.columns {
            let native = planned.native_types.get(&column.id);
            let free_id = (column.id..ORIGIN_ID).find(|id| !taken.contains(id));
            column.id = laid_id(column).or(free_id).unwrap_or(column.id);
            taken.insert(column.id);
            native_types.extend(native.map(|native| (column.id, native.clone())));
        }
        SinkTable { schema: Arc::new(schema), native_types, ..planned.clone() }
    }
}

/// A planned table, with the type that a new target would have for each column.
pub struct Wanted {
    pub id: TableId,
    /// The [`ORIGIN_COLUMN`] comes last, if there is one.
    pub columns: Vec<(Column, SqlType)>,
    /// The columns whose type is the source's own.
    native: Vec<usize>,
    pub key: Vec<usize>,
    /// The columns that tell rows apart. See [`identity_columns`].
    pub identity: Vec<usize>,
    pub masks: String,
}

/// A column as the target has it once it is altered.
#[derive(Debug, Clone, PartialEq)]
pub struct MappedColumn {
    pub planned: Column,
    pub target: TargetColumn,
    pub is_key: bool,
    /// The target has the type that a new table would have.
    pub is_as_wanted: bool,
    /// That type is the source's own.
    pub is_native: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Mapping {
    pub columns: Vec<MappedColumn>,
    pub key: Vec<usize>,
    pub identity: Vec<usize>,
    pub alterations: Vec<Alteration>,
    /// The layout after those.
    pub layout: Layout,
    /// The columns that the sink has filled, and that someone has dropped from the target.
    pub lost_columns: Vec<String>,
}

pub fn needs_origin_column(planned: &SinkTable) -> bool {
    planned.origins.len() > 1 && planned.origins.iter().any(|origin| !planned.origin_rows.contains_key(origin))
}

/// `is_key` tells whether `column` is among the `key`.
pub fn key_share<'a>(is_key: bool, key: impl Iterator<Item = &'a Column>) -> KeyShare {
    let varies = |column: &&Column| matches!(column.ty, ColumnType::Text | ColumnType::Bytes) || column.ty.is_nested();
    if is_key { KeyShare::OneOf(key.filter(varies).count().max(1)) } else { KeyShare::None }
}

impl Wanted {
    pub async fn of(
        planned: &SinkTable,
        has_origin_column: bool,
        dialect: &dyn Dialect,
        connection: &mut dyn Connection,
    ) -> Result<Self> {
        let mut columns = planned.schema.columns.clone();
        let mut key = planned.schema.key.clone();
        let mut identity = identity_columns(planned);
        if has_origin_column || needs_origin_column(planned) {
            if !key.is_empty() {
                key.push(columns.len());
            }
            identity.push(columns.len());
            columns.push(Column::new(ORIGIN_ID, ORIGIN_COLUMN, ColumnType::Text, false));
        }

        let mut typed = Vec::new();
        let mut native_columns = Vec::new();
        for (index, column) in columns.iter().enumerate() {
            let share = key_share(key.contains(&index), key.iter().map(|&index| &columns[index]));
            let native = match planned.native_types.get(&column.id) {
                Some(native) => connection.native_type(native, share).await?,
                None => None,
            };
            let native = native.filter(|native| native.values.is_delivered_as(&column.ty));
            if native.is_some() {
                native_columns.push(index);
            }
            typed.push((column.clone(), native.unwrap_or_else(|| dialect.nearest_type(column, share))));
        }
        Ok(Self {
            id: planned.schema.id.clone(),
            columns: typed,
            native: native_columns,
            key,
            identity,
            masks: planned.masks.clone(),
        })
    }

    pub fn new_table(&self, name: &TableName) -> NewTable {
        let new_column = |(column, ty): &(Column, SqlType)| NewColumn {
            name: column.name.clone(),
            declaration: ty.declaration.clone(),
            is_nullable: column.nullable,
        };
        let key = self.new_key(|index| self.columns[index].0.name.clone());
        NewTable { name: name.clone(), columns: self.columns.iter().map(new_column).collect(), key }
    }

    fn key_ids(&self) -> LaidKey {
        let columns = || self.key.iter().map(|&index| &self.columns[index].0);
        LaidKey {
            columns: columns().map(|column| column.id).collect(),
            is_nullable: columns().any(|column| column.nullable),
        }
    }

    fn new_key(&self, name_of: impl Fn(usize) -> String) -> NewKey {
        let names = self.key.iter().copied().map(name_of).collect();
        match self.key_ids() {
            _ if self.key.is_empty() => NewKey::None,
            LaidKey { is_nullable: true, .. } => NewKey::Indexed(names),
            _ => NewKey::Primary(names),
        }
    }
}

/// Matches the columns of one table.
struct Matcher<'a> {
    target: &'a Target,
    layout: &'a Layout,
    /// By column id, the text of the value that the target's rows get in a new column.
    fills: &'a BTreeMap<u32, String>,
    alterations: Vec<Alteration>,
    lost_columns: Vec<String>,
}

impl Mapping {
    /// For a table that has been planned outside a run, as by `validate` or `verify`.
    pub async fn outside_run(
        planned: &SinkTable,
        target: &Target,
        layout: Option<&Layout>,
        dialect: &dyn Dialect,
        connection: &mut dyn Connection,
    ) -> Result<Self> {
        let planned = layout.map_or_else(|| planned.clone(), |layout| layout.renumber(planned));
        let wanted = Wanted::of(&planned, layout.is_some_and(Layout::has_origin_column), dialect, connection).await?;
        Self::new(&wanted, target, layout, &BTreeMap::new())
    }

    /// `layout` is absent for a table that is being taken over.
    pub fn new(
        wanted: &Wanted,
        target: &Target,
        layout: Option<&Layout>,
        fills: &BTreeMap<u32, String>,
    ) -> Result<Self> {
        let empty = Layout::default();
        let mut matcher = Matcher {
            target,
            layout: layout.unwrap_or(&empty),
            fills,
            alterations: Vec::new(),
            lost_columns: Vec::new(),
        };
        for laid in &matcher.layout.columns {
            let is_planned = wanted.columns.iter().any(|(column, _)| column.id == laid.planned.id);
            if !is_planned && target.column(&laid.name).is_some() {
                matcher.alterations.push(Alteration::Drop { name: laid.name.clone() });
            }
        }

        let mut columns = Vec::new();
        let mut laid_columns = Vec::new();
        for (index, (planned, ty)) in wanted.columns.iter().enumerate() {
            let column = matcher.place(planned, ty, wanted);
            laid_columns.push(LaidColumn {
                planned: planned.clone(),
                name: column.name.clone(),
                wanted: ty.declaration.clone(),
            });
            let is_as_wanted = column.ty.declaration == ty.declaration;
            columns.push(MappedColumn {
                planned: planned.clone(),
                target: column,
                is_key: wanted.key.contains(&index),
                is_as_wanted,
                is_native: wanted.native.contains(&index),
            });
        }

        let Matcher { mut alterations, lost_columns, .. } = matcher;
        let key = wanted.new_key(|index| columns[index].target.name.clone());
        if layout.is_some_and(|layout| has_outdated_key(layout, &wanted.key_ids(), target)) {
            alterations.push(Alteration::Key(key));
        } else if wanted.key.is_empty() && target.row_id.is_empty() {
            alterations.push(Alteration::AddRowId);
        }

        let is_written = |index: &usize| columns[*index].target.generation != Generation::Computed;
        let identity = if wanted.key.is_empty() {
            wanted.identity.iter().copied().filter(is_written).collect()
        } else {
            wanted.key.clone()
        };
        let layout = Layout { columns: laid_columns, key: wanted.key_ids(), masks: wanted.masks.clone() };
        let mapping = Self { columns, key: wanted.key.clone(), identity, alterations, layout, lost_columns };
        mapping.check(target).map_err(|error| error.of_table(&wanted.id))?;
        Ok(mapping)
    }

    fn check(&self, target: &Target) -> Result<()> {
        let refusal = |message: String, fix: &str| Err(Error::new(Code::UnsupportedTable, message).with_fix(fix));
        if let Some(obstacle) = &target.obstacle {
            return refusal(
                obstacle.clone(),
                "drop it and let the pipeline create it, or `route` the table to another name",
            );
        }
        if let Some(MappedColumn { target, .. }) =
            self.columns.iter().find(|column| column.target.is_lossy && !column.is_as_wanted)
        {
            let message = format!(
                "its column {} has the type {}, which would round values without a word",
                target.name, target.ty.declaration
            );
            return refusal(message, "declare the column without a precision");
        }
        for column in &target.columns {
            let is_ours = self.columns.iter().any(|own| own.target.name == column.name) || self.alters(&column.name);
            if !is_ours && !column.is_nullable && !column.has_default {
                let message = format!(
                    "its column {} is NOT NULL and has no default, and the pipeline has no value for it",
                    column.name
                );
                return refusal(message, "give the column a default, or add a column of that name with a `projection`");
            }
        }
        Ok(())
    }

    fn alters(&self, column: &str) -> bool {
        self.alterations
            .iter()
            .any(|each| matches!(each, Alteration::Drop { name } | Alteration::Change { name, .. } if name == column))
    }

    pub fn column(&self, id: u32) -> Option<&MappedColumn> {
        self.columns.iter().find(|column| column.planned.id == id)
    }

    pub fn has_origin_column(&self) -> bool {
        self.layout.has_origin_column()
    }

    /// Whether the target stores values that the pipeline does not write.
    pub fn leaves_columns(&self, target: &Target) -> bool {
        let is_written = |name: &String| self.columns.iter().any(|column| column.target.name == *name);
        target.columns.iter().any(|column| column.generation != Generation::Computed && !is_written(&column.name))
    }

    /// Whether a unique key could refuse a row for one that has another key.
    pub fn has_other_unique_key(&self, target: &Target) -> bool {
        let is_unwritten = |name: &String| self.columns.iter().all(|column| column.target.name != *name);
        let is_harmless = |columns: &[String]| {
            let has_key = !self.key.is_empty()
                && self.key.iter().all(|&index| columns.contains(&self.columns[index].target.name));
            has_key || (!columns.is_empty() && columns.iter().all(is_unwritten))
        };
        !target.unique_keys.iter().all(|key| is_harmless(&key.columns))
    }

    /// Whether the target itself refuses a second row with a key.
    pub fn is_key_enforced(&self, target: &Target) -> bool {
        let is_in_key = |name: &String| {
            self.columns.iter().any(|column| column.is_key && !column.planned.nullable && column.target.name == *name)
        };
        target.unique_keys.iter().any(|key| !key.columns.is_empty() && key.columns.iter().all(is_in_key))
    }
}

/// A primary key follows the planned key only if it has been that key. The user's own stays.
fn has_outdated_key(layout: &Layout, planned: &LaidKey, target: &Target) -> bool {
    let sorted = |mut ids: Vec<u32>| {
        ids.sort_unstable();
        ids
    };
    let id_of = |name: &String| layout.columns.iter().find(|laid| laid.name == *name).map(|laid| laid.planned.id);
    let ids = target
        .primary_key()
        .iter()
        .flat_map(|key| &key.columns)
        .filter(|name| *name != ROW_ID_COLUMN)
        .map(id_of)
        .collect::<Option<Vec<_>>>();
    let Some(actual) = ids.map(sorted) else { return false };
    let former = sorted(layout.key.columns.clone());
    let is_changed = former != sorted(planned.columns.clone()) || (planned.is_nullable && !layout.key.is_nullable);
    is_changed && (actual.is_empty() || actual == former)
}

impl Matcher<'_> {
    fn place(&mut self, planned: &Column, ty: &SqlType, wanted: &Wanted) -> TargetColumn {
        let laid = self.layout.column(planned.id);
        if let Some(laid) = laid
            && let Some(actual) = self.target.column(&laid.name)
        {
            return self.follow(planned, ty, laid, actual);
        }
        if let Some(namesake) = self.namesake(planned, wanted) {
            return namesake.clone();
        }

        if let Some(laid) = laid {
            self.lost_columns.push(laid.name.clone());
        }
        let fill = self.fills.get(&planned.id).cloned();
        self.alterations.push(Alteration::Add { name: planned.name.clone(), ty: ty.clone(), fill });
        TargetColumn::added(&planned.name, ty.clone())
    }

    /// The user's column of the same name. One that differs in letter case counts if no other column could mean it.
    fn namesake(&self, planned: &Column, wanted: &Wanted) -> Option<&TargetColumn> {
        let is_alike = |name: &str| name.to_lowercase() == planned.name.to_lowercase();
        let is_alone = wanted.columns.iter().filter(|(column, _)| is_alike(&column.name)).count() == 1;
        let free = || {
            self.target.columns.iter().filter(|column| self.layout.columns.iter().all(|laid| laid.name != column.name))
        };
        free()
            .find(|column| column.name == planned.name)
            .or_else(|| free().find(|column| is_alone && is_alike(&column.name)))
    }

    /// Makes the same changes to the target's column as the plan has had since the layout.
    fn follow(&mut self, planned: &Column, ty: &SqlType, laid: &LaidColumn, actual: &TargetColumn) -> TargetColumn {
        let mut column = actual.clone();
        if planned.name != laid.planned.name {
            column.name.clone_from(&planned.name);
        }
        column.is_nullable |= planned.nullable && !laid.planned.nullable && actual.generation == Generation::None;

        // The user's own type stays, unless the column has got values that it cannot hold.
        let is_ours = actual.ty.declaration == laid.wanted;
        let is_outgrown = planned.ty != laid.planned.ty
            && !actual.ty.values.holds(&ty.values)
            && !matches!(actual.ty.values, Values::Other { .. });
        if ty.declaration != laid.wanted
            && (is_ours || is_outgrown)
            && !planned.is_leftover
            && actual.generation != Generation::Computed
        {
            column.ty = ty.clone();
        }

        if column != *actual {
            self.alterations.push(Alteration::Change {
                name: actual.name.clone(),
                new_name: column.name.clone(),
                new_type: Some(column.ty.clone()).filter(|ty| ty.declaration != actual.ty.declaration),
                drops_not_null: column.is_nullable && !actual.is_nullable,
            });
        }
        column
    }
}
