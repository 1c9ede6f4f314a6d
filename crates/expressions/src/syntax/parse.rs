//! Parses text into syntax trees, within limits that keep every later walk of a tree short and shallow.

use std::cell::Cell;
use std::iter::once;
use std::ops::ControlFlow;

use sqlparser::ast::{Expr, OrderByExpr, SelectItem, Visit, Visitor};
use sqlparser::dialect::Dialect;
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer, Whitespace};

use super::tree::{Item, OrderTerm, Syntax};
use crate::error::SqlError;

const MAX_TOKENS: usize = 20_000;
const MAX_DEPTH: usize = 100;

/// How often the parser may start an expression, for each token. It gets near this only by backtracking over an error.
const STEPS_PER_TOKEN: usize = 20;

/// Parses expressions with commas between them.
pub fn parse_list(text: &str) -> Result<Vec<Syntax>, SqlError> {
    let expressions = parse_comma_separated(text, |parser| parser.parse_expr())?;
    expressions.into_iter().map(within_depth).collect()
}

pub fn parse_expression(text: &str) -> Result<Syntax, SqlError> {
    match <[Syntax; 1]>::try_from(parse_list(text)?) {
        Ok([only]) => Ok(only),
        Err(_) => Err(SqlError::new("there are several expressions", "join them with AND or OR")),
    }
}

/// Parses a select list, such as `*, price * 2 AS doubled`.
pub fn parse_projection(text: &str) -> Result<Vec<Item>, SqlError> {
    let items = parse_comma_separated(text, |parser| parser.parse_select_item())?;
    items.into_iter().map(projection_item).collect()
}

/// Parses the terms of an ORDER BY. As in Flink, NULL is the least value unless a term says where it goes.
pub fn parse_order(text: &str) -> Result<Vec<OrderTerm>, SqlError> {
    let term = |written: OrderByExpr| {
        let is_descending = written.options.asc == Some(false);
        let has_nulls_first = written.options.nulls_first.unwrap_or(!is_descending);
        Ok(OrderTerm { value: within_depth(written.expr)?, is_descending, has_nulls_first })
    };
    parse_comma_separated(text, |parser| parser.parse_order_by_expr())?.into_iter().map(term).collect()
}

fn projection_item(item: SelectItem) -> Result<Item, SqlError> {
    match item {
        SelectItem::Wildcard(options) => {
            let columns = options
                .opt_except
                .into_iter()
                .flat_map(|list| once(list.first_element).chain(list.additional_elements));
            Ok(Item::All { except: columns.map(|column| column.value).collect() })
        }
        SelectItem::ExprWithAlias { expr, alias } => Ok(Item::Named(alias.value, Box::new(within_depth(expr)?))),
        SelectItem::UnnamedExpr(expr) => {
            let syntax = within_depth(expr)?;
            let Some(name) = syntax.as_column() else {
                return Err(SqlError::new("no name is given to", "add `AS name` after it").about(&syntax));
            };
            Ok(Item::Named(name.to_owned(), Box::new(syntax)))
        }
        _ => Err(SqlError::new("only a plain `*` can stand for several columns", "name the columns")),
    }
}

#[derive(Debug, Default)]
struct FlinkDialect {
    /// Backtracking can take exponential time, so the parser has a budget.
    steps_left: Cell<usize>,
}

impl Dialect for FlinkDialect {
    fn parse_prefix(&self, _: &mut Parser) -> Option<Result<Expr, ParserError>> {
        self.steps_left.set(self.steps_left.get().saturating_sub(1));
        // This is the one error after which the parser does not backtrack.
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

    fn supports_select_wildcard_except(&self) -> bool {
        true
    }

    fn supports_comma_separated_trim(&self) -> bool {
        true
    }
}

/// Parses all of `text` as items with commas between them.
pub(super) fn parse_comma_separated<T>(
    text: &str,
    parse_item: impl FnMut(&mut Parser) -> Result<T, ParserError>,
) -> Result<Vec<T>, SqlError> {
    let tokens = tokenize(text)?;
    check_size(&tokens)?;
    let advice = advice_on_nested_forms(&tokens);

    let dialect = FlinkDialect { steps_left: Cell::new(1000 + STEPS_PER_TOKEN * tokens.len()) };
    let mut parser = Parser::new(&dialect).with_recursion_limit(4 * MAX_DEPTH).with_tokens_with_locations(tokens);
    let explain = |error| match error {
        ParserError::RecursionLimitExceeded if dialect.steps_left.get() == 0 => syntax_error(""),
        ParserError::RecursionLimitExceeded => too_deep(),
        _ if let Some(advice) = &advice => advice.clone(),
        ParserError::ParserError(message) | ParserError::TokenizerError(message) => syntax_error(&message),
    };
    let items = parser.parse_comma_separated(parse_item).map_err(explain)?;
    parser.expect_token(&Token::EOF).map_err(explain)?;
    Ok(items)
}

/// Returns the tokens of `text`, without white space and comments.
fn tokenize(text: &str) -> Result<Vec<TokenWithSpan>, SqlError> {
    let tokens = Tokenizer::new(&FlinkDialect::default(), text)
        .tokenize_with_location()
        .map_err(|_| SqlError::new("a quote is not closed", "close it; inside a string, write '' for '"))?;

    // YAML joins folded lines, so a `--` comment would swallow the lines that followed it.
    let is_blank =
        |token: &Token| matches!(token, Token::Whitespace(Whitespace::Space | Whitespace::Newline | Whitespace::Tab));
    let last = tokens.iter().map(|token| &token.token).rfind(|token| !is_blank(token));
    if matches!(last, Some(Token::Whitespace(Whitespace::SingleLineComment { .. }))) {
        return Err(SqlError::new("a `--` comment runs to the end", "write it as /* ... */"));
    }

    let mut kept = Vec::new();
    let mut tokens = tokens.into_iter().peekable();
    while let Some(token) = tokens.next() {
        // YAML cannot start a value with a star, so Flink CDC reads `\*` as one.
        let escapes_star =
            token.token == Token::Backslash && tokens.peek().is_some_and(|next| next.token == Token::Mul);
        if !escapes_star && !matches!(token.token, Token::Whitespace(_)) {
            kept.push(token);
        }
    }
    Ok(kept)
}

/// Refuses text that is too long or too deep before the parser, which is recursive, sees it.
fn check_size(tokens: &[TokenWithSpan]) -> Result<(), SqlError> {
    if tokens.len() > MAX_TOKENS {
        return Err(SqlError::new(format!("there are over {MAX_TOKENS} words and signs"), "shorten it"));
    }

    let mut depth = 0usize;
    let mut nots_in_a_row = 0;
    for token in tokens {
        let keyword = if let Token::Word(word) = &token.token { word.keyword } else { Keyword::NoKeyword };
        nots_in_a_row = if keyword == Keyword::NOT { nots_in_a_row + 1 } else { 0 };
        match (&token.token, keyword) {
            (Token::LParen | Token::LBracket, _) | (_, Keyword::CASE) => depth += 1,
            (Token::RParen | Token::RBracket, _) | (_, Keyword::END) => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth + nots_in_a_row > MAX_DEPTH {
            return Err(too_deep());
        }
    }
    Ok(())
}

/// Explains the forms of Flink's that the parser lacks, and would misname.
fn advice_on_nested_forms(tokens: &[TokenWithSpan]) -> Option<SqlError> {
    let keyword = |token: &Token| if let Token::Word(word) = token { word.keyword } else { Keyword::NoKeyword };
    tokens.windows(3).find_map(|three| match (keyword(&three[0].token), keyword(&three[1].token), &three[2].token) {
        (Keyword::MAP, ..) if three[1].token == Token::LBracket => {
            Some(SqlError::new("a MAP is not made with square brackets", "write MAP('a', x, 'b', y)"))
        }
        (Keyword::AS, Keyword::ROW | Keyword::MAP, Token::Lt) => Some(SqlError::new(
            "there is no CAST to a ROW or a MAP",
            "build it from its parts, with NAMED_STRUCT or MAP",
        )),
        _ => None,
    })
}

/// Refuses a tree that is too deep. A chain of operators makes one without any bracket.
fn within_depth(expr: Expr) -> Result<Syntax, SqlError> {
    if expr.visit(&mut DepthLimit { depth: 0 }).is_break() { Err(too_deep()) } else { Ok(Syntax::plain(expr)) }
}

struct DepthLimit {
    depth: usize,
}

impl Visitor for DepthLimit {
    type Break = ();

    fn pre_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.depth += 1;
        if self.depth > MAX_DEPTH { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }
}

fn too_deep() -> SqlError {
    let fix = "simplify it; a long chain of OR can be an IN";
    SqlError::new(format!("an expression is nested over {MAX_DEPTH} deep"), fix)
}

/// Rewords the parser's message. The parser gives what it expected and what it found only as text.
fn syntax_error(message: &str) -> SqlError {
    let message = message.split(" at Line: ").next().unwrap_or_default();
    let details = message.strip_prefix("Expected: ").and_then(|rest| rest.split_once(", found: "));
    let quoting = "strings go in single quotes, and unusual names in backticks";
    match details {
        None | Some(("", _)) => SqlError::new("this is not valid SQL", quoting),
        Some((expected, "EOF")) => SqlError::new("the SQL ends too early", format!("add {expected}")),
        Some(("EOF", found)) => {
            SqlError::new("unexpected", format!("is a comma or an operator missing? Also, {quoting}")).about(found)
        }
        Some((expected, found)) => {
            SqlError::new("unexpected", format!("write {expected} there; {quoting}")).about(found)
        }
    }
}
