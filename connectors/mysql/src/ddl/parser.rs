//! Tells what kind a statement is, and which tables it names.

use pipeline_api::TableId;

use super::alter::{AlterTable, SqlMode};
use super::constants;
use super::cursor::Cursor;
use super::effect::{Alteration, RowEffect};
use super::tokens::tokenize;

/// What the statement does to tables. `database` and `mode` are those of the session that ran it.
pub fn effects(text: &str, database: &str, mode: SqlMode) -> Vec<RowEffect> {
    let tokens = tokenize(text);
    let mut effects = parse_statement(Cursor::new(&tokens), database, mode).unwrap_or_default();
    for effect in &mut effects {
        if let RowEffect::Alter(_, alterations) = effect {
            constants::forget_doubtful(alterations, text);
        }
    }
    effects
}

/// Returns `None` for a statement that is not understood.
fn parse_statement(mut cursor: Cursor, database: &str, mode: SqlMode) -> Option<Vec<RowEffect>> {
    // This is MariaDB's way to set a variable for one statement.
    if cursor.eat("SET STATEMENT") {
        cursor = cursor.after("FOR")?;
    }

    let verb = cursor.take_name()?.to_uppercase();
    let ignores_errors = cursor.rest().iter().take(2).any(|token| token.is("IGNORE"));
    let replaces = cursor.eat("OR REPLACE");
    cursor.skip(&["ONLINE", "IGNORE", "LOW_PRIORITY", "HIGH_PRIORITY", "DELAYED", "INTO"]);
    let is_table = cursor.eat("TABLE") || cursor.eat("TABLES");
    let is_database = verb == "DROP" && !is_table && (cursor.eat("DATABASE") || cursor.eat("SCHEMA"));
    cursor.skip(&["IF EXISTS", "IF NOT EXISTS"]);

    let table_at = |mut cursor: Cursor| cursor.take_table(database);
    Some(match verb.as_str() {
        "CREATE" if is_table && replaces => vec![RowEffect::Drop(table_at(cursor)?)],
        "CREATE" if is_table => vec![RowEffect::Create(table_at(cursor)?)],
        "ALTER" if is_table => {
            let mut alter = AlterTable::parse(cursor, database, mode)?;
            if ignores_errors {
                alter.alterations.push(Alteration::Rewrite);
            }
            alter.into_effects()
        }
        "RENAME" if is_table => {
            let renames = cursor.split_list().into_iter().filter_map(|item| parse_rename(item, database));
            vec![RowEffect::Rename(renames.collect())]
        }
        "TRUNCATE" => vec![RowEffect::Truncate(table_at(cursor)?)],
        "DROP" if is_database => vec![RowEffect::DropDatabase(cursor.take_name()?.to_owned())],
        "DROP" if is_table => cursor.split_list().into_iter().filter_map(table_at).map(RowEffect::Drop).collect(),
        "INSERT" | "REPLACE" => vec![RowEffect::Write(table_at(cursor)?)],
        // Any name in such a statement may be that of a table which it changes.
        "UPDATE" | "DELETE" | "LOAD" | "WITH" | "SELECT" | "DO" => {
            cursor.at_each_token().filter_map(table_at).map(RowEffect::Write).collect()
        }
        _ => return None,
    })
}

/// Reads `old TO new` as an item of [`RowEffect::Rename`].
fn parse_rename(mut item: Cursor, database: &str) -> Option<(TableId, TableId)> {
    let from = item.take_table(database)?;
    let to = item.after("TO")?.take_table(database)?;
    Some((from, to))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ddl::effect::Fill;
    use crate::types::DeclaredType;

    fn id(name: &str) -> TableId {
        TableId::new(["shop", name])
    }

    fn alterations(clauses: &str) -> Vec<Alteration> {
        match &effects(&format!("/* app */ ALTER TABLE `shop`.t {clauses}"), "other", SqlMode::Strict)[..] {
            [RowEffect::Alter(table, alterations)] if *table == id("t") => alterations.clone(),
            other => panic!("{other:?}"),
        }
    }

    fn add(name: &str, declared: Option<DeclaredType>, fill: Fill) -> Alteration {
        Alteration::Add { name: name.to_owned(), declared, fill, constant: None }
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
        assert_eq!(
            alterations("/*!50100 TRUNCATE PARTITION p0, `drop` */"),
            [Alteration::EmptyPartitions(vec!["p0".into(), "drop".into()])]
        );
    }

    #[test]
    fn statements_on_whole_tables() {
        let effects = |text| effects(text, "shop", SqlMode::Strict);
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
            let mode = if random.bool() { SqlMode::Strict } else { SqlMode::Lenient };
            understood += effects(&text.join(" "), "shop", mode).len();
        }
        assert!(understood > 500);
    }
}
