//! Parses column definitions, such as `id BIGINT NOT NULL, sent TIMESTAMP_LTZ METADATA FROM 'timestamp'`.

use pipeline_core::{Column, ColumnType};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::Token;

use super::parse::parse_comma_separated;
use super::types::parse_type;
use crate::error::SqlError;

pub struct ColumnDefinition {
    pub column: Column,
    /// The digits after the point that are declared for a time, a timestamp, or a decimal that is delivered as text.
    pub fraction_digits: Option<u8>,
    /// The metadata that it holds, in place of a field of the record.
    pub metadata: Option<String>,
}

/// The columns' ids count from 1.
pub fn parse_definitions(text: &str) -> Result<Vec<ColumnDefinition>, SqlError> {
    let written = parse_comma_separated(text, WrittenColumn::parse)?;
    let mut definitions = Vec::<ColumnDefinition>::new();
    for (WrittenColumn { name, type_text, is_required, metadata }, id) in written.into_iter().zip(1..) {
        if definitions.iter().any(|earlier| earlier.column.name == name) {
            return Err(SqlError::new("there are two columns named", "remove one").about(name));
        }
        if type_text.is_empty() {
            return Err(SqlError::new("no type is given to", "add one after the name, such as STRING").about(name));
        }

        let (ty, fraction_digits) = match scale_of_wide_decimal(&type_text) {
            Some(scale) => (ColumnType::Text, Some(scale)),
            None => {
                let ty = parse_type(&type_text)?;
                let is_time = matches!(ty, ColumnType::Time | ColumnType::Timestamp | ColumnType::TimestampTz);
                (ty, type_text.split(['(', ')']).nth(1).filter(|_| is_time).and_then(|size| size.parse().ok()))
            }
        };
        let column = Column::new(id, &name, ty, !is_required);
        definitions.push(ColumnDefinition { column, fraction_digits, metadata });
    }
    Ok(definitions)
}

/// Returns `None` unless the type is a decimal with more digits than a column of decimals holds.
fn scale_of_wide_decimal(type_text: &str) -> Option<u8> {
    let (name, sizes) = type_text.strip_suffix(')')?.split_once('(')?;
    let (precision, scale) = sizes.split_once(',').unwrap_or((sizes, "0"));
    let is_decimal = matches!(parse_type(name), Ok(ColumnType::Decimal { .. }));
    scale.parse().ok().filter(|_| is_decimal && precision.parse::<u16>().is_ok_and(|digits| digits > 38))
}

/// Parses definitions where there is no record to have metadata.
pub fn parse_columns(text: &str) -> Result<Vec<Column>, SqlError> {
    let plain = |definition: ColumnDefinition| match definition.metadata {
        Some(_) => Err(SqlError::new("there is no METADATA here for", "remove that").about(definition.column.name)),
        None => Ok(definition.column),
    };
    parse_definitions(text)?.into_iter().map(plain).collect()
}

struct WrittenColumn {
    name: String,
    type_text: String,
    is_required: bool,
    metadata: Option<String>,
}

impl WrittenColumn {
    /// Takes the type as text, since the parser's own types lack some of Flink's.
    fn parse(parser: &mut Parser) -> Result<Self, ParserError> {
        let name = parser.parse_identifier()?.value;
        let mut column = Self { name, type_text: String::new(), is_required: false, metadata: None };
        let mut depth = 0;
        loop {
            if depth <= 0 && column.parse_clause(parser)? {
                continue;
            }
            match parser.peek_token_ref().token {
                Token::EOF => break,
                Token::Comma if depth <= 0 => break,
                Token::LParen | Token::Lt => depth += 1,
                Token::RParen | Token::Gt => depth -= 1,
                Token::ShiftRight => depth -= 2,
                Token::Word(_) if !column.type_text.is_empty() && !column.type_text.ends_with('<') => {
                    column.type_text.push(' ');
                }
                _ => {}
            }
            column.type_text += &match parser.next_token().token {
                Token::Word(word) if word.quote_style.is_some() => format!("`{}`", word.value.replace('`', "``")),
                token => token.to_string(),
            };
        }
        Ok(column)
    }

    /// Takes a clause that follows the type, and returns whether there was one.
    fn parse_clause(&mut self, parser: &mut Parser) -> Result<bool, ParserError> {
        if parser.parse_keywords(&[Keyword::NOT, Keyword::NULL]) {
            self.is_required = true;
        } else if parser.parse_keyword(Keyword::METADATA) {
            let is_named = parser.parse_keyword(Keyword::FROM);
            self.metadata = Some(if is_named { parser.parse_literal_string()? } else { self.name.clone() });
            // In Flink this keeps a sink from writing the column. A source has no such side.
            let _ = parser.parse_keyword(Keyword::VIRTUAL);
        } else {
            return Ok(false);
        }
        Ok(true)
    }
}
