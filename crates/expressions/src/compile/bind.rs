//! Turns a syntax tree into a term: resolves its names, and gives each form its meaning.
//!
//! Every form that is accepted here needs a canonical text in `syntax/canonical`.

use std::collections::BTreeSet;

use arrow_array::RecordBatch;
use datafusion_expr::Operator;
use pipeline_core::{Column, ColumnType};
use pipeline_options::{Warning, did_you_mean};
use sqlparser::ast::{
    AccessExpr, BinaryOperator, CaseWhen, CastKind, CeilFloorKind, DataType, DateTimeField, Expr, ExtractSyntax, Ident,
    Interval, Subscript, TrimWhereField, UnaryOperator, Value,
};

use super::calls::Argument;
use super::literal::{literal, number_literal};
use super::scope::{InputName, Scope};
use crate::error::SqlError;
use crate::eval::cast::cast;
use crate::eval::compiled::Compiled;
use crate::eval::kernel::per_column;
use crate::eval::numbers;
use crate::eval::operators;
use crate::eval::term::{Term, TermResult};
use crate::functions::context::Context;
use crate::functions::interval::{self, Rounding};
use crate::functions::{access, extract, number, text};
use crate::syntax::{Syntax, interval_parts, parse_type, type_text, unit_text};
use crate::time::Zone;
use crate::user::Functions;

/// Each subscript nests the term once more, which the depth of the syntax tree does not show.
const MAX_SUBSCRIPTS: usize = 32;

impl Scope {
    /// Compiles an expression of any type. A bare NULL is a STRING.
    pub fn compile(&self, syntax: &Syntax) -> Result<Compiled, SqlError> {
        let mut reads_nulls = false;
        let mut compiled = Binder::compile(self, syntax, |term| {
            reads_nulls = term.reads_nulls;
            term.or_type(&ColumnType::Text)
        })?;
        if reads_nulls && is_comparison(&syntax.0) {
            let fix = "write `(...) IS TRUE` for the same, or acknowledge this";
            let warning = SqlError::new("for NULL this is NULL, and in Flink CDC it is false:", fix);
            compiled.warnings.push(warning.into_warning(Warning::FlinkNull).about(syntax));
        }
        Ok(compiled)
    }

    pub fn compile_condition(&self, syntax: &Syntax) -> Result<Compiled, SqlError> {
        Binder::compile(self, syntax, Term::condition)
    }

    /// Compiles an expression that rows are grouped or joined by, and casts it to `ty`. With `drops_padding`, keys that
    /// differ only in their trailing spaces are equal.
    pub fn compile_key(&self, syntax: &Syntax, ty: &ColumnType, drops_padding: bool) -> Result<Compiled, SqlError> {
        let compiled = Binder::compile(self, syntax, |term| {
            let term = cast(term.compared(), ty, self.zone)?;
            if drops_padding { operators::without_padding(term) } else { Ok(term) }
        })?;
        Ok(Compiled { drops_padding, ..compiled })
    }

    /// Compiles a number in text to bytes that sort, and are equal, as its values are.
    pub fn compile_number_key(&self, syntax: &Syntax) -> Result<Compiled, SqlError> {
        Binder::compile(self, syntax, numbers::number_key)
    }

    /// Compiles an expression that rows are ranked by.
    pub fn compile_rank(&self, syntax: &Syntax) -> Result<Compiled, SqlError> {
        let plain = self.compile(syntax)?;
        if plain.is_number_in_text() {
            return self.compile_number_key(syntax);
        }
        SqlError::check_text_order(plain.comparison.as_ref()).map_err(|error| error.about(syntax))?;
        self.compile_key(syntax, &plain.ty, false)
    }

    /// Compiles a number in text so that equal numbers have equal texts, for a key that is also delivered.
    pub fn compile_trimmed_number(&self, syntax: &Syntax) -> Result<Compiled, SqlError> {
        let compiled = Binder::compile(self, syntax, numbers::without_trailing_zeros)?;
        Ok(Compiled { drops_padding: true, ..compiled })
    }
}

pub(super) struct Binder<'a> {
    pub scope: &'a Scope,
    pub context: Context,
    inputs_read: BTreeSet<usize>,
    /// Within a definition, names mean inputs and never other definitions.
    is_in_definition: bool,
    pub functions: Functions,
    /// Within the body of one of the file's functions, names mean its arguments and nothing else.
    pub arguments: Option<Vec<Argument>>,
    pub user_calls: usize,
}

impl<'a> Binder<'a> {
    /// `finish` checks or converts the term of the whole expression.
    fn compile(
        scope: &'a Scope,
        syntax: &Syntax,
        finish: impl FnOnce(Term) -> TermResult,
    ) -> Result<Compiled, SqlError> {
        let mut binder = Self {
            scope,
            context: Context {
                zone: scope.zone,
                clock: scope.clock.clone(),
                inputs: scope.arrow(),
                is_volatile: false,
                warnings: Vec::new(),
            },
            inputs_read: BTreeSet::new(),
            is_in_definition: false,
            functions: syntax.1.clone(),
            arguments: None,
            user_calls: 0,
        };
        let term = binder.bind(&syntax.0)?;
        let mut term = finish(term).map_err(|error| error.about(syntax))?;
        binder.warn_of_collation(&mut term, &syntax.0);

        let mut compiled = Compiled {
            expr: term.expr,
            ty: term.ty.unwrap_or(ColumnType::Text),
            nullable: true,
            inputs: binder.inputs_read,
            is_volatile: binder.context.is_volatile,
            comparison: term.comparison,
            drops_padding: false,
            warnings: binder.context.warnings,
        };
        if let Some(input) = compiled.as_input() {
            compiled.nullable = scope.inputs[input].nullable;
        }
        Ok(compiled)
    }

    fn warn_of_collation(&mut self, term: &mut Term, expr: &Expr) {
        if std::mem::take(&mut term.needs_collation_warning) {
            let message = "letter case counts here, although the source ignores it in this column:";
            let fix =
                "compare LOWER(column) with text in lower case, or acknowledge this if the values are spelt one way";
            self.context.warnings.push(SqlError::new(message, fix).into_warning(Warning::Collation).about(expr));
        }
    }

    /// Binds `expr`, and names it in the errors and warnings that name no smaller part of it.
    pub fn bind(&mut self, expr: &Expr) -> TermResult {
        let earlier_warnings = self.context.warnings.len();
        let mut term = self.bind_form(expr).map_err(|error| error.about(expr))?;
        self.warn_of_collation(&mut term, expr);

        let new_warnings = self.context.warnings.split_off(earlier_warnings);
        self.context.warnings.extend(new_warnings.into_iter().map(|warning| warning.about(expr)));
        Ok(term)
    }

    pub fn bind_all<'e>(&mut self, exprs: impl IntoIterator<Item = &'e Expr>) -> Result<Vec<Term>, SqlError> {
        exprs.into_iter().map(|expr| self.bind(expr)).collect()
    }

    fn bind_form(&mut self, expr: &Expr) -> TermResult {
        match expr {
            Expr::Identifier(name) => self.name(name),
            Expr::CompoundIdentifier(names) => self.path(&Vec::from_iter(names)),
            Expr::Nested(inner) => self.bind(inner),
            Expr::Value(value) => literal(&value.value),
            Expr::TypedString(typed) => {
                let value = literal(&typed.value.value)?;
                cast(value, &parse_type(&type_text(&typed.data_type))?, self.scope.zone)
            }
            Expr::UnaryOp { op, expr } => self.unary(op, expr),
            Expr::BinaryOp { left, op, right } => self.binary(left, op, right),
            Expr::Cast { kind, expr, data_type, format: None, array: false } => self.cast(kind, expr, data_type),
            Expr::Case { operand, conditions, else_result, .. } => {
                self.case(operand.as_deref(), conditions, else_result.as_deref())
            }
            Expr::Function(call) => self.function(call),
            Expr::Substring { expr, substring_from, substring_for, .. } => {
                let arguments = [Some(&**expr), substring_from.as_deref(), substring_for.as_deref()];
                self.call("SUBSTR", arguments.into_iter().flatten())
            }
            Expr::Ceil { expr, field: CeilFloorKind::DateTimeField(DateTimeField::NoDateTime) } => {
                self.call("CEIL", [&**expr])
            }
            Expr::Floor { expr, field: CeilFloorKind::DateTimeField(DateTimeField::NoDateTime) } => {
                self.call("FLOOR", [&**expr])
            }
            Expr::Ceil { expr, field: CeilFloorKind::DateTimeField(unit) } => {
                interval::round(self.bind(expr)?, &unit_text(unit), Rounding::Up, self.scope.zone)
            }
            Expr::Floor { expr, field: CeilFloorKind::DateTimeField(unit) } => {
                interval::round(self.bind(expr)?, &unit_text(unit), Rounding::Down, self.scope.zone)
            }
            Expr::Extract { field, expr, syntax: ExtractSyntax::From } => {
                extract::extract(&unit_text(field), self.bind(expr)?, self.scope.zone)
            }
            Expr::Position { expr, r#in } => self.call("LOCATE", [&**expr, &**r#in]),
            Expr::Interval(_) => Err(SqlError::new("an INTERVAL has no time:", "write t + INTERVAL '3' DAY")),
            Expr::Trim { trim_where, trim_what, expr, trim_characters: None } => {
                self.trim(*trim_where, trim_what.as_deref(), expr)
            }
            Expr::Array(array) => self.call("ARRAY", &array.elem),
            Expr::CompoundFieldAccess { root, access_chain } => self.subscripts(root, access_chain),
            _ => {
                let term = self.positive_predicate(expr)?;
                if is_negated_predicate(expr) { self.negate(term) } else { Ok(term) }
            }
        }
    }

    /// Binds a predicate without its NOT, so `IS NOT NULL` gives the term of `IS NULL`.
    fn positive_predicate(&mut self, expr: &Expr) -> TermResult {
        let zone = self.scope.zone;
        let boolean = |value| Term::literal(value, ColumnType::Boolean);
        let is_same = |a, b| operators::compare(a, Operator::IsNotDistinctFrom, b, zone).map(operators::never_null);
        match expr {
            Expr::IsNull(inner) | Expr::IsNotNull(inner) => operators::is_null(self.bind(inner)?),
            Expr::IsUnknown(inner) | Expr::IsNotUnknown(inner) => operators::is_null(self.bind(inner)?.condition()?),
            Expr::IsTrue(inner) | Expr::IsNotTrue(inner) => is_same(self.bind(inner)?.condition()?, boolean(true)),
            Expr::IsFalse(inner) | Expr::IsNotFalse(inner) => is_same(self.bind(inner)?.condition()?, boolean(false)),
            Expr::IsNotDistinctFrom(a, b) | Expr::IsDistinctFrom(a, b) => is_same(self.bind(a)?, self.bind(b)?),
            Expr::InList { expr, list, .. } => {
                let terms = self.bind_all([&**expr].into_iter().chain(list))?;
                operators::is_in(terms, &self.context.inputs, zone)
            }
            Expr::Between { expr, low, high, .. } => {
                let value = self.bind(expr)?;
                let above_low = operators::compare(value.clone(), Operator::GtEq, self.bind(low)?, zone)?;
                let below_high = operators::compare(value, Operator::LtEq, self.bind(high)?, zone)?;
                operators::logical(above_low, Operator::And, below_high)
            }
            Expr::Like { any: false, expr, pattern, escape_char, .. } => {
                self.like(expr, pattern, escape_char.as_deref())
            }
            _ => Err(SqlError::unsupported_form()),
        }
    }

    fn negate(&mut self, term: Term) -> TermResult {
        if term.reads_nulls {
            let fix = "say what NULL is to do, with `OR column IS NULL` or IS DISTINCT FROM";
            self.context.warn(Warning::FlinkNull, "for NULL this is not true, and in Flink CDC it is", fix);
        }
        operators::not(term)
    }

    /// Binds an unqualified name, which is a definition or else a column.
    fn name(&mut self, name: &Ident) -> TermResult {
        if let Some(arguments) = &mut self.arguments {
            return match arguments.iter_mut().find(|argument| argument.name == name.value) {
                Some(argument) => argument.read(),
                None => Err(self.unknown_column(None, name)),
            };
        }
        let definition = match self.scope.definitions.get(&name.value) {
            Some(definition) if !self.is_in_definition => definition,
            _ => return self.column(None, name),
        };

        let earlier_warnings = self.context.warnings.len();
        self.is_in_definition = true;
        let term = self.bind(&definition.0);
        self.is_in_definition = false;
        // The warnings of a definition are reported where it is written, and not at each use.
        self.context.warnings.truncate(earlier_warnings);
        term
    }

    /// Binds names with dots between them: a column, perhaps after its table, and then any fields of it.
    fn path(&mut self, names: &[&Ident]) -> TermResult {
        let scope = self.scope;
        let is_in_function = self.arguments.is_some();
        let is_qualified = |pair: &[&Ident]| {
            let has_names =
                |input: &InputName| input.qualifier.as_ref() == Some(&pair[0].value) && input.name == pair[1].value;
            !is_in_function && scope.names.iter().any(has_names)
        };
        let is_column = |name: &Ident| {
            is_in_function
                || scope.definitions.contains_key(&name.value)
                || scope.names.iter().any(|input| input.name == name.value)
        };
        let (mut term, fields) = match (names.windows(2).position(is_qualified), names) {
            (Some(at), _) => (self.column(Some(names[at]), names[at + 1])?, &names[at + 2..]),
            (None, [.., qualifier, name]) if !is_column(names[0]) => return self.column(Some(qualifier), name),
            (None, [first, fields @ ..]) => (self.name(first)?, fields),
            (None, []) => return Err(SqlError::unsupported_form()),
        };
        check_path_length(fields.len())?;
        for field in fields {
            term = access::field(term, &field.value)?;
        }
        Ok(term)
    }

    fn column(&mut self, qualifier: Option<&Ident>, name: &Ident) -> TermResult {
        let scope = self.scope;
        if scope.is_open {
            return Ok(Term::unknown());
        }

        let mut matches = scope.names.iter().filter(|input| {
            input.name == name.value
                && qualifier.is_none_or(|qualifier| input.qualifier.as_ref() == Some(&qualifier.value))
        });
        let Some(found) = matches.next() else { return Err(self.unknown_column(qualifier, name)) };
        if let Some(other) = matches.next() {
            let [first, second] = [found, other].map(|input| input.qualifier.as_deref().unwrap_or_default());
            let fix = format!("write `{first}.{0}` or `{second}.{0}`", found.name);
            return Err(SqlError::new("both tables have a column", fix));
        }

        self.inputs_read.insert(found.input);
        Ok(Term::input(found.input, &scope.inputs[found.input]))
    }

    fn unknown_column(&self, qualifier: Option<&Ident>, name: &Ident) -> SqlError {
        let written = match qualifier {
            Some(qualifier) => format!("{}.{}", qualifier.value, name.value),
            None => name.value.clone(),
        };
        // A suggestion is qualified only if the written name is.
        let suggestion = |input: &InputName| match &input.qualifier {
            Some(table) if qualifier.is_some() => format!("{table}.{}", input.name),
            _ => input.name.clone(),
        };
        let fix = if name.quote_style == Some('"') {
            "put a string in single quotes; double quotes are for names".to_owned()
        } else {
            let columns = self.scope.names.iter().map(suggestion);
            did_you_mean(&written, columns.chain(self.scope.definitions.keys().cloned()))
        };
        SqlError::new("unknown column", fix).about(written)
    }

    fn unary(&mut self, operator: &UnaryOperator, operand: &Expr) -> TermResult {
        match (operator, operand) {
            // The sign is part of the constant, so that the least integer of a type has that type.
            (UnaryOperator::Minus, Expr::Value(value)) if let Value::Number(digits, _) = &value.value => {
                number_literal(&format!("-{digits}"))
            }
            (UnaryOperator::Minus, _) => self.multiply_by_sign(operand, -1),
            (UnaryOperator::Plus, _) => self.multiply_by_sign(operand, 1),
            // NOT before a bare column gets no warning about NULL.
            (UnaryOperator::Not, Expr::Identifier(_)) => operators::not(self.bind(operand)?),
            (UnaryOperator::Not, _) => self.bind(operand).and_then(|term| self.negate(term)),
            _ => Err(SqlError::unsupported_form()),
        }
    }

    /// The result has the type of the operand.
    fn multiply_by_sign(&mut self, operand: &Expr, sign: i16) -> TermResult {
        let zone = self.scope.zone;
        let term = self.bind(operand)?;
        let Some(ty) = term.ty.clone() else { return Ok(term) };
        let sign = Term::literal(sign, ColumnType::Int16);
        let product = operators::arithmetic(term, Operator::Multiply, sign, zone, &self.context.inputs)?;
        cast(product, &ty, zone)
    }

    fn binary(&mut self, left: &Expr, operator: &BinaryOperator, right: &Expr) -> TermResult {
        match (left, operator, right) {
            (time, BinaryOperator::Plus, Expr::Interval(by)) | (Expr::Interval(by), BinaryOperator::Plus, time) => {
                return self.shift(time, 1, by);
            }
            (time, BinaryOperator::Minus, Expr::Interval(by)) => return self.shift(time, -1, by),
            _ => {}
        }
        let left = self.bind(left)?;
        let right = self.bind(right)?;
        let zone = self.scope.zone;
        match operator {
            BinaryOperator::And => operators::logical(left, Operator::And, right),
            BinaryOperator::Or => operators::logical(left, Operator::Or, right),
            BinaryOperator::StringConcat => text::concat(&mut self.context, vec![left, right]),
            BinaryOperator::NotEq => self.negate(operators::compare(left, Operator::Eq, right, zone)?),
            BinaryOperator::Eq => operators::compare(left, Operator::Eq, right, zone),
            BinaryOperator::Lt => operators::compare(left, Operator::Lt, right, zone),
            BinaryOperator::LtEq => operators::compare(left, Operator::LtEq, right, zone),
            BinaryOperator::Gt => operators::compare(left, Operator::Gt, right, zone),
            BinaryOperator::GtEq => operators::compare(left, Operator::GtEq, right, zone),
            BinaryOperator::Plus => self.arithmetic(left, Operator::Plus, right),
            BinaryOperator::Minus => self.arithmetic(left, Operator::Minus, right),
            BinaryOperator::Multiply => self.arithmetic(left, Operator::Multiply, right),
            BinaryOperator::Divide => self.arithmetic(left, Operator::Divide, right),
            BinaryOperator::Modulo => self.arithmetic(left, Operator::Modulo, right),
            _ => Err(SqlError::unsupported_form()),
        }
    }

    /// Adds an interval to a time, or with a `sign` of -1 takes it away.
    fn shift(&mut self, time: &Expr, sign: i64, by: &Interval) -> TermResult {
        let Some((count, unit)) = interval_parts(by) else {
            return Err(SqlError::new("an INTERVAL is a whole number and one unit:", "write INTERVAL '90' MINUTE"));
        };
        let terms = vec![Term::text(&unit), Term::integer(sign * i64::from(count)), self.bind(time)?];
        interval::timestamp_add(&mut self.context, terms)
    }

    fn arithmetic(&mut self, left: Term, operator: Operator, right: Term) -> TermResult {
        if operator == Operator::Divide && left.is(|ty| matches!(ty, ColumnType::Decimal { .. })) {
            let message = "this has four more digits after the point than in Flink CDC";
            self.context.warn(Warning::FlinkFunction, message, "ROUND it to the digits that you want");
        }
        let is_float_and_integer = |a: &Term, b: &Term| {
            a.ty == Some(ColumnType::Float32) && matches!(b.ty, Some(ColumnType::Int32 | ColumnType::Int64))
        };
        if is_float_and_integer(&left, &right) || is_float_and_integer(&right, &left) {
            let message = "this is a DOUBLE, and in Flink CDC a FLOAT";
            self.context.warn(Warning::FlinkFunction, message, "CAST the whole number AS FLOAT for the same");
        }
        operators::arithmetic(left, operator, right, self.scope.zone, &self.context.inputs)
    }

    fn like(&mut self, text: &Expr, pattern: &Expr, escape: Option<&Value>) -> TermResult {
        let text = self.bind(text)?;
        let pattern = self.bind(pattern)?;
        let escape = escape.map(escape_character).transpose()?;

        if escape.is_none() && pattern.constant_text().is_some_and(looks_like_regex) {
            let message = "LIKE matches the whole text here, and in Flink CDC seeks a regular expression";
            let fix = "write % for any text and _ for any character, or use REGEXP(text, pattern)";
            self.context.warn(Warning::FlinkLike, message, fix);
        }
        operators::like(text, pattern, escape)
    }

    fn cast(&mut self, kind: &CastKind, operand: &Expr, to: &DataType) -> TermResult {
        let term = self.bind(operand)?;
        let conversion = Conversion {
            to: parse_type(&type_text(to))?,
            is_tinyint: matches!(to, DataType::TinyInt(_)),
            zone: self.scope.zone,
        };
        match kind {
            CastKind::TryCast | CastKind::SafeCast => conversion.apply_or_null(term),
            CastKind::Cast | CastKind::DoubleColon => conversion.apply(term),
        }
    }

    fn case(&mut self, operand: Option<&Expr>, branches: &[CaseWhen], otherwise: Option<&Expr>) -> TermResult {
        let zone = self.scope.zone;
        let mut conditions = self.bind_all(branches.iter().map(|branch| &branch.condition))?;
        if let Some(operand) = operand {
            let operand = self.bind(operand)?;
            let equals = |value| operators::compare(operand.clone(), Operator::Eq, value, zone);
            conditions = conditions.into_iter().map(equals).collect::<Result<_, _>>()?;
        }

        let results = self.bind_all(branches.iter().map(|branch| &branch.result))?;
        let otherwise = match otherwise {
            Some(otherwise) => self.bind(otherwise)?,
            None => Term::null(),
        };
        operators::case(conditions, results, otherwise, zone)
    }

    fn trim(&mut self, side: Option<TrimWhereField>, characters: Option<&Expr>, text: &Expr) -> TermResult {
        if characters.is_some() || side.is_some_and(|side| side != TrimWhereField::Both) {
            let message = "Flink CDC trims white space at both ends whatever this says";
            let fix = "write TRIM(text) for the same, or use LTRIM, RTRIM or BTRIM";
            self.context.warn(Warning::FlinkFunction, message, fix);
        }
        let name = match side {
            Some(TrimWhereField::Leading) => "LTRIM",
            Some(TrimWhereField::Trailing) => "RTRIM",
            Some(TrimWhereField::Both) | None => "BTRIM",
        };
        self.call(name, [text].into_iter().chain(characters))
    }

    fn subscripts(&mut self, root: &Expr, chain: &[AccessExpr]) -> TermResult {
        check_path_length(chain.len())?;
        fn dotted_name(step: &AccessExpr) -> Option<&Ident> {
            if let AccessExpr::Dot(Expr::Identifier(name)) = step { Some(name) } else { None }
        }
        // The parser reads `orders.tags[1]` as a field `tags` of a column `orders`.
        let (mut term, rest) = match root {
            Expr::Identifier(first) => {
                let names: Vec<&Ident> = [first].into_iter().chain(chain.iter().map_while(dotted_name)).collect();
                (self.path(&names)?, &chain[names.len() - 1..])
            }
            _ => (self.bind(root)?, chain),
        };

        for step in rest {
            term = match (step, dotted_name(step)) {
                (_, Some(name)) => access::field(term, &name.value)?,
                (AccessExpr::Subscript(Subscript::Index { index }), _) => {
                    access::subscript(term, self.bind(index)?, self.scope.zone)?
                }
                _ => return Err(SqlError::unsupported_form()),
            };
        }
        Ok(term)
    }
}

fn check_path_length(steps: usize) -> Result<(), SqlError> {
    if steps > MAX_SUBSCRIPTS {
        let message = format!("there are over {MAX_SUBSCRIPTS} subscripts in a row:");
        return Err(SqlError::new(message, "use JSON_VALUE with a path"));
    }
    Ok(())
}

fn is_comparison(expr: &Expr) -> bool {
    use BinaryOperator::{And, Eq, Gt, GtEq, Lt, LtEq, Or};
    match expr {
        Expr::Nested(inner) => is_comparison(inner),
        Expr::BinaryOp { left, op: And | Or, right } => is_comparison(left) || is_comparison(right),
        Expr::BinaryOp { op, .. } => matches!(op, Eq | Gt | GtEq | Lt | LtEq),
        _ => matches!(expr, Expr::Between { negated: false, .. } | Expr::InList { negated: false, .. }),
    }
}

fn is_negated_predicate(expr: &Expr) -> bool {
    matches!(
        expr,
        Expr::IsNotNull(_)
            | Expr::IsNotUnknown(_)
            | Expr::IsNotTrue(_)
            | Expr::IsNotFalse(_)
            | Expr::IsDistinctFrom(..)
            | Expr::InList { negated: true, .. }
            | Expr::Between { negated: true, .. }
            | Expr::Like { negated: true, .. }
    )
}

fn escape_character(escape: &Value) -> Result<char, SqlError> {
    let character = escape.clone().into_string().and_then(|text| text.parse().ok());
    character.ok_or_else(|| SqlError::new("ESCAPE takes one character:", "write ESCAPE '!'"))
}

/// Tells whether a LIKE pattern may have been written for Flink CDC, which takes it for a regular expression.
fn looks_like_regex(pattern: &str) -> bool {
    !pattern.contains('%') || pattern.contains(['*', '^', '$', '[', '|', '\\', '+', '?'])
}

/// A cast that the expression asks for.
struct Conversion {
    to: ColumnType,
    is_tinyint: bool,
    zone: Zone,
}

impl Conversion {
    fn apply(&self, term: Term) -> TermResult {
        let term = cast(term, &self.to, self.zone)?;
        if self.is_tinyint { number::within_tinyint(term) } else { Ok(term) }
    }

    /// Gives NULL where the cast fails. The cast is compiled as an expression of its own, so that a failure of the
    /// operand still fails its row.
    fn apply_or_null(&self, term: Term) -> TermResult {
        let Some(from) = term.ty.clone() else { return self.apply(term) };
        let scope = Scope::new(self.zone, &[Column::new(0, "value", from, true)]);
        let strict = Binder::compile(&scope, &Syntax::column("value"), |mut value| {
            value.is_variant = term.is_variant;
            self.apply(value)
        })?;

        let schema = scope.arrow();
        per_column(&[term], self.to.clone(), move |arguments| {
            let cause = "it cannot be cast";
            let rows = RecordBatch::try_new(schema.clone(), vec![arguments.array(0).clone()]).map_err(|_| cause)?;
            Ok(strict.evaluate(&rows).map_err(|_| cause)?.values)
        })
    }
}
