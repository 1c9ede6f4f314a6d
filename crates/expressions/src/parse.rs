//! Text to syntax trees, within limits that keep every later walk of a tree short and shallow.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fmt;
use std::ops::ControlFlow;

use pipeline_core::{Column, ColumnType};
use pipeline_options::did_you_mean;
use sqlparser::ast::{
    self, BinaryOperator, DuplicateTreatment, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, SelectItem, Visit,
    Visitor,
};
use sqlparser::dialect::Dialect;
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Token, Tokenizer, Whitespace};

use crate::SqlError;

const MOST_TOKENS: usize = 20_000;
const DEEPEST: usize = 100;
const TYPES: &str =
    "BOOLEAN TINYINT SMALLINT INT BIGINT FLOAT DOUBLE DECIMAL STRING BYTES DATE TIME TIMESTAMP TIMESTAMP_LTZ";

/// How often the parser may start an expression, for each token. Only its second tries at a mistake get near this.
const STEPS_PER_TOKEN: usize = 20;

#[derive(Debug, Default)]
struct FlinkDialect {
    steps_left: Cell<usize>,
}

impl Dialect for FlinkDialect {
    fn parse_prefix(&self, _: &mut Parser) -> Option<Result<Expr, ParserError>> {
        self.steps_left.set(self.steps_left.get().saturating_sub(1));
        // The one error that is never tried again.
        (self.steps_left.get() == 0).then_some(Err(ParserError::RecursionLimitExceeded))
    }

    fn is_identifier_start(&self, character: char) -> bool {
        character.is_alphabetic() || character == '_'
    }

    fn is_identifier_part(&self, character: char) -> bool {
        character.is_alphanumeric() || matches!(character, '_' | '$')
    }

    fn supports_filter_during_aggregation(&self) -> bool {
        true
    }

    fn supports_comma_separated_trim(&self) -> bool {
        true
    }
}

/// A parsed expression. It displays in one spelling, however it was spaced.
#[derive(Debug, Clone)]
pub struct Syntax(pub(crate) Expr);

/// An item of a select list.
#[derive(Debug, Clone)]
pub enum Item {
    All,
    Named(String, Box<Syntax>),
}

/// A call such as `SUM(amount) FILTER (WHERE paid)`.
#[derive(Debug, Clone)]
pub struct Aggregate {
    /// In upper case.
    pub function: String,
    /// `None` for `*`.
    pub argument: Option<Syntax>,
    pub is_distinct: bool,
    pub filter: Option<Syntax>,
}

impl Syntax {
    pub fn column(name: &str) -> Self {
        Self(Expr::Identifier(ast::Ident::with_quote('`', name)))
    }

    /// Its value where `condition` is true, and NULL elsewhere.
    pub fn only_if(self, condition: Self) -> Self {
        let argument = |expr| FunctionArg::Unnamed(FunctionArgExpr::Expr(expr));
        let args = [condition.0, self.0, Self::null().0].map(argument).into();
        Self(Expr::Function(ast::Function {
            name: ast::Ident::new("IF").into(),
            uses_odbc_syntax: false,
            parameters: FunctionArguments::None,
            args: FunctionArguments::List(ast::FunctionArgumentList {
                duplicate_treatment: None,
                args,
                clauses: Vec::new(),
            }),
            filter: None,
            null_treatment: None,
            over: None,
            within_group: Vec::new(),
        }))
    }

    pub fn null() -> Self {
        Self(Expr::value(ast::Value::Null))
    }

    pub fn truth() -> Self {
        Self(Expr::value(ast::Value::Boolean(true)))
    }

    /// The name before its dot, if it is a column with one.
    pub fn qualifier(&self) -> Option<&str> {
        let Expr::CompoundIdentifier(names) = &self.0 else { return None };
        Some(&names.get(names.len().checked_sub(2)?)?.value)
    }

    /// The column's name, if it is nothing else.
    pub fn as_column(&self) -> Option<&str> {
        match &self.0 {
            Expr::Identifier(name) => Some(&name.value),
            Expr::CompoundIdentifier(names) => names.last().map(|name| name.value.as_str()),
            _ => None,
        }
    }

    /// Every plain name in it.
    pub fn names(&self) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        let _ = ast::visit_expressions(&self.0, |expr| {
            if let Expr::Identifier(name) = expr {
                names.insert(name.value.clone());
            }
            ControlFlow::<()>::Continue(())
        });
        names
    }

    /// The two sides of each `a = b` between its `AND`s. Anything else stands on both sides.
    pub fn equalities(&self) -> Vec<(Self, Self)> {
        match &self.0 {
            Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
                [left, right].into_iter().flat_map(|side| Self((**side).clone()).equalities()).collect()
            }
            Expr::BinaryOp { left, op: BinaryOperator::Eq, right } => {
                vec![(Self((**left).clone()), Self((**right).clone()))]
            }
            _ => vec![(self.clone(), self.clone())],
        }
    }

    pub fn as_aggregate(&self) -> Option<Aggregate> {
        let Expr::Function(call @ ast::Function { args: FunctionArguments::List(list), over: None, .. }) = &self.0
        else {
            return None;
        };
        let argument = match &list.args[..] {
            _ if !list.clauses.is_empty() || !call.within_group.is_empty() || call.null_treatment.is_some() => {
                return None;
            }
            [FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))] => Some(Self(argument.clone())),
            [FunctionArg::Unnamed(FunctionArgExpr::Wildcard)] => None,
            _ => return None,
        };
        Some(Aggregate {
            function: call.name.to_string().to_uppercase(),
            argument,
            is_distinct: list.duplicate_treatment == Some(DuplicateTreatment::Distinct),
            filter: call.filter.as_deref().cloned().map(Self),
        })
    }

    /// A spelling that stays the same through spacing, quoting of names and the letter case of functions.
    pub fn canonical(&self) -> String {
        let mut expr = self.0.clone();
        let _ = ast::visit_expressions_mut(&mut expr, |expr| {
            match expr {
                Expr::Identifier(name) => name.quote_style = Some('`'),
                Expr::Function(call) => call.name = ast::Ident::new(call.name.to_string().to_uppercase()).into(),
                _ => {}
            }
            ControlFlow::<()>::Continue(())
        });
        expr.to_string()
    }
}

impl fmt::Display for Syntax {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

fn too_deep() -> SqlError {
    SqlError::new(
        format!("an expression is nested over {DEEPEST} deep"),
        "simplify it; a long chain of OR can be an IN",
    )
}

struct Depth(usize);

impl Visitor for Depth {
    type Break = ();

    fn pre_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.0 += 1;
        if self.0 > DEEPEST { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.0 -= 1;
        ControlFlow::Continue(())
    }
}

fn shallow(expr: Expr) -> Result<Syntax, SqlError> {
    if expr.visit(&mut Depth(0)).is_break() { Err(too_deep()) } else { Ok(Syntax(expr)) }
}

/// Reads all of `text` as items with commas between them.
fn parse_items<T>(text: &str, item: impl FnMut(&mut Parser) -> Result<T, ParserError>) -> Result<Vec<T>, SqlError> {
    let unclosed = |_| SqlError::new("a quote is not closed", "close it; inside a string, write '' for '");
    let mut tokens = Tokenizer::new(&FlinkDialect::default(), text).tokenize_with_location().map_err(unclosed)?;
    let last = tokens.iter().rfind(|token| {
        !matches!(token.token, Token::Whitespace(Whitespace::Space | Whitespace::Newline | Whitespace::Tab))
    });
    if last.is_some_and(|last| matches!(last.token, Token::Whitespace(Whitespace::SingleLineComment { .. }))) {
        // YAML joins folded lines, and what followed the comment would be left out.
        return Err(SqlError::new("a `--` comment runs to the end", "write it as /* ... */"));
    }
    // YAML cannot start a value with a star, so Flink CDC reads `\*` as one.
    let escapes: BTreeSet<usize> = (1..tokens.len())
        .filter(|&at| (&tokens[at - 1].token, &tokens[at].token) == (&Token::Backslash, &Token::Mul))
        .collect();
    let mut following = 1..;
    tokens.retain(|token| {
        !escapes.contains(&following.next().unwrap_or(0)) && !matches!(token.token, Token::Whitespace(_))
    });
    if tokens.len() > MOST_TOKENS {
        return Err(SqlError::new(format!("there are over {MOST_TOKENS} words and signs"), "shorten it"));
    }
    let mut depth = 0usize;
    let mut negations = 0;
    for token in &tokens {
        let keyword = if let Token::Word(word) = &token.token { word.keyword } else { Keyword::NoKeyword };
        negations = if keyword == Keyword::NOT { negations + 1 } else { 0 };
        match (&token.token, keyword) {
            (Token::LParen | Token::LBracket, _) | (_, Keyword::CASE) => depth += 1,
            (Token::RParen | Token::RBracket, _) | (_, Keyword::END) => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth + negations > DEEPEST {
            return Err(too_deep());
        }
    }
    let dialect = FlinkDialect { steps_left: Cell::new(1000 + STEPS_PER_TOKEN * tokens.len()) };
    let mut parser = Parser::new(&dialect).with_recursion_limit(4 * DEEPEST).with_tokens_with_locations(tokens);
    let items = parser.parse_comma_separated(item).and_then(|items| parser.expect_token(&Token::EOF).map(|_| items));
    items.map_err(|error| match error {
        ParserError::RecursionLimitExceeded if dialect.steps_left.get() == 0 => syntax_mistake(""),
        ParserError::RecursionLimitExceeded => too_deep(),
        ParserError::ParserError(message) | ParserError::TokenizerError(message) => syntax_mistake(&message),
    })
}

fn syntax_mistake(message: &str) -> SqlError {
    let message = message.split(" at Line: ").next().unwrap_or_default();
    let (expected, found) =
        message.strip_prefix("Expected: ").and_then(|rest| rest.split_once(", found: ")).unwrap_or_default();
    let quoting = "strings go in single quotes, and unusual names in backticks";
    match (expected, found) {
        ("", _) => SqlError::new("this is not valid SQL", quoting),
        (_, "EOF") => SqlError::new("the SQL ends too early", format!("add {expected}")),
        ("EOF", _) => {
            SqlError::new("unexpected", format!("is a comma or an operator missing? Also, {quoting}")).about(found)
        }
        _ => SqlError::new("unexpected", format!("write {expected} there; {quoting}")).about(found),
    }
}

pub fn parse_list(text: &str) -> Result<Vec<Syntax>, SqlError> {
    parse_items(text, |parser| parser.parse_expr())?.into_iter().map(shallow).collect()
}

pub fn parse_expression(text: &str) -> Result<Syntax, SqlError> {
    let list = <[Syntax; 1]>::try_from(parse_list(text)?);
    list.map(|[only]| only).map_err(|_| SqlError::new("there are several expressions", "join them with AND or OR"))
}

pub fn parse_projection(text: &str) -> Result<Vec<Item>, SqlError> {
    let item = |item| match item {
        SelectItem::Wildcard(_) => Ok(Item::All),
        SelectItem::ExprWithAlias { expr, alias } => Ok(Item::Named(alias.value, shallow(expr)?.into())),
        SelectItem::UnnamedExpr(expr) => {
            let syntax = shallow(expr)?;
            let unnamed = || SqlError::new("no name is given to", "add `AS name` after it").about(&syntax);
            Ok(Item::Named(syntax.as_column().ok_or_else(unnamed)?.to_owned(), syntax.into()))
        }
        _ => Err(SqlError::new("only a plain `*` can stand for several columns", "name the columns")),
    };
    parse_items(text, |parser| parser.parse_select_item())?.into_iter().map(item).collect()
}

/// `id BIGINT NOT NULL, card STRING`.
pub fn parse_columns(text: &str) -> Result<Vec<Column>, SqlError> {
    let definitions = parse_items(text, |parser| {
        let name = parser.parse_identifier()?.value;
        let mut ty = String::new();
        let mut depth = 0;
        // The parser's own types lack Flink's, such as TIMESTAMP_LTZ(3) and ARRAY<INT>.
        while parser.peek_token_ref().token != Token::EOF
            && (depth > 0 || parser.peek_token_ref().token != Token::Comma)
        {
            let token = parser.next_token().token;
            depth += i32::from(token == Token::LParen) - i32::from(token == Token::RParen);
            let gap = if matches!(token, Token::Word(_)) && !ty.ends_with('<') { " " } else { "" };
            ty += &format!("{gap}{token}");
        }
        Ok((name, ty.trim().to_owned()))
    })?;
    let mut columns = Vec::<Column>::new();
    for ((name, ty), id) in definitions.into_iter().zip(1..) {
        if columns.iter().any(|column| column.name == name) {
            return Err(SqlError::new("there are two columns named", "remove one").about(name));
        }
        if ty.is_empty() {
            return Err(SqlError::new("no type is given to", "add one after the name, such as STRING").about(name));
        }
        let required = ty.to_uppercase().strip_suffix(" NOT NULL").map(str::to_owned);
        columns.push(Column::new(id, &name, parse_type(required.as_ref().unwrap_or(&ty))?, required.is_none()));
    }
    Ok(columns)
}

/// A type as Flink spells it. Lengths and the precision of times are read and have no effect.
pub fn parse_type(text: &str) -> Result<ColumnType, SqlError> {
    let upper = text.trim().to_uppercase();
    let element =
        upper.strip_prefix("ARRAY<").and_then(|rest| rest.strip_suffix('>')).filter(|element| !element.contains('<'));
    if let Some(element) = element {
        return Ok(ColumnType::Array(Box::new(parse_type(element)?)));
    }
    let sized = upper.split_once('(').and_then(|(name, rest)| Some((name, rest.split_once(')')?)));
    let (name, sizes) =
        sized.map_or((upper.clone(), ""), |(name, (sizes, rest))| (format!("{}{rest}", name.trim_end()), sizes));
    Ok(match name.as_str() {
        "BOOLEAN" | "BOOL" => ColumnType::Boolean,
        "TINYINT" | "SMALLINT" => ColumnType::Int16,
        "INT" | "INTEGER" => ColumnType::Int32,
        "BIGINT" => ColumnType::Int64,
        "FLOAT" | "REAL" => ColumnType::Float32,
        "DOUBLE" | "DOUBLE PRECISION" => ColumnType::Float64,
        "STRING" | "VARCHAR" | "CHAR" | "TEXT" => ColumnType::Text,
        "BYTES" | "BINARY" | "VARBINARY" => ColumnType::Bytes,
        "DATE" => ColumnType::Date,
        "TIME" => ColumnType::Time,
        "TIMESTAMP" | "TIMESTAMP WITHOUT TIME ZONE" => ColumnType::Timestamp,
        "TIMESTAMP_LTZ" | "TIMESTAMPTZ" | "TIMESTAMP WITH LOCAL TIME ZONE" | "TIMESTAMP WITH TIME ZONE" => {
            ColumnType::TimestampTz
        }
        "DECIMAL" | "NUMERIC" | "DEC" => {
            let sizes = if sizes.is_empty() { "10" } else { sizes };
            let (precision, scale) = sizes.split_once(',').unwrap_or((sizes, "0"));
            match (precision.trim().parse(), scale.trim().parse()) {
                (Ok(precision @ 1..=38), Ok(scale)) if scale <= precision => ColumnType::Decimal { precision, scale },
                _ => {
                    let fix = "give it 1 to 38 digits, and no more than that after the point";
                    return Err(SqlError::new("there is no type", fix).about(text));
                }
            }
        }
        _ => return Err(SqlError::new("unknown type", did_you_mean(&name, TYPES.split(' '))).about(text)),
    })
}
