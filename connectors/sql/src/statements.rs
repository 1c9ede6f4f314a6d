//! The SQL that moves changes from a stage into a target. In each statement, `t` is the target and `s` the stage.

use pipeline_api::{Condition, RowSet, Span, Sweep, ValueSet, text};

use crate::dialect::Dialect;
use crate::mapping::{MappedColumn, Mapping};
use crate::target::{ForeignKey, Generation, NewColumn, TableName, Target};
use crate::types::Values;

/// What a row of a stage asks for. A stage stores the letter.
#[derive(Debug, Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Action {
    /// The key is a new one.
    Insert = b'i',
    /// The row takes the place of any with its key.
    Upsert = b'u',
    Delete = b'd',
    /// An update has changed the key. This row has the old key, and the next one is a [`Self::MoveTo`].
    MoveFrom = b'f',
    MoveTo = b't',
}

impl Action {
    pub fn parse(letter: &str) -> Option<Self> {
        [Self::Insert, Self::Upsert, Self::Delete, Self::MoveFrom, Self::MoveTo]
            .into_iter()
            .find(|action| letter.as_bytes() == [*action as u8])
    }

    pub fn removes(self) -> bool {
        matches!(self, Self::Delete | Self::MoveFrom)
    }
}

pub const WRITES: &str = "s.action IN ('i', 'u', 't')";
pub const REMOVES: &str = "s.action IN ('d', 'f')";
/// The letter of a row that has been applied, and stays only to supersede the earlier ones of its key.
pub const APPLIED: &str = "'x'";
pub const ALL_ROWS: &str = "1 = 1";
const NO_ROWS: &str = "1 = 0";

/// A stage's `seq` numbers its rows in their order. `log_order` is the [`pipeline_api::Change::sequence`].
const OWN_COLUMNS: [(&str, &str); 3] = [("seq", "bigint"), ("action", "char(1)"), ("log_order", "bigint")];
const OWN_VALUES: [Values; 3] =
    [Values::Other { digits: None }, Values::Other { digits: None }, Values::Other { digits: None }];

/// A stage names a column by its id, which stays through a rename.
pub fn stage_column(id: u32) -> String {
    format!("c{id}")
}

pub fn stage_columns(mapping: &Mapping) -> Vec<NewColumn> {
    let own = OWN_COLUMNS.map(|(name, ty)| NewColumn {
        name: name.to_owned(),
        declaration: ty.to_owned(),
        is_nullable: false,
    });
    let planned = mapping.columns.iter().map(|column| NewColumn {
        name: stage_column(column.planned.id),
        declaration: column.target.ty.base.clone(),
        is_nullable: true,
    });
    own.into_iter().chain(planned).collect()
}

/// The columns of a stage, as [`crate::Connection::load`] takes them.
pub fn loaded_columns(mapping: &Mapping) -> Vec<(String, &Values)> {
    let own = OWN_COLUMNS.iter().zip(&OWN_VALUES).map(|((name, _), values)| ((*name).to_owned(), values));
    own.chain(mapping.columns.iter().map(|column| (stage_column(column.planned.id), &column.target.ty.values)))
        .collect()
}

pub fn list(items: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(items).join(", ")
}

fn all_of(conditions: impl IntoIterator<Item = String>) -> String {
    let conditions = Vec::from_iter(conditions);
    if conditions.is_empty() { ALL_ROWS.to_owned() } else { format!("({})", conditions.join(" AND ")) }
}

pub fn any_of(conditions: impl IntoIterator<Item = String>) -> String {
    let conditions = Vec::from_iter(conditions);
    if conditions.is_empty() { NO_ROWS.to_owned() } else { format!("({})", conditions.join(" OR ")) }
}

/// Where a condition finds a column.
#[derive(Clone, Copy)]
pub enum Side {
    Target,
    /// The target, as the table `c` that refers to another.
    Child,
    /// The stage has this alias.
    Stage(&'static str),
}

const STAGE: Side = Side::Stage("s");

/// Each `rows` is a condition on `s`.
#[derive(Clone, Copy)]
pub struct Statements<'a> {
    pub dialect: &'a dyn Dialect,
    pub name: &'a TableName,
    pub target: &'a Target,
    pub mapping: &'a Mapping,
    pub stage: &'a str,
}

impl Statements<'_> {
    pub fn value(&self, side: Side, column: &MappedColumn) -> String {
        match side {
            Side::Target => format!("t.{}", self.dialect.identifier(&column.target.name)),
            Side::Child => format!("c.{}", self.dialect.identifier(&column.target.name)),
            Side::Stage(alias) => format!("{alias}.{}", stage_column(column.planned.id)),
        }
    }

    fn written(&self) -> impl Iterator<Item = &MappedColumn> {
        self.mapping.columns.iter().filter(|column| column.target.generation != Generation::Computed)
    }

    fn identity(&self) -> impl Iterator<Item = &MappedColumn> {
        self.mapping.identity.iter().map(|&index| &self.mapping.columns[index])
    }

    /// The target's row has exactly the key of the stage's row.
    fn has_key(&self, stage: Side) -> String {
        self.have_same_key(Side::Target, stage)
    }

    fn have_same_key(&self, target: Side, stage: Side) -> String {
        let mut conditions = Vec::new();
        for column in self.identity() {
            let mut pairs = vec![[target, stage].map(|side| self.value(side, column))];
            if !column.target.ty.values.compares_exactly() {
                pairs.push(pairs[0].each_ref().map(|value| self.dialect.exact(value)));
            }
            for [own, staged] in pairs {
                conditions.push(if column.planned.nullable {
                    self.dialect.equal_or_null(&own, &staged)
                } else {
                    format!("{own} = {staged}")
                });
            }
        }
        all_of(conditions)
    }

    fn fingerprint(&self, side: Side) -> String {
        let values = self.identity().map(|column| (self.value(side, column), &column.target.ty.values));
        self.dialect.fingerprint(&Vec::from_iter(values))
    }

    fn assignments<'a>(&self, columns: impl Iterator<Item = &'a MappedColumn>) -> Vec<(String, String)> {
        let settable = columns.filter(|column| column.target.generation == Generation::None);
        settable.map(|column| (self.dialect.identifier(&column.target.name), self.value(STAGE, column))).collect()
    }

    /// Updates the rows that the target has. It is `None` if they have nothing but their key.
    pub fn update(&self, rows: &str, skips_equal_rows: bool) -> Option<String> {
        let assignments = self.assignments(self.mapping.columns.iter().filter(|column| !column.is_key));
        if assignments.is_empty() || self.mapping.key.is_empty() {
            return None;
        }
        let (old, new): (Vec<String>, Vec<String>) =
            assignments.iter().map(|(name, value)| (format!("t.{name}"), value.clone())).unzip();
        let differs = self.dialect.differs(&old, &new).filter(|_| skips_equal_rows);
        let condition = all_of([WRITES.to_owned(), rows.to_owned(), self.has_key(STAGE)].into_iter().chain(differs));
        Some(self.dialect.update_join(&self.target.own_rows, &assignments, &format!("{} s", self.stage), &condition))
    }

    /// Finds a row whose new value in an identity column no update could give it.
    pub fn changed_identity(&self, rows: &str) -> Option<String> {
        let fixed = self
            .mapping
            .columns
            .iter()
            .filter(|column| !column.is_key && column.target.generation == Generation::AlwaysIdentity);
        let changes = Vec::from_iter(
            fixed.map(|column| format!("{} <> {}", self.value(Side::Target, column), self.value(STAGE, column))),
        );
        (!changes.is_empty() && !self.mapping.key.is_empty())
            .then(|| format!("{} WHERE {WRITES} AND {rows} AND {}", self.select_matches(), any_of(changes)))
    }

    fn select_matches(&self) -> String {
        format!("SELECT 1 FROM {} s JOIN {} t ON {}", self.stage, self.target.own_rows, self.has_key(STAGE))
    }

    /// Inserts the rows that the target lacks. With `is_empty`, it does not look for them there.
    pub fn insert(&self, rows: &str, is_empty: bool) -> String {
        let names = list(self.written().map(|column| self.dialect.identifier(&column.target.name)));
        let values = list(self.written().map(|column| self.value(STAGE, column)));
        let is_missing = if is_empty || self.mapping.key.is_empty() {
            ALL_ROWS.to_owned()
        } else {
            format!("NOT EXISTS (SELECT 1 FROM {} t WHERE {})", self.target.own_rows, self.has_key(STAGE))
        };
        let table = self.dialect.table(self.name);
        let overriding = self.dialect.identity_override();
        format!(
            "INSERT INTO {table} ({names}) {overriding} SELECT {values} FROM {} s WHERE {WRITES} AND {rows} AND {is_missing}",
            self.stage
        )
    }

    /// `which` is [`REMOVES`], or [`WRITES`] for rows that are to be inserted again.
    pub fn delete(&self, which: &str, rows: &str) -> String {
        let own_rows = &self.target.own_rows;
        if !self.mapping.key.is_empty() {
            let condition = format!("{which} AND {rows} AND {}", self.has_key(STAGE));
            return self.dialect.delete_join(own_rows, &format!("{} s", self.stage), &condition);
        }

        // Each row of the stage takes one equal row. An integer spares most rows their fingerprint, and may have an index.
        let is_telling = |column: &&MappedColumn| {
            !column.planned.nullable && matches!(column.target.ty.values, Values::Integer { .. })
        };
        let [own_number, staged_number] = [Side::Target, STAGE]
            .map(|side| self.identity().find(is_telling).map_or("0".to_owned(), |column| self.value(side, column)));
        let counts = format!(
            "SELECT {} AS print, MIN({staged_number}) AS number, COUNT(*) AS copies FROM {} s WHERE {which} AND {rows} GROUP BY 1",
            self.fingerprint(STAGE),
            self.stage
        );
        let row_id = || self.target.row_id.iter().enumerate();
        let ranked = format!(
            "(SELECT {}, g.copies, ROW_NUMBER() OVER (PARTITION BY g.print) AS place FROM {own_rows} t JOIN ({counts}) g \
             ON g.number = {own_number} AND g.print = {}) r",
            list(row_id().map(|(index, name)| format!("t.{name} AS id{index}"))),
            self.fingerprint(Side::Target)
        );
        let is_same_row = all_of(row_id().map(|(index, name)| format!("t.{name} = r.id{index}")));
        self.dialect.delete_join(own_rows, &ranked, &format!("r.place <= r.copies AND {is_same_row}"))
    }

    /// Gives a row the key and the values of the [`Action::MoveTo`] that follows the stage's row `seq`.
    pub fn move_key(&self, seq: i64) -> String {
        let assignment =
            |column: &MappedColumn| (self.dialect.identifier(&column.target.name), self.value(STAGE, column));
        let assignments = Vec::from_iter(self.written().map(assignment));
        let stages = format!("{0} o CROSS JOIN {0} s", self.stage);
        let condition = format!("o.seq = {seq} AND s.seq = {} AND {}", seq + 1, self.has_key(Side::Stage("o")));
        self.dialect.update_join(&self.target.own_rows, &assignments, &stages, &condition)
    }

    /// Declares the columns that are [`Generation::AlwaysIdentity`] to be generated `BY DEFAULT`, or `ALWAYS` again. It is
    /// `None` if there are none.
    pub fn generate_identities(&self, when: &str) -> Option<String> {
        let fixed = self.written().filter(|column| column.target.generation == Generation::AlwaysIdentity);
        let changes = list(
            fixed.map(|column| format!("ALTER {} SET GENERATED {when}", self.dialect.identifier(&column.target.name))),
        );
        (!changes.is_empty()).then(|| format!("ALTER TABLE {} {changes}", self.dialect.table(self.name)))
    }

    /// The row of `child` refers to the row of `parent` by this key.
    fn refers(&self, key: &ForeignKey, child: &str, parent: &str) -> String {
        let quote = |name: &String| self.dialect.identifier(name);
        all_of(
            key.child_columns
                .iter()
                .zip(&key.parent_columns)
                .map(|(own, other)| format!("{child}.{} = {parent}.{}", quote(own), quote(other))),
        )
    }

    /// Finds a row that refers by this key to one that is to be deleted.
    pub fn referring_row(&self, key: &ForeignKey, rows: &str) -> String {
        let child = self.dialect.table(&key.child);
        format!("{} JOIN {child} c ON {} WHERE {REMOVES} AND {rows}", self.select_matches(), self.refers(key, "c", "t"))
    }

    /// A condition for [`Self::referring_row`] of a parent. It leaves out the rows that this stage deletes.
    pub fn child_stays(&self) -> String {
        let is_same_row = self.have_same_key(Side::Child, Side::Stage("r"));
        format!("NOT EXISTS (SELECT 1 FROM {} r WHERE r.action IN ('d', 'f') AND {is_same_row})", self.stage)
    }

    /// The staged values of the target's columns with these names. It is `None` unless the sink writes them all.
    fn staged_values(&self, names: &[String], alias: &'static str) -> Option<Vec<String>> {
        let column = |name: &String| self.written().find(|column| column.target.name == *name);
        names.iter().map(|name| Some(self.value(Side::Stage(alias), column(name)?))).collect()
    }

    /// The numbers of the staged writes that refer by this key to a row which neither the parent nor its stage has.
    pub fn orphans(&self, key: &ForeignKey, staged_parent: Option<Statements>) -> Option<String> {
        let values = self.staged_values(&key.child_columns, "s")?;
        let equal =
            |others: Vec<String>| all_of(values.iter().zip(others).map(|(own, other)| format!("{other} = {own}")));
        let mut conditions = Vec::from_iter(values.iter().map(|value| format!("{value} IS NOT NULL")));

        let stored = key.parent_columns.iter().map(|name| format!("p.{}", self.dialect.identifier(name))).collect();
        conditions.push(format!(
            "NOT EXISTS (SELECT 1 FROM {} p WHERE {})",
            self.dialect.table(&key.parent),
            equal(stored)
        ));
        if let Some(parent) = staged_parent {
            let is_parent = equal(parent.staged_values(&key.parent_columns, "w")?);
            conditions.push(format!(
                "NOT EXISTS (SELECT 1 FROM {} w WHERE w.action IN ('i', 'u', 't') AND {is_parent})",
                parent.stage
            ));
        }
        Some(format!("SELECT s.seq FROM {} s WHERE {WRITES} AND {}", self.stage, all_of(conditions)))
    }

    /// Finds a row that has been written, and that refers by this key to no row.
    pub fn dangling_row(&self, key: &ForeignKey) -> String {
        let has_values =
            all_of(key.child_columns.iter().map(|name| format!("t.{} IS NOT NULL", self.dialect.identifier(name))));
        let has_parent = format!(
            "EXISTS (SELECT 1 FROM {} p WHERE {})",
            self.dialect.table(&key.parent),
            self.refers(key, "t", "p")
        );
        if self.mapping.key.is_empty() {
            return format!("SELECT 1 FROM {} t WHERE {has_values} AND NOT {has_parent}", self.target.own_rows);
        }
        format!("{} WHERE {WRITES} AND {has_values} AND NOT {has_parent}", self.select_matches())
    }

    /// Leaves the stage only the last row of each key. With no key, it takes out each removal together with an equal row.
    pub fn net(&self) -> String {
        let ranked = if self.mapping.key.is_empty() {
            let print = self.fingerprint(STAGE);
            format!(
                "(SELECT s.seq, ROW_NUMBER() OVER (PARTITION BY {print}, s.action ORDER BY s.seq) AS place, \
                 COUNT(*) OVER (PARTITION BY {print}) - COUNT(*) OVER (PARTITION BY {print}, s.action) AS opposites \
                 FROM {} s WHERE s.action <> {APPLIED}) r",
                self.stage
            )
        } else {
            let is_exact = self.identity().all(|column| column.target.ty.values.compares_exactly());
            let key = if is_exact {
                list(self.identity().map(|column| self.value(STAGE, column)))
            } else {
                self.fingerprint(STAGE)
            };
            format!(
                "(SELECT s.seq, ROW_NUMBER() OVER (PARTITION BY {key} ORDER BY s.seq DESC) AS place FROM {} s) r",
                self.stage
            )
        };
        let is_spent = if self.mapping.key.is_empty() { "r.place <= r.opposites" } else { "r.place > 1" };
        self.dialect.delete_join(self.stage, &ranked, &format!("t.seq = r.seq AND {is_spent}"))
    }

    /// Puts a delete before all rows of the stage, for each row of the target that meets a condition on `t`.
    pub fn stage_deletes(&self, condition: &str) -> String {
        let names = list(self.identity().map(|column| stage_column(column.planned.id)));
        let values = list(self.identity().map(|column| self.value(Side::Target, column)));
        format!(
            "INSERT INTO {} (seq, action, log_order, {names}) SELECT -ROW_NUMBER() OVER (), 'd', 0, {values} FROM {} t WHERE {condition}",
            self.stage, self.target.own_rows
        )
    }

    /// A condition for the rows that a sweep takes. It is `None` if the rows that were read cannot be told.
    pub fn sweeps(&self, sweep: &Sweep, side: Side) -> Option<String> {
        Some(format!("({} AND NOT {})", self.contains(&sweep.read, side)?, self.may_contain(&sweep.kept, side)))
    }

    pub fn may_contain(&self, rows: &RowSet, side: Side) -> String {
        self.contains(rows, side).unwrap_or_else(|| ALL_ROWS.to_owned())
    }

    /// The condition is never NULL.
    fn contains(&self, rows: &RowSet, side: Side) -> Option<String> {
        let mut alternatives = Vec::new();
        for conditions in rows.alternatives() {
            let each: Option<Vec<String>> = conditions.iter().map(|condition| self.meets(condition, side)).collect();
            alternatives.push(all_of(each?));
        }
        Some(format!("COALESCE({}, {NO_ROWS})", any_of(alternatives)))
    }

    fn meets(&self, condition: &Condition, side: Side) -> Option<String> {
        let column = self.mapping.column(condition.column)?;
        let value = self.value(side, column);
        let within = |span: &Span, literal: &dyn Fn(i64) -> String| {
            let from = span.from.map(|from| format!("{value} >= {}", literal(from)));
            let until = span.until.map(|until| format!("{value} < {}", literal(until)));
            all_of([format!("{value} IS NOT NULL")].into_iter().chain(from).chain(until))
        };
        let values = &column.target.ty.values;
        let is_number = matches!(values, Values::Integer { .. } | Values::Decimal { .. } | Values::Year);
        Some(match &condition.values {
            ValueSet::IntegerSpan(span) if is_number => within(span, &|number| number.to_string()),
            ValueSet::Integers(numbers) if is_number => {
                any_of(numbers.iter().map(|number| format!("{value} = {number}")))
            }
            ValueSet::TimeSpan(span) if matches!(values, Values::Date(_) | Values::Timestamp { .. }) => {
                within(span, &|micros| {
                    let mut written = Vec::new();
                    text::timestamp(micros, false, &mut written);
                    format!("TIMESTAMP '{}'", String::from_utf8_lossy(&written))
                })
            }
            ValueSet::Texts(texts) => any_of(texts.iter().map(|text| {
                format!("{} = {}", self.dialect.exact(&value), self.dialect.exact(&self.dialect.literal(text)))
            })),
            _ => return None,
        })
    }
}
