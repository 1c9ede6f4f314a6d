//! Turns a syntax tree into a term: resolves its names, and gives each form its meaning.

use std::collections::BTreeSet;

use arrow_schema::SchemaRef;
use datafusion_common::ScalarValue;
use datafusion_expr::Operator;
use pipeline_core::ColumnType;
use pipeline_core::number::parse_scaled;
use pipeline_options::{Warning, did_you_mean};
use sqlparser::ast::{
    AccessExpr, BinaryOperator, CaseWhen, CastKind, CeilFloorKind, DataType, DateTimeField, Expr, Function,
    FunctionArg, FunctionArgExpr, FunctionArguments, Ident, Subscript, TrimWhereField, UnaryOperator, Value,
};

use crate::cast::cast;
use crate::functions::{self, json, number, text};
use crate::kernel::per_column;
use crate::term::{Bound, Term};
use crate::{Compiled, Scope, SqlError, Syntax, operators, parse_type};

pub struct Binder<'a> {
    pub scope: &'a Scope,
    pub arrow: SchemaRef,
    pub is_volatile: bool,
    inputs: BTreeSet<usize>,
    warnings: Vec<SqlError>,
    /// Within a definition, names are those of the inputs.
    is_in_definition: bool,
}

impl<'a> Binder<'a> {
    pub fn compile(
        scope: &'a Scope,
        syntax: &Syntax,
        finish: impl FnOnce(Term) -> Bound,
    ) -> Result<Compiled, SqlError> {
        let inputs = BTreeSet::new();
        let warnings = Vec::new();
        let mut binder =
            Self { scope, arrow: scope.arrow(), is_volatile: false, inputs, warnings, is_in_definition: false };
        let mut term = finish(binder.bind(&syntax.0)?).map_err(|mistake| mistake.about(syntax))?;
        binder.warn_of_collation(&mut term, &syntax.0);
        let Self { inputs, is_volatile, warnings, .. } = binder;
        let ty = term.ty.unwrap_or(ColumnType::Text);
        let mut compiled = Compiled {
            expr: term.expr,
            ty,
            nullable: true,
            inputs,
            is_volatile,
            comparison: term.comparison,
            drops_padding: false,
            warnings,
        };
        compiled.nullable = compiled.as_input().is_none_or(|input| scope.inputs[input].nullable);
        Ok(compiled)
    }

    /// Notes that Flink CDC gives the part that is being bound another meaning.
    pub fn warn(&mut self, id: Warning, message: &str, fix: &str) {
        if !self.is_in_definition {
            self.warnings.push(SqlError::new(format!("{message}:"), fix).warning(id));
        }
    }

    fn warn_of_collation(&mut self, term: &mut Term, expr: &Expr) {
        if std::mem::take(&mut term.needs_collation_warning) && !self.is_in_definition {
            let message = "letter case counts here, although the source ignores it in this column:";
            let fix =
                "compare LOWER(column) with text in lower case, or acknowledge this if the values are spelt one way";
            self.warnings.push(SqlError::new(message, fix).warning(Warning::Collation).about(expr));
        }
    }

    fn bind(&mut self, expr: &Expr) -> Bound {
        let known = self.warnings.len();
        let mut term = self.bind_form(expr).map_err(|mistake| mistake.about(expr))?;
        self.warn_of_collation(&mut term, expr);
        let new = self.warnings.split_off(known);
        self.warnings.extend(new.into_iter().map(|warning| warning.about(expr)));
        Ok(term)
    }

    fn bind_all<'e>(&mut self, exprs: impl IntoIterator<Item = &'e Expr>) -> Result<Vec<Term>, SqlError> {
        exprs.into_iter().map(|expr| self.bind(expr)).collect()
    }

    fn bind_form(&mut self, expr: &Expr) -> Bound {
        let zone = self.scope.zone;
        match expr {
            Expr::Identifier(name) => self.column(None, name),
            Expr::CompoundIdentifier(names) if names.len() > 1 => {
                self.column(names.get(names.len() - 2), &names[names.len() - 1])
            }
            Expr::Nested(inner) => self.bind(inner),
            Expr::Value(value) => literal(&value.value, ""),
            Expr::TypedString(typed) => {
                cast(literal(&typed.value.value, "")?, &parse_type(&typed.data_type.to_string())?, zone)
            }
            Expr::UnaryOp { op, expr } => self.unary(op, expr),
            Expr::BinaryOp { left, op, right } => self.binary(left, op, right),
            Expr::Cast { kind, expr, data_type, format: None, array: false } => self.cast(kind, expr, data_type),
            Expr::Case { operand, conditions, else_result, .. } => {
                self.case(operand.as_deref(), conditions, else_result.as_deref())
            }
            Expr::Function(call) => self.function(call),
            Expr::Substring { expr, substring_from, substring_for, .. } => self
                .call("SUBSTR", [&**expr].into_iter().chain(substring_from.as_deref()).chain(substring_for.as_deref())),
            Expr::Ceil { expr, field: CeilFloorKind::DateTimeField(DateTimeField::NoDateTime) } => {
                self.call("CEIL", [&**expr])
            }
            Expr::Floor { expr, field: CeilFloorKind::DateTimeField(DateTimeField::NoDateTime) } => {
                self.call("FLOOR", [&**expr])
            }
            Expr::Trim { trim_where, trim_what, expr, trim_characters: None } => {
                self.trim(*trim_where, trim_what.as_deref(), expr)
            }
            Expr::CompoundFieldAccess { root, access_chain } => self.subscripts(root, access_chain),
            _ => self.predicate(expr),
        }
    }

    fn predicate(&mut self, expr: &Expr) -> Bound {
        let zone = self.scope.zone;
        let truth = |value| Term::literal(value, ColumnType::Boolean);
        let is_same = |a, b| operators::compare(a, Operator::IsNotDistinctFrom, b, zone).map(operators::never_null);
        let term = match expr {
            Expr::IsNull(inner) | Expr::IsNotNull(inner) => operators::is_null(self.bind(inner)?),
            Expr::IsUnknown(inner) | Expr::IsNotUnknown(inner) => operators::is_null(self.bind(inner)?.condition()?),
            Expr::IsTrue(inner) | Expr::IsNotTrue(inner) => is_same(self.bind(inner)?.condition()?, truth(true)),
            Expr::IsFalse(inner) | Expr::IsNotFalse(inner) => is_same(self.bind(inner)?.condition()?, truth(false)),
            Expr::IsNotDistinctFrom(a, b) | Expr::IsDistinctFrom(a, b) => is_same(self.bind(a)?, self.bind(b)?),
            Expr::InList { expr, list, .. } => {
                operators::is_in(self.bind_all([&**expr].into_iter().chain(list))?, &self.arrow, zone)
            }
            Expr::Between { expr, low, high, .. } => {
                let value = self.bind(expr)?;
                let above = operators::compare(value.clone(), Operator::GtEq, self.bind(low)?, zone)?;
                operators::logical(
                    above,
                    Operator::And,
                    operators::compare(value, Operator::LtEq, self.bind(high)?, zone)?,
                )
            }
            Expr::Like { any: false, expr, pattern, escape_char, .. } => {
                self.like(expr, pattern, escape_char.as_deref())
            }
            _ => Err(unknown_form()),
        }?;
        match expr {
            Expr::IsNotNull(_)
            | Expr::IsNotUnknown(_)
            | Expr::IsNotTrue(_)
            | Expr::IsNotFalse(_)
            | Expr::IsDistinctFrom(..)
            | Expr::InList { negated: true, .. }
            | Expr::Between { negated: true, .. }
            | Expr::Like { negated: true, .. } => self.negate(term),
            _ => Ok(term),
        }
    }

    fn negate(&mut self, term: Term) -> Bound {
        if term.reads_nulls {
            let fix = "say what NULL is to do, with `OR column IS NULL` or IS DISTINCT FROM";
            self.warn(Warning::FlinkNull, "for NULL this is not true, and in Flink CDC it is", fix);
        }
        operators::not(term)
    }

    fn column(&mut self, qualifier: Option<&Ident>, name: &Ident) -> Bound {
        let scope = self.scope;
        if let Some(definition) =
            scope.definitions.get(&name.value).filter(|_| qualifier.is_none() && !self.is_in_definition)
        {
            self.is_in_definition = true;
            let term = self.bind(&definition.0);
            self.is_in_definition = false;
            return term;
        }
        let is_meant = |known: &&crate::scope::Name| {
            known.name == name.value
                && qualifier.is_none_or(|qualifier| known.qualifier.as_ref() == Some(&qualifier.value))
        };
        let mut found = scope.names.iter().filter(is_meant);
        match (found.next(), found.next()) {
            _ if scope.is_open => Ok(Term::unknown()),
            (Some(only), None) => {
                self.inputs.insert(only.input);
                Ok(Term::input(only.input, &scope.inputs[only.input]))
            }
            (Some(first), Some(_)) => {
                let fix = format!("write `{}.{}`", first.qualifier.as_deref().unwrap_or_default(), first.name);
                Err(SqlError::new("both tables have a column", fix))
            }
            (None, _) => {
                let prefix = |qualifier: Option<&String>| qualifier.map(|name| format!("{name}.")).unwrap_or_default();
                let spell = |known: &crate::scope::Name| prefix(qualifier.and(known.qualifier.as_ref())) + &known.name;
                let written = prefix(qualifier.map(|qualifier| &qualifier.value)) + &name.value;
                let fix = match name.quote_style {
                    Some('"') => "put a string in single quotes; double quotes are for names".to_owned(),
                    _ => did_you_mean(&written, scope.names.iter().map(spell).chain(scope.definitions.keys().cloned())),
                };
                Err(SqlError::new("unknown column", fix).about(written))
            }
        }
    }

    fn unary(&mut self, operator: &UnaryOperator, operand: &Expr) -> Bound {
        match (operator, operand) {
            (UnaryOperator::Minus, Expr::Value(value)) if matches!(value.value, Value::Number(..)) => {
                literal(&value.value, "-")
            }
            (UnaryOperator::Minus | UnaryOperator::Plus, _) => {
                let sign = Term::literal(if *operator == UnaryOperator::Minus { -1i16 } else { 1 }, ColumnType::Int16);
                let term = self.bind(operand)?;
                let zone = self.scope.zone;
                let Some(ty) = term.ty.clone() else { return Ok(term) };
                cast(operators::arithmetic(term, Operator::Multiply, sign, zone, &self.arrow)?, &ty, zone)
            }
            (UnaryOperator::Not, Expr::Identifier(_)) => operators::not(self.bind(operand)?),
            (UnaryOperator::Not, _) => self.bind(operand).and_then(|term| self.negate(term)),
            _ => Err(unknown_form()),
        }
    }

    fn binary(&mut self, left: &Expr, operator: &BinaryOperator, right: &Expr) -> Bound {
        let left = self.bind(left)?;
        let right = self.bind(right)?;
        let zone = self.scope.zone;
        let operator = match operator {
            BinaryOperator::And => return operators::logical(left, Operator::And, right),
            BinaryOperator::Or => return operators::logical(left, Operator::Or, right),
            BinaryOperator::StringConcat => return text::concat(self, vec![left, right]),
            BinaryOperator::NotEq => return self.negate(operators::compare(left, Operator::Eq, right, zone)?),
            BinaryOperator::Eq => return operators::compare(left, Operator::Eq, right, zone),
            BinaryOperator::Lt => return operators::compare(left, Operator::Lt, right, zone),
            BinaryOperator::LtEq => return operators::compare(left, Operator::LtEq, right, zone),
            BinaryOperator::Gt => return operators::compare(left, Operator::Gt, right, zone),
            BinaryOperator::GtEq => return operators::compare(left, Operator::GtEq, right, zone),
            BinaryOperator::Plus => Operator::Plus,
            BinaryOperator::Minus => Operator::Minus,
            BinaryOperator::Multiply => Operator::Multiply,
            BinaryOperator::Divide => Operator::Divide,
            BinaryOperator::Modulo => Operator::Modulo,
            _ => return Err(unknown_form()),
        };
        if operator == Operator::Divide && left.is(|ty| matches!(ty, ColumnType::Decimal { .. })) {
            let message = "this has four more digits after the point than in Flink CDC";
            self.warn(Warning::FlinkFunction, message, "ROUND it to the digits that you want");
        }
        operators::arithmetic(left, operator, right, zone, &self.arrow)
    }

    fn like(&mut self, text: &Expr, pattern: &Expr, escape: Option<&Value>) -> Bound {
        let text = self.bind(text)?;
        let pattern = self.bind(pattern)?;
        let escape = escape.map(|escape| escape.clone().into_string().and_then(|escape| escape.parse::<char>().ok()));
        let escape =
            escape.map(|escape| escape.ok_or_else(|| SqlError::new("ESCAPE takes one character:", "write ESCAPE '!'")));
        let is_regex =
            |pattern: &str| !pattern.contains('%') || pattern.contains(['*', '^', '$', '[', '|', '\\', '+', '?']);
        if escape.is_none() && pattern.constant_text().is_some_and(is_regex) {
            let fix = "write % for any text and _ for any character, or use REGEXP(text, pattern)";
            self.warn(
                Warning::FlinkLike,
                "LIKE matches the whole text here, and in Flink CDC seeks a regular expression",
                fix,
            );
        }
        operators::like(text, pattern, escape.transpose()?)
    }

    fn cast(&mut self, kind: &CastKind, operand: &Expr, to: &DataType) -> Bound {
        let term = self.bind(operand)?;
        let ty = parse_type(&to.to_string())?;
        let zone = self.scope.zone;
        let is_tiny = matches!(to, DataType::TinyInt(_));
        let convert = |term| cast(term, &ty, zone).and_then(|term| if is_tiny { number::tiny(term) } else { Ok(term) });
        let Some(from) = term.ty.clone().filter(|_| matches!(kind, CastKind::TryCast | CastKind::SafeCast)) else {
            return convert(term);
        };
        let column = pipeline_core::Column::new(0, "value", from, true);
        let scope = Scope::new(zone, &[column]);
        let strict = Binder::compile(&scope, &Syntax::column("value"), |mut value| {
            value.is_variant = term.is_variant;
            convert(value)
        })?;
        let arrow = scope.arrow();
        per_column(&[term], ty, move |arguments| {
            let rows = arrow_array::RecordBatch::try_new(arrow.clone(), vec![arguments.array(0).clone()]);
            let evaluated = rows.map_err(Into::into).and_then(|rows| strict.evaluate(&rows));
            evaluated.map(|evaluated| evaluated.values).map_err(|_| "it cannot be cast")
        })
    }

    fn case(&mut self, operand: Option<&Expr>, branches: &[CaseWhen], otherwise: Option<&Expr>) -> Bound {
        let zone = self.scope.zone;
        let mut conditions = self.bind_all(branches.iter().map(|branch| &branch.condition))?;
        if let Some(operand) = operand.map(|operand| self.bind(operand)).transpose()? {
            let equals = |value| operators::compare(operand.clone(), Operator::Eq, value, zone);
            conditions = conditions.into_iter().map(equals).collect::<Result<_, _>>()?;
        }
        let results = self.bind_all(branches.iter().map(|branch| &branch.result))?;
        operators::case(
            conditions,
            results,
            otherwise.map_or(Ok(Term::null()), |otherwise| self.bind(otherwise))?,
            zone,
        )
    }

    fn trim(&mut self, side: Option<TrimWhereField>, characters: Option<&Expr>, text: &Expr) -> Bound {
        if characters.is_some() || side.is_some_and(|side| side != TrimWhereField::Both) {
            let message = "Flink CDC trims white space at both ends whatever this says";
            self.warn(Warning::FlinkFunction, message, "write TRIM(text) for the same, or use LTRIM, RTRIM or BTRIM");
        }
        let name = match side {
            Some(TrimWhereField::Leading) => "LTRIM",
            Some(TrimWhereField::Trailing) => "RTRIM",
            Some(TrimWhereField::Both) | None => "BTRIM",
        };
        self.call(name, [text].into_iter().chain(characters))
    }

    fn subscripts(&mut self, root: &Expr, chain: &[AccessExpr]) -> Bound {
        let (mut term, chain) = match (root, chain) {
            (Expr::Identifier(table), [AccessExpr::Dot(Expr::Identifier(name)), rest @ ..]) => {
                (self.column(Some(table), name)?, rest)
            }
            _ => (self.bind(root)?, chain),
        };
        // Each nests the term once more, which the depth of the syntax tree does not show.
        if chain.len() > 32 {
            return Err(SqlError::new("there are over 32 subscripts in a row:", "use JSON_VALUE with a path"));
        }
        for access in chain {
            let AccessExpr::Subscript(Subscript::Index { index }) = access else { return Err(unknown_form()) };
            term = json::subscript(term, self.bind(index)?, self.scope.zone)?;
        }
        Ok(term)
    }

    fn call<'e>(&mut self, name: &str, arguments: impl IntoIterator<Item = &'e Expr>) -> Bound {
        let arguments = self.bind_all(arguments)?;
        functions::call(self, name, arguments)
    }

    fn function(&mut self, call: &Function) -> Bound {
        let name = call.name.to_string();
        functions::find(&name)?;
        let listed = match &call.args {
            _ if call.filter.is_some() || call.over.is_some() => return Err(unknown_form()),
            FunctionArguments::None => &[][..],
            FunctionArguments::List(list) if list.duplicate_treatment.is_none() && list.clauses.is_empty() => {
                &list.args
            }
            _ => return Err(unknown_form()),
        };
        let takes_unit = ["TIMESTAMPADD", "TIMESTAMPDIFF"].contains(&name.to_uppercase().as_str());
        let argument = |(index, argument): (usize, &FunctionArg)| match argument {
            FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Identifier(unit))) if takes_unit && index == 0 => {
                Ok(Term::text(&unit.value))
            }
            FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => self.bind(expr),
            _ => Err(unknown_form()),
        };
        let arguments = listed.iter().enumerate().map(argument).collect::<Result<_, _>>()?;
        functions::call(self, &name, arguments)
    }
}

fn unknown_form() -> SqlError {
    SqlError::new("this form of SQL is not supported:", "docs/expressions.md lists the operators and functions")
}

fn literal(value: &Value, sign: &str) -> Bound {
    match value {
        Value::Null => Ok(Term::null()),
        Value::Boolean(value) => Ok(Term::literal(*value, ColumnType::Boolean)),
        Value::SingleQuotedString(text) => Ok(Term::text(text)),
        Value::Number(digits, _) => {
            let text = format!("{sign}{digits}");
            let too_large = || SqlError::new("this number is too long:", "use up to 38 digits");
            if let Ok(number) = text.parse() {
                return Ok(Term::integer(number));
            }
            if text.contains(['e', 'E']) {
                let number = text.parse::<f64>().ok().filter(|number| number.is_finite()).ok_or_else(too_large)?;
                return Ok(Term::literal(number, ColumnType::Float64));
            }
            let scale = digits.split_once('.').map_or(0, |(_, fraction)| fraction.len());
            let scale = u8::try_from(scale).ok().filter(|scale| *scale <= 38).ok_or_else(too_large)?;
            let unscaled = parse_scaled(&text, scale).ok_or_else(too_large)?.unscaled;
            let precision = (unscaled.unsigned_abs().checked_ilog10().unwrap_or(0) as u8 + 1).max(scale);
            Ok(Term::literal(
                ScalarValue::Decimal128(Some(unscaled), precision, scale as i8),
                ColumnType::Decimal { precision, scale },
            ))
        }
        _ => Err(unknown_form()),
    }
}
