//! Reads the value that a new column has in old rows, where that is plain from its definition.
//!
//! The catalog cannot tell it, because a migration often changes the default right after it has added the column. Any
//! definition that this does not know makes the source read the table.

use super::cursor::Cursor;
use super::effect::Alteration;
use super::tokens::Token;

const NUMBER_TYPES: &[&str] =
    &["TINYINT", "SMALLINT", "MEDIUMINT", "INT", "INTEGER", "BIGINT", "BOOL", "BOOLEAN", "DECIMAL", "NUMERIC"];
const TEXT_TYPES: &[&str] = &["VARCHAR", "CHAR", "TINYTEXT"];
const LONG_TEXT_TYPES: &[&str] = &["TEXT", "MEDIUMTEXT", "LONGTEXT"];
/// After any other token, a default may go on as an expression.
const NEXT_ATTRIBUTES: &[&str] = &["NOT NULL", "NULL", "COMMENT", "AFTER", "FIRST", "COLLATE", "CHECK"];

/// `definition` starts with the column's type.
pub fn of_definition(definition: Cursor) -> Option<String> {
    let is_number = definition.starts_with_any(NUMBER_TYPES);
    let is_text = definition.starts_with_any(TEXT_TYPES) || definition.starts_with_any(LONG_TEXT_TYPES);
    let is_required = definition.contains("NOT NULL");
    if definition.contains("CHECK") && !definition.contains("DEFAULT") {
        // NOT NULL may be a part of the check.
        return None;
    }

    let Some(default) = definition.after("DEFAULT") else {
        let implicit = if is_number { Some("0") } else { is_text.then_some("") };
        return implicit.filter(|_| is_required).map(str::to_owned);
    };
    let ends = |cursor: &Cursor| cursor.starts_with_any(NEXT_ATTRIBUTES);
    let after = default.at_each_token().find(ends).map_or(0, |cursor| cursor.rest().len());
    let literal = &default.rest()[..default.rest().len() - after];
    if default.contains("DEFAULT") {
        return None;
    }
    if is_number {
        return number(literal);
    }

    // MySQL takes the default of a TEXT column only in parentheses.
    let literal = match literal {
        [Token::Symbol('('), inner @ .., Token::Symbol(')')] if definition.starts_with_any(LONG_TEXT_TYPES) => inner,
        _ => literal,
    };
    let [quoted @ Token::Quoted(text)] = literal else { return None };
    let mut labels = definition.rest().iter().take_while(|token| **token != Token::Symbol(')'));
    let is_label = definition.starts_with_any(&["ENUM"]) && labels.any(|label| label == quoted);
    // Other characters depend on character sets, the server may cut spaces off, and MariaDB may take '' for NULL.
    let is_plain = text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) && !text.ends_with(' ');
    ((is_text || is_label) && is_plain && (is_required || !text.is_empty())).then(|| text.clone())
}

fn number(literal: &[Token]) -> Option<String> {
    let text = match literal {
        [word] if word.is("TRUE") => "1".to_owned(),
        [word] if word.is("FALSE") => "0".to_owned(),
        [prefix, Token::Quoted(bit)] if prefix.is("b") && bit.len() == 1 => bit.clone(),
        [Token::Quoted(text)] => text.clone(),
        _ => literal.iter().map(unquoted).collect::<Option<_>>()?,
    };
    let digits = text.strip_prefix('-').unwrap_or(&text);
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    digits.splitn(2, '.').all(is_digits).then_some(text)
}

fn unquoted(token: &Token) -> Option<String> {
    match token {
        Token::Word(word) => Some(word.clone()),
        Token::Symbol(symbol) => Some(symbol.to_string()),
        Token::Quoted(_) => None,
    }
}

/// Makes the source read the table for each default among these alterations.
pub fn forget(alterations: &mut [Alteration]) {
    for alteration in alterations {
        if let Alteration::Add { constant, .. } = alteration {
            *constant = None;
        }
    }
}

/// Does the same where the tokens have lost what the `statement` had. A session decides what a backslash means, and
/// MariaDB takes a default in other quotes than single ones for the name of a column.
pub fn forget_doubtful(alterations: &mut [Alteration], statement: &str) {
    let may_be_name = |text: &str| {
        ['`', '"'].iter().any(|quote| text.contains(*quote) || statement.contains(&format!("{quote}{text}{quote}")))
    };
    for alteration in alterations {
        if let Alteration::Add { constant, .. } = alteration {
            constant.take_if(|text| statement.contains('\\') || may_be_name(text));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ddl::tokenize;

    fn constant(definition: &str) -> Option<String> {
        of_definition(Cursor::new(&tokenize(definition)))
    }

    #[test]
    fn a_plain_default_is_read() {
        for (definition, expected) in [
            ("int NOT NULL", "0"),
            ("longtext NOT NULL AFTER id", ""),
            ("longtext DEFAULT ('x') NOT NULL", "x"),
            ("bool DEFAULT b'1' NOT NULL", "1"),
            ("BOOLEAN NOT NULL DEFAULT false", "0"),
            ("decimal(5, 2) DEFAULT -1.50 COMMENT 'x'", "-1.50"),
            ("varchar(9) DEFAULT 'it''s'", "it's"),
            ("enum('a', 'b') NOT NULL DEFAULT 'b'", "b"),
        ] {
            assert_eq!(constant(definition).as_deref(), Some(expected), "{definition}");
        }
    }

    #[test]
    fn a_default_that_the_server_may_read_otherwise_is_not() {
        for definition in [
            "int",
            "int CHECK (a IS NOT NULL)",
            "int DEFAULT NULL",
            "int DEFAULT 1 + 1",
            "int DEFAULT 0x10",
            "int DEFAULT 1 NOT NULL DEFAULT 2",
            "year DEFAULT 5",
            "varchar(9) DEFAULT 'a' 'b'",
            "char(9) DEFAULT 'a '",
            "varchar(9) DEFAULT 'é'",
            "enum('a', 'b') DEFAULT 'B'",
            "datetime DEFAULT CURRENT_TIMESTAMP",
        ] {
            assert_eq!(constant(definition), None, "{definition}");
        }
    }
}
