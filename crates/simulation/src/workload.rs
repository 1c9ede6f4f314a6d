//! The application, which writes to the database and migrates it.

use std::collections::BTreeSet;

use fastrand::Rng;
use pipeline_api::lock;
use tokio::time::{Instant, sleep};

use crate::servers::{Definition, ExtraColumn, KeyType, Operation, Record, Row, Table, Tables};
use crate::world::SharedWorld;

/// Few keys make the changes meet the ranges that are being read.
const KEYS: i64 = 14;

pub struct Workload {
    world: SharedWorld,
    random: Rng,
    tables: Tables,
    /// The records of the open transaction.
    records: Vec<Record>,
    last_serial: i64,
    last_column_id: u32,
    /// The ids of the rows that have gone without a trace. They are not used again, since a topic still has those rows.
    lost_ids: BTreeSet<i64>,
}

impl Workload {
    /// Creates the first tables, with rows.
    pub fn start(world: &SharedWorld) -> Self {
        let mut workload = Self {
            world: world.clone(),
            random: lock(world).random.fork(),
            tables: Tables::new(),
            records: Vec::new(),
            last_serial: 0,
            last_column_id: 10,
            lost_ids: BTreeSet::new(),
        };
        for _ in 0..workload.random.usize(1..=2) {
            workload.create_table();
        }
        workload.commit(Instant::now());
        workload
    }

    /// Commits a few transactions, with pauses between them.
    pub async fn write_burst(&mut self) {
        for _ in 0..self.random.usize(2..8) {
            let pause = lock(&self.world).random_delay(..150);
            sleep(pause).await;

            let statements = if self.random.u8(..5) == 0 { 8 } else { self.random.usize(1..=3) };
            for _ in 0..statements {
                self.run_statement();
            }
            let longest = if self.random.u8(..4) == 0 { 400 } else { 5 };
            let hidden_for = lock(&self.world).random_delay(..longest);
            self.commit(Instant::now() + hidden_for);
        }
    }

    fn commit(&mut self, visible_at: Instant) {
        lock(&self.world).database.commit(std::mem::take(&mut self.records), self.tables.clone(), visible_at);
    }

    fn run_statement(&mut self) {
        self.last_serial += 1;
        let Some(mut table) = self.random.choice(self.tables.values()).cloned() else { return };
        let operation = match self.random.u8(..100) {
            0 if self.tables.len() < 3 => return self.create_table(),
            1 => {
                table.rows.clear();
                Operation::Truncate
            }
            2 => self.rewrite(&mut table),
            3..=7 => self.alter(&mut table.definition),
            _ => match self.change_row(&mut table) {
                Some(change) => change,
                None => return,
            },
        };
        self.log(table, operation);
    }

    fn log(&mut self, table: Table, operation: Operation) {
        let name = table.definition.name.clone();
        self.records.push(Record { serial: self.last_serial, table: name.clone(), operation });
        self.tables.insert(name, table);
    }

    fn create_table(&mut self) {
        self.last_serial += 1;
        let key_type = match self.random.u8(..8) {
            0 => KeyType::None,
            1..=3 => KeyType::Text { is_descending: true },
            _ => KeyType::Integer,
        };
        let definition = Definition { name: format!("t{}", self.tables.len()), key_type, extra_columns: Vec::new() };
        let ids = (0..KEYS).filter(|_| self.random.u8(..3) > 0);
        let rows = ids.map(|id| (id, Row { id, version: self.last_serial })).collect();
        self.log(Table { definition: definition.clone(), rows }, Operation::Create(definition));
    }

    fn change_row(&mut self, table: &mut Table) -> Option<Operation> {
        let id = self.random.i64(0..KEYS);
        if self.lost_ids.contains(&id) {
            return None;
        }
        let old = table.rows.remove(&id);
        let is_delete = old.is_some() && self.random.u8(..3) == 0;
        let new = (!is_delete).then_some(Row { id, version: self.last_serial });
        if let Some(new) = new {
            table.rows.insert(id, new);
        }
        Some(Operation::Change { old, new })
    }

    fn rewrite(&mut self, table: &mut Table) -> Operation {
        let removed: Vec<i64> = table.rows.keys().copied().filter(|_| self.random.u8(..6) == 0).collect();
        table.rows.retain(|id, _| !removed.contains(id));
        self.lost_ids.extend(&removed);
        Operation::Rewrite { removed }
    }

    fn alter(&mut self, definition: &mut Definition) -> Operation {
        let columns = &mut definition.extra_columns;
        match (self.random.u8(..5), &mut definition.key_type) {
            (0, KeyType::Text { is_descending }) => *is_descending = !*is_descending,
            (1, _) if !columns.is_empty() => drop(columns.remove(0)),
            (2, _) if !columns.is_empty() => columns[0].name += "_renamed",
            _ => {
                self.last_column_id += 1;
                let id = self.last_column_id;
                let default = self.random.bool().then_some(-i64::from(id));
                columns.push(ExtraColumn { id, name: format!("c{id}"), added_at: self.last_serial, default });
            }
        }
        Operation::Alter(definition.clone())
    }
}
