//! Reads the clauses of an ALTER TABLE.

use pipeline_api::TableId;

use super::constants;
use super::cursor::Cursor;
use super::effect::{Alteration, Fill, RowEffect};
use super::tokens::Token;
use crate::types::DeclaredType;

/// After a verb such as ADD or DROP, each of these words names something other than a column.
const NOT_COLUMNS: &[&str] =
    &["INDEX", "KEY", "PRIMARY", "UNIQUE", "FULLTEXT", "SPATIAL", "CONSTRAINT", "FOREIGN", "CHECK", "PARTITION"];

/// These clauses add or remove rows, and the log does not show which.
const REWRITING_CLAUSES: &[&str] = &["CONVERT TABLE", "IMPORT", "DISCARD"];

/// What a session does with a value that does not fit a column's new type.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SqlMode {
    /// The statement fails.
    Strict,
    /// The value is cut to fit.
    Lenient,
}

pub struct AlterTable {
    table: TableId,
    pub alterations: Vec<Alteration>,
    /// What the statement does besides: it may rename the table, or change another one.
    later_effects: Vec<RowEffect>,
}

impl AlterTable {
    /// Reads the statement from the table's name on.
    pub fn parse(mut cursor: Cursor, database: &str, mode: SqlMode) -> Option<Self> {
        let table = cursor.take_table(database)?;
        if cursor.eat("WAIT") {
            let _seconds = cursor.take_name();
        }
        cursor.skip(&["NOWAIT"]);

        let mut alter = Self { table, alterations: Vec::new(), later_effects: Vec::new() };
        let clauses = cursor.split_list();
        for (index, clause) in clauses.iter().enumerate() {
            if alter.add_partition_clause(*clause, &clauses[index + 1..], database) {
                break;
            }
            alter.add_clause(*clause, database, mode);
        }
        // An added column may be given another default, or may be there already.
        if clauses.iter().any(|clause| {
            clause.contains("SET DEFAULT") || clause.contains("DROP DEFAULT") || clause.contains("IF NOT EXISTS")
        }) {
            constants::forget(&mut alter.alterations);
        }
        Some(alter)
    }

    pub fn into_effects(self) -> Vec<RowEffect> {
        let mut effects = vec![RowEffect::Alter(self.table, self.alterations)];
        effects.extend(self.later_effects);
        effects
    }

    /// Reads a clause that names partitions, and returns whether it is one. Such a clause comes last, so what follows
    /// its commas is further names.
    fn add_partition_clause(&mut self, mut clause: Cursor, further_names: &[Cursor], database: &str) -> bool {
        let is_exchange = clause.eat("EXCHANGE PARTITION");
        let alteration = if is_exchange || clause.eat("TRUNCATE PARTITION") {
            Alteration::EmptyPartitions
        } else if clause.eat("DROP PARTITION") || clause.eat("CONVERT PARTITION") {
            Alteration::DropPartitions
        } else if clause.eat("REORGANIZE PARTITION") {
            Alteration::ReorganizePartitions
        } else {
            return false;
        };
        clause.skip(&["IF EXISTS", "NO_WRITE_TO_BINLOG", "LOCAL"]);
        let names = [clause].into_iter().chain(further_names.iter().copied());
        let names: Vec<String> = names.filter_map(|mut name| name.take_name().map(str::to_owned)).collect();
        self.alterations.push(alteration(names.clone()));
        if is_exchange {
            self.alterations.push(Alteration::TakeInRows(names));
        }

        if is_exchange && let Some(other) = clause.after("WITH TABLE").and_then(|mut rest| rest.take_table(database)) {
            self.later_effects
                .push(RowEffect::Alter(other, vec![Alteration::TakeInRows(Vec::new()), Alteration::Rewrite]));
        }
        // The rows that have come in may then lie outside the partition's bounds.
        if clause.contains("WITHOUT VALIDATION") {
            self.alterations.extend([Alteration::TakeInRows(Vec::new()), Alteration::Rewrite]);
        }
        true
    }

    fn add_clause(&mut self, clause: Cursor, database: &str, mode: SqlMode) {
        let mut rename = clause;
        if rename.eat("RENAME") && !rename.starts_with_any(&["COLUMN", "INDEX", "KEY"]) {
            rename.skip(&["TO", "AS"]);
            if let Some(new_name) = rename.take_table(database) {
                self.later_effects.push(RowEffect::Rename(vec![(self.table.clone(), new_name)]));
            }
            return;
        }

        if ["PARTITION BY", "REMOVE PARTITIONING", "CONVERT TABLE"].iter().any(|phrase| clause.contains(phrase)) {
            self.alterations.push(Alteration::Repartition);
        }
        if clause.starts_with_any(&["CONVERT TABLE", "IMPORT"]) {
            self.alterations.push(Alteration::TakeInRows(Vec::new()));
        }
        if may_change_rows(clause, mode) {
            self.alterations.push(Alteration::Rewrite);
        }
        if clause.contains("UNIQUE") || clause.contains("PRIMARY KEY") {
            self.alterations.push(Alteration::AddUniqueKey);
        }
        if clause.after("REFERENCES").is_some_and(|key| key.contains("CASCADE") || key.contains("SET NULL")) {
            self.alterations.push(Alteration::AddCascade);
        }
        if clause.starts_with_any(&["DROP FOREIGN KEY", "DROP CONSTRAINT"]) {
            self.alterations.push(Alteration::DropConstraint);
        }
        let is_understood = self.add_column_changes(clause).is_some();
        if !is_understood {
            self.alterations.push(Alteration::Rewrite);
        }
    }

    /// Returns `None` if the clause concerns columns and cannot be read.
    fn add_column_changes(&mut self, mut clause: Cursor) -> Option<()> {
        let Some(verb) = clause.take_name().map(str::to_uppercase) else { return Some(()) };
        if !clause.eat("COLUMN") && clause.starts_with_any(NOT_COLUMNS) {
            return Some(());
        }
        clause.skip(&["IF EXISTS", "IF NOT EXISTS"]);

        match verb.as_str() {
            "ADD" => self.add_columns(clause)?,
            "DROP" => self.alterations.push(Alteration::Drop(clause.take_name()?.to_owned())),
            "RENAME" => {
                let from = clause.take_name()?.to_owned();
                let _keyword_to = clause.take_name()?;
                let to = clause.take_name()?.to_owned();
                self.alterations.push(Alteration::Rename { from, to });
            }
            "CHANGE" => {
                let from = clause.take_name()?;
                let to = clause.take_name()?;
                if from != to {
                    self.alterations.push(Alteration::Rename { from: from.to_owned(), to: to.to_owned() });
                }
                self.retype_column(to, clause);
            }
            "MODIFY" => {
                let name = clause.take_name()?;
                self.retype_column(name, clause);
            }
            _ => {}
        }
        Some(())
    }

    /// Reads one definition, or a list of them in parentheses.
    fn add_columns(&mut self, mut clause: Cursor) -> Option<()> {
        let definitions = if clause.eat_symbol('(') { clause.split_list() } else { vec![clause] };
        for mut definition in definitions {
            if definition.starts_with_any(NOT_COLUMNS) {
                continue;
            }
            let name = definition.take_name()?.to_owned();
            self.alterations.push(Alteration::Add {
                name,
                declared: declared_type(definition),
                fill: fill(definition),
                constant: constants::of_definition(definition),
            });
        }
        Some(())
    }

    fn retype_column(&mut self, name: &str, definition: Cursor) {
        self.alterations.push(Alteration::Retype { name: name.to_owned(), declared: declared_type(definition) });
        // A new expression gives new values, and AUTO_INCREMENT numbers the rows that hold 0.
        if definition.contains("AS") || definition.contains("AUTO_INCREMENT") {
            self.alterations.push(Alteration::Rewrite);
        }
    }
}

fn may_change_rows(clause: Cursor, mode: SqlMode) -> bool {
    let converts_values = clause.contains("PRIMARY KEY") || clause.starts_with_any(&["MODIFY", "CHANGE", "CONVERT"]);
    let may_cut_values = converts_values && mode == SqlMode::Lenient;
    may_cut_values || leaves_innodb(clause) || clause.starts_with_any(REWRITING_CLAUSES)
}

/// Another engine may keep no rows, as BLACKHOLE does, or lose them with no trace in the log, as MEMORY does.
fn leaves_innodb(clause: Cursor) -> bool {
    // In such a clause, ENGINE may be the name of a column.
    if clause.starts_with_any(&["ADD", "DROP", "CHANGE", "MODIFY", "RENAME", "ALTER"]) {
        return false;
    }
    let Some(setting) = clause.after("ENGINE") else { return false };
    let Some(engine) = setting.rest().iter().find(|token| **token != Token::Symbol('=')) else { return false };
    !engine.name().is_some_and(|name| name.eq_ignore_ascii_case("InnoDB"))
}

/// `definition` starts with the column's type.
fn declared_type(mut definition: Cursor) -> Option<DeclaredType> {
    if definition.contains("UNSIGNED") || definition.contains("ZEROFILL") {
        return None;
    }
    let name = definition.take_name()?.to_lowercase();
    match definition.rest() {
        [Token::Symbol('('), Token::Word(width), Token::Symbol(')'), ..] => {
            DeclaredType::of(&format!("{name}({width})"))
        }
        _ => DeclaredType::of(&name),
    }
}

/// `definition` starts with the column's type.
fn fill(definition: Cursor) -> Fill {
    if ["AS", "AUTO_INCREMENT", "SERIAL"].iter().any(|keyword| definition.contains(keyword)) {
        return Fill::Computed;
    }

    let may_have_implicit_default =
        definition.contains("NOT NULL") || definition.contains("KEY") || definition.starts_with_any(&["TIMESTAMP"]);
    match definition.after("DEFAULT").map(|default| default.rest()) {
        Some(_) if constants::of_definition(definition).is_some() => Fill::Default,
        // The default is an expression, or the call of a function.
        Some([Token::Symbol('('), ..] | [Token::Word(_), Token::Symbol('('), ..]) => Fill::Computed,
        Some([value, ..]) if !value.is("NULL") => Fill::Default,
        _ if may_have_implicit_default => Fill::Default,
        _ => Fill::Null,
    }
}
