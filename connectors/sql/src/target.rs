//! A table as the database has it, and the changes that can be made to it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::types::SqlType;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TableName {
    /// MySQL calls this a database.
    pub schema: String,
    pub name: String,
}

impl TableName {
    pub fn new(schema: &str, name: &str) -> Self {
        Self { schema: schema.to_owned(), name: name.to_owned() }
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.schema, self.name)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Target {
    /// How a statement names the table's own rows, without those of any table that inherits from it.
    pub own_rows: String,
    pub columns: Vec<TargetColumn>,
    pub unique_keys: Vec<UniqueKey>,
    /// Those that start or end at this table.
    pub foreign_keys: Vec<ForeignKey>,
    /// The quoted names of columns that together tell any row from all others. It is empty if there are none.
    pub row_id: Vec<String>,
    /// The names of the user's triggers that fire when it is written.
    pub triggers: Vec<String>,
    /// The user lacks the right to see its triggers, so it may have others.
    pub may_hide_triggers: bool,
    /// Why it cannot be a target, if that is so.
    pub obstacle: Option<String>,
    /// This differs once the table has been made anew, where the database can tell.
    pub incarnation: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct TargetColumn {
    pub name: String,
    pub ty: SqlType,
    pub is_nullable: bool,
    pub has_default: bool,
    pub generation: Generation,
    /// The quoted name of a sequence that numbers new rows, and that does not follow the rows by itself.
    pub sequence: Option<String>,
    /// The server changes some values of this type in ways that cannot be checked.
    pub is_lossy: bool,
}

impl TargetColumn {
    /// A column as the sink adds it to a table.
    pub(crate) fn added(name: &str, ty: SqlType) -> Self {
        Self {
            name: name.to_owned(),
            ty,
            is_nullable: true,
            has_default: false,
            generation: Generation::None,
            sequence: None,
            is_lossy: false,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Generation {
    None,
    /// It is computed from other columns, and takes no value.
    Computed,
    /// An insert may give it a value, and an update may not.
    AlwaysIdentity,
}

/// A constraint or an index that two rows can break together.
#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct UniqueKey {
    pub name: String,
    /// It is empty unless the key is made of whole, plain columns of all rows.
    pub columns: Vec<String>,
    pub is_primary: bool,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct ForeignKey {
    pub child: TableName,
    pub child_columns: Vec<String>,
    pub parent: TableName,
    pub parent_columns: Vec<String>,
    /// An update of the parent's columns changes the child's rows.
    pub follows_updates: bool,
}

impl Target {
    pub fn column(&self, name: &str) -> Option<&TargetColumn> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn primary_key(&self) -> Option<&UniqueKey> {
        self.unique_keys.iter().find(|key| key.is_primary)
    }

    /// The foreign keys that refer to this table, which has this name.
    pub fn references<'a>(&'a self, name: &'a TableName) -> impl Iterator<Item = &'a ForeignKey> {
        self.foreign_keys.iter().filter(move |key| key.parent == *name)
    }
}

pub struct NewTable {
    pub name: TableName,
    pub columns: Vec<NewColumn>,
    pub key: NewKey,
}

#[derive(Debug, Clone, PartialEq)]
pub struct NewColumn {
    pub name: String,
    pub declaration: String,
    pub is_nullable: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum NewKey {
    None,
    Primary(Vec<String>),
    /// A key that may be NULL cannot be a primary key, so it gets a plain index.
    Indexed(Vec<String>),
}

/// One change to a target. A column's `name` is the one that it has before any of the changes.
#[derive(Debug, Clone, PartialEq)]
pub enum Alteration {
    Drop {
        name: String,
    },
    /// The column is nullable. The rows that are there get the value that has the text `fill`.
    Add {
        name: String,
        ty: SqlType,
        fill: Option<String>,
    },
    Change {
        name: String,
        new_name: String,
        new_type: Option<SqlType>,
        drops_not_null: bool,
    },
    /// It takes the place of the primary key. It has the new names of its columns.
    Key(NewKey),
    /// Gives the table a [`Target::row_id`].
    AddRowId,
}
