//! What a logged statement does to tables. These are hints: each row's layout comes from its table map, and a statement
//! that is not understood is no error.

use pipeline_api::TableId;
use serde::{Deserialize, Serialize};

use crate::ddl::tokens::{Cursor, Token, tokenize};
use crate::types::declared::DeclaredType;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Alteration {
    Add {
        name: String,
        declared: Option<DeclaredType>,
        fill: Fill,
    },
    Drop(String),
    Rename {
        from: String,
        to: String,
    },
    /// The column, by its new name, is given a type, which may be the one that it had.
    Retype {
        name: String,
        declared: Option<DeclaredType>,
    },
    AddUniqueKey,
    /// Rows change, come or go.
    Rewrite,
}

/// What old rows read in a new column.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fill {
    Null,
    Default,
    /// It differs from row to row.
    Computed,
}

#[derive(Debug, Clone, PartialEq)]
pub enum RowEffect {
    Create(TableId),
    Alter(TableId, Vec<Alteration>),
    /// They happen one after another, as one change.
    Rename(Vec<(TableId, TableId)>),
    Truncate(TableId),
    Drop(TableId),
    DropDatabase(String),
    /// Rows were changed, and only the statement was logged.
    Write(TableId),
}

/// `database` is the session's. Without `is_strict`, a new type cuts the values that do not fit it.
pub fn effects(text: &str, database: &str, is_strict: bool) -> Vec<RowEffect> {
    let tokens = tokenize(text);
    let mut parser = Parser { database, is_strict, effects: Vec::new() };
    parser.statement(Cursor(&tokens));
    parser.effects
}

struct Parser<'a> {
    database: &'a str,
    is_strict: bool,
    effects: Vec<RowEffect>,
}

const NOT_COLUMNS: &[&str] =
    &["INDEX", "KEY", "PRIMARY", "UNIQUE", "FULLTEXT", "SPATIAL", "CONSTRAINT", "FOREIGN", "CHECK", "PARTITION"];

impl Parser<'_> {
    fn table(&self, cursor: &mut Cursor) -> Option<TableId> {
        let first = cursor.name()?;
        Some(if cursor.symbol('.') {
            TableId::new([first, cursor.name()?])
        } else {
            TableId::new([self.database, first])
        })
    }

    fn statement(&mut self, mut cursor: Cursor) -> Option<()> {
        // MariaDB's way to set a variable for one statement.
        if cursor.eat("SET STATEMENT") {
            cursor.0 = &cursor.0[cursor.0.iter().position(|token| token.is("FOR"))? + 1..];
        }
        let verb = cursor.name()?.to_uppercase();
        let is_ignoring = Cursor(cursor.0.get(..2).unwrap_or_default()).has("IGNORE");
        let replaces = cursor.eat("OR REPLACE");
        cursor.skip(&["ONLINE", "IGNORE", "LOW_PRIORITY", "HIGH_PRIORITY", "DELAYED", "INTO"]);
        let is_table = cursor.eat("TABLE") || cursor.eat("TABLES");
        let is_database = verb == "DROP" && !is_table && (cursor.eat("DATABASE") || cursor.eat("SCHEMA"));
        cursor.skip(&["IF EXISTS", "IF NOT EXISTS"]);
        let effect = match verb.as_str() {
            "CREATE" if is_table && replaces => RowEffect::Drop(self.table(&mut cursor)?),
            "CREATE" if is_table => RowEffect::Create(self.table(&mut cursor)?),
            "ALTER" if is_table => return self.alter(cursor, is_ignoring),
            "RENAME" if is_table => {
                RowEffect::Rename(cursor.list().into_iter().filter_map(|pair| self.rename(pair)).collect())
            }
            "TRUNCATE" => RowEffect::Truncate(self.table(&mut cursor)?),
            "DROP" if is_database => RowEffect::DropDatabase(cursor.name()?.to_owned()),
            "DROP" if is_table => {
                let tables: Vec<_> = cursor.list().into_iter().filter_map(|mut part| self.table(&mut part)).collect();
                self.effects.extend(tables.into_iter().map(RowEffect::Drop));
                return Some(());
            }
            "INSERT" | "REPLACE" => RowEffect::Write(self.table(&mut cursor)?),
            "UPDATE" | "DELETE" | "LOAD" | "WITH" | "SELECT" | "DO" => {
                // Any table that it names may be one that it changes.
                let tables: Vec<_> =
                    (0..cursor.0.len()).filter_map(|start| self.table(&mut Cursor(&cursor.0[start..]))).collect();
                self.effects.extend(tables.into_iter().map(RowEffect::Write));
                return Some(());
            }
            _ => return None,
        };
        self.effects.push(effect);
        Some(())
    }

    fn rename(&self, mut pair: Cursor) -> Option<(TableId, TableId)> {
        let from = self.table(&mut pair)?;
        pair.0 = &pair.0[pair.0.iter().position(|token| token.is("TO"))? + 1..];
        Some((from, self.table(&mut pair)?))
    }

    fn alter(&mut self, mut cursor: Cursor, is_ignoring: bool) -> Option<()> {
        let table = self.table(&mut cursor)?;
        if cursor.eat("WAIT") {
            cursor.name();
        }
        cursor.skip(&["NOWAIT"]);
        let mut alterations = Vec::new();
        let mut after = Vec::new();
        for mut clause in cursor.list() {
            let mut rest = clause;
            if rest.eat("RENAME") && !rest.starts_with_any(&["COLUMN", "INDEX", "KEY"]) {
                rest.skip(&["TO", "AS"]);
                after.extend(self.table(&mut rest).map(|to| RowEffect::Rename(vec![(table.clone(), to)])));
            } else if let Some(with) = (0..clause.0.len()).find(|&start| Cursor(&clause.0[start..]).eat("WITH TABLE")) {
                // A partition has changed places with that table.
                clause.0 = &clause.0[with + 2..];
                alterations.push(Alteration::Rewrite);
                after.extend(self.table(&mut clause).map(|other| RowEffect::Alter(other, vec![Alteration::Rewrite])));
            } else if self.clause(clause, &mut alterations).is_none() {
                alterations.push(Alteration::Rewrite);
            }
        }
        alterations.extend(is_ignoring.then_some(Alteration::Rewrite));
        self.effects.push(RowEffect::Alter(table, alterations));
        self.effects.append(&mut after);
        Some(())
    }

    /// `None` if it is a clause that concerns columns, and cannot be read.
    fn clause(&self, mut clause: Cursor, out: &mut Vec<Alteration>) -> Option<()> {
        let rewrites =
            ["DROP PARTITION", "TRUNCATE PARTITION", "CONVERT PARTITION", "CONVERT TABLE", "IMPORT", "DISCARD"];
        let may_cut =
            !self.is_strict && (clause.has("PRIMARY KEY") || clause.starts_with_any(&["MODIFY", "CHANGE", "CONVERT"]));
        // Another engine may keep no rows, as BLACKHOLE does, or lose them with no trace in the log, as MEMORY does.
        let is_engine_name = |token: &&Token| !matches!(token, Token::Symbol('='));
        let is_column_clause = clause.starts_with_any(&["ADD", "DROP", "CHANGE", "MODIFY", "RENAME", "ALTER"]);
        let engine = clause.0.iter().skip_while(|token| !token.is("ENGINE")).skip(1).find(is_engine_name);
        let is_innodb = |engine: &Token| engine.name().is_some_and(|name| name.eq_ignore_ascii_case("InnoDB"));
        let leaves_innodb = !is_column_clause && engine.is_some_and(|engine| !is_innodb(engine));
        if may_cut || leaves_innodb || rewrites.iter().any(|phrase| Cursor(clause.0).eat(phrase)) {
            out.push(Alteration::Rewrite);
        }
        out.extend((clause.has("UNIQUE") || clause.has("PRIMARY KEY")).then_some(Alteration::AddUniqueKey));
        let Some(verb) = clause.name().map(str::to_uppercase) else { return Some(()) };
        if !clause.eat("COLUMN") && clause.starts_with_any(NOT_COLUMNS) {
            return Some(());
        }
        clause.skip(&["IF EXISTS", "IF NOT EXISTS"]);
        match verb.as_str() {
            "ADD" => {
                let definitions = if clause.symbol('(') { clause.list() } else { vec![clause] };
                for mut definition in
                    definitions.into_iter().filter(|definition| !definition.starts_with_any(NOT_COLUMNS))
                {
                    let name = definition.name()?.to_owned();
                    out.push(Alteration::Add { name, declared: declared(definition), fill: fill(definition) });
                }
            }
            "DROP" => out.push(Alteration::Drop(clause.name()?.to_owned())),
            "RENAME" => {
                let from = clause.name()?;
                let _to = clause.name()?;
                let to = clause.name()?;
                out.push(Alteration::Rename { from: from.to_owned(), to: to.to_owned() });
            }
            "CHANGE" | "MODIFY" => {
                let from = clause.name()?.to_owned();
                let name = if verb == "CHANGE" { clause.name()?.to_owned() } else { from.clone() };
                out.extend((from != name).then(|| Alteration::Rename { from, to: name.clone() }));
                out.push(Alteration::Retype { name, declared: declared(clause) });
                // A new expression gives new values, and AUTO_INCREMENT numbers the rows that hold 0.
                out.extend((clause.has("AS") || clause.has("AUTO_INCREMENT")).then_some(Alteration::Rewrite));
            }
            _ => {}
        }
        Some(())
    }
}

/// `definition` starts with the type.
fn declared(definition: Cursor) -> Option<DeclaredType> {
    let name = definition.0.first()?.name()?.to_lowercase();
    match definition.0.get(1..4) {
        _ if definition.has("UNSIGNED") || definition.has("ZEROFILL") => None,
        Some([Token::Symbol('('), Token::Word(width), Token::Symbol(')')]) => {
            DeclaredType::of(&format!("{name}({width})"))
        }
        _ => DeclaredType::of(&name),
    }
}

fn fill(definition: Cursor) -> Fill {
    let default =
        definition.0.iter().position(|token| token.is("DEFAULT")).and_then(|index| definition.0.get(index + 1..));
    match default {
        _ if ["AS", "AUTO_INCREMENT", "SERIAL"].iter().any(|word| definition.has(word)) => Fill::Computed,
        Some([Token::Symbol('('), ..] | [Token::Word(_), Token::Symbol('('), ..]) => Fill::Computed,
        Some([value, ..]) if !value.is("NULL") => Fill::Default,
        _ if definition.has("NOT NULL") || definition.has("KEY") || definition.starts_with_any(&["TIMESTAMP"]) => {
            Fill::Default
        }
        _ => Fill::Null,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(name: &str) -> TableId {
        TableId::new(["shop", name])
    }

    fn alterations(clauses: &str) -> Vec<Alteration> {
        match &effects(&format!("/* app */ ALTER TABLE `shop`.t {clauses}"), "other", true)[..] {
            [RowEffect::Alter(table, alterations)] if *table == id("t") => alterations.clone(),
            other => panic!("{other:?}"),
        }
    }

    fn add(name: &str, declared: Option<DeclaredType>, fill: Fill) -> Alteration {
        Alteration::Add { name: name.to_owned(), declared, fill }
    }

    #[test]
    fn columns_are_traced_through_an_alter() {
        assert_eq!(
            alterations(
                "ADD COLUMN (a int ZEROFILL COMMENT 'DEFAULT, \\' x', b TINYINT(1) NOT NULL), ADD `key` date DEFAULT (curdate())"
            ),
            [
                add("a", None, Fill::Null),
                add("b", Some(DeclaredType::Boolean), Fill::Default),
                add("key", None, Fill::Computed)
            ]
        );
        assert_eq!(
            alterations(
                "CHANGE a `b``c` enum('x,y'), DROP d, DROP KEY e, RENAME INDEX f TO g, ENGINE=InnoDB, DISABLE KEYS"
            ),
            [
                Alteration::Rename { from: "a".into(), to: "b`c".into() },
                Alteration::Retype { name: "b`c".into(), declared: None },
                Alteration::Drop("d".into())
            ]
        );
        assert_eq!(alterations("/*!50100 TRUNCATE PARTITION p0 */"), [Alteration::Rewrite]);
    }

    #[test]
    fn statements_on_whole_tables() {
        let effects = |text| effects(text, "shop", true);
        assert_eq!(effects("truncate t"), [RowEffect::Truncate(id("t"))]);
        assert_eq!(
            effects("DROP TABLE IF EXISTS `a`,b /* generated by server */"),
            [RowEffect::Drop(id("a")), RowEffect::Drop(id("b"))]
        );
        assert_eq!(
            effects("rename /* gh-ost */ table t to u, v to t"),
            [RowEffect::Rename(vec![(id("t"), id("u")), (id("v"), id("t"))])]
        );
        assert_eq!(effects("REPLACE INTO sums SELECT * FROM t"), [RowEffect::Write(id("sums"))]);
        for harmless in ["DROP TEMPORARY TABLE t", "ALTER USER u IDENTIFIED BY 'x' RETAIN CURRENT PASSWORD", "", "'"] {
            assert_eq!(effects(harmless), []);
        }
    }

    #[test]
    fn no_text_makes_it_panic() {
        let words = [
            "ALTER TABLE t",
            "ADD",
            "(",
            ")",
            ",",
            "`",
            "'",
            "\\",
            "/*",
            "/*!",
            "*/",
            "RENAME",
            "WITH TABLE",
            "é",
            ".",
            "CHANGE",
            "TO",
        ];
        let mut random = fastrand::Rng::with_seed(4);
        let mut understood = 0;
        for _ in 0..20_000 {
            let text: Vec<_> = (0..random.usize(1..9)).filter_map(|_| random.choice(words)).collect();
            understood += effects(&text.join(" "), "shop", random.bool()).len();
        }
        assert!(understood > 500);
    }
}
