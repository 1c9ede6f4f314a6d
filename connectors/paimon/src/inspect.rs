//! Checks the planned tables, first by themselves and then against the warehouse.

use std::collections::BTreeMap;

use pipeline_api::{ChangeMode, Code, Error, Problem, Result, SinkInspection, SinkTable};
use uuid::Uuid;

use crate::config::PaimonConfig;
use crate::folder::{self, TableFolder};
use crate::format::{Schema, can_partition, data_file};
use crate::sink::of_table;
use crate::{parallel, table_options};

pub fn check(config: &PaimonConfig, tables: &[SinkTable]) -> Vec<Problem> {
    let note = Problem::note("this sink does not compact its tables or expire their snapshots");
    let mut problems =
        vec![note.fix("run Paimon's dedicated compaction job beside it, as docs/reference/paimon.md shows")];
    for id in config.partition_keys.keys().filter(|id| tables.iter().all(|table| table.schema.id.to_string() != **id)) {
        problems.push(Problem::note(format!("`partition.key` names {id}, which is none of this sink's tables so far")));
    }

    let mut folders = BTreeMap::new();
    for table in tables {
        let id = &table.schema.id;
        let mut outcome = check_table(table, config.partition_keys(table));
        if let Some(other) = folders.insert(config.folder(id).to_string(), id) {
            outcome =
                Err(unsupported(format!("it has the same name there as {other}"), "give it another with a `route`"));
        }
        problems.extend(outcome.err().map(|error| Problem::from(of_table(error, id))));
    }
    problems.into_iter().map(|problem| problem.at(config.place)).collect()
}

fn unsupported(cause: impl Into<String>, fix: &str) -> Error {
    Error::new(Code::UnsupportedTable, cause).with_fix(fix)
}

pub fn check_table(table: &SinkTable, partition_keys: &[String]) -> Result<()> {
    let schema = &table.schema;
    if let Some(cause) = folder::check_name(&schema.id) {
        return Err(unsupported(cause, "give it another name with a `route`"));
    }
    if let Some(name) = schema.names().find(|name| data_file::is_reserved(name)) {
        return Err(unsupported(format!("Paimon keeps the column name {name} for itself"), "rename it in a transform"));
    }
    if schema.key.is_empty() && table.change_mode != ChangeMode::Appends {
        let fix =
            "give it `primary-keys` in a transform, list it in the source's `append-only-tables`, or leave it out";
        return Err(unsupported("it has no key, and an append table cannot take its updates and deletes", fix));
    }
    if let Some(column) = schema.key_columns().find(|column| column.ty.is_float() || column.ty.depth() > 0) {
        return Err(unsupported(
            format!("its key's column {} is {}", column.name, column.ty),
            "CAST it to STRING in a transform",
        ));
    }

    for name in partition_keys {
        let Some(index) = schema.position(name) else {
            let fix = "name a column. For a term such as `day(at)`, compute a column in a transform";
            return Err(unsupported(format!("it has no column `{name}` to be partitioned by"), fix));
        };
        if !can_partition(&schema.columns[index].ty) {
            let fix = "partition it by a STRING, a DATE, a BOOLEAN or a whole number";
            return Err(unsupported(format!("its partition column {name} is {}", schema.columns[index].ty), fix));
        }
        if !schema.key.is_empty() && !schema.key.contains(&index) {
            let fix =
                "add it to `primary-keys` in a transform, so that a row which changes it leaves its old partition";
            return Err(unsupported(format!("its partition column {name} is not in its key"), fix));
        }
    }
    if !schema.key.is_empty() && schema.key_columns().all(|column| partition_keys.contains(&column.name)) {
        return Err(unsupported("every column of its key is a partition column", "partition it by fewer"));
    }
    Ok(())
}

/// It blocks.
pub fn inspect(config: &PaimonConfig, tables: &[SinkTable], lineage: Option<Uuid>) -> SinkInspection {
    let named = tables.iter().map(|table| &table.schema.id).filter(|id| folder::check_name(id).is_none());
    let look = |id| {
        let folder = config.folder(id);
        let Some(schema) = folder.schema()? else { return Ok((id, Ok(false))) };
        let is_free = check_owner(&folder, &schema, lineage).and_then(|()| table_options::check(&schema));
        Ok((id, is_free.map(|()| true)))
    };

    let mut inspection = SinkInspection::default();
    match parallel::map(named, look) {
        Err(error) => inspection.problems.push(Problem::from(error).at(config.place)),
        Ok(found) => {
            for (id, exists) in found {
                match exists {
                    Ok(true) => {}
                    Ok(false) => inspection.actions.push(format!(
                        "create Paimon table {}.{}",
                        folder::database_of(id),
                        id.name()
                    )),
                    Err(error) => inspection.problems.push(Problem::from(of_table(error, id)).at(config.place)),
                }
            }
        }
    }
    inspection
}

/// Fails for a table that has rows which another writer has put there.
pub fn check_owner(folder: &TableFolder, schema: &Schema, lineage: Option<Uuid>) -> Result<()> {
    if lineage.is_some() && schema.lineage() == lineage {
        return Ok(());
    }
    let cause = match (folder.latest_snapshot()?, schema.lineage()) {
        (Some(_), Some(_)) => "another pipeline writes it, or this one did with a state that is not in `state.dir`",
        (Some(latest), None) if latest.total_record_count > 0 => "it has rows that the pipeline has not written",
        _ => return Ok(()),
    };
    Err(Error::new(Code::DestinationTaken, cause).with_fix("drop it, or give the table another name with a `route`"))
}
