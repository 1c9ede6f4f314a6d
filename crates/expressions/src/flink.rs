//! An expression in Flink SQL, where that can be made to give the same value.
//!
//! Every operand is cast to the type that it has here, since Flink's own rules for types differ.

use pipeline_core::ColumnType::{self, Date, Decimal, Text, Timestamp, TimestampTz};
use sqlparser::ast::{
    BinaryOperator, CastKind, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, UnaryOperator, Value,
};

use crate::{Scope, SqlError, Syntax, Zone};

type Written = Result<String, SqlError>;

pub fn name(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

pub fn string(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub fn type_name(ty: &ColumnType) -> String {
    match ty {
        Timestamp | TimestampTz => format!("{ty}(6)"),
        ColumnType::Time => format!("{ty}(3)"),
        ColumnType::Array(element) => format!("ARRAY<{}>", type_name(element)),
        _ => ty.to_string(),
    }
}

pub fn cast(sql: &str, ty: &ColumnType) -> String {
    format!("CAST({sql} AS {})", type_name(ty))
}

fn refusal(expr: &Expr) -> SqlError {
    SqlError::new(
        "Flink SQL would not give the same value for the expression",
        "docs/scaling.md lists what is exported. Times with a zone need `pipeline.local-time-zone: UTC`",
    )
    .about(expr)
}

fn is_null(expr: &Expr) -> bool {
    matches!(expr, Expr::Value(value) if value.value == Value::Null)
}

/// Writes the expressions of one scope.
pub struct FlinkWriter<'a> {
    pub scope: &'a Scope,
    /// The SQL for each of its inputs.
    pub inputs: &'a [String],
}

impl FlinkWriter<'_> {
    pub fn write(&self, syntax: &Syntax, ty: &ColumnType) -> Written {
        self.write_as(&syntax.0, ty)
    }

    fn type_of(&self, expr: &Expr) -> Result<ColumnType, SqlError> {
        self.scope.compile(&Syntax(expr.clone())).map(|compiled| compiled.ty).map_err(|_| refusal(expr))
    }

    fn write_as(&self, expr: &Expr, to: &ColumnType) -> Written {
        if is_null(expr) {
            return Ok(cast("NULL", to));
        }
        let from = self.type_of(expr)?;
        let is_utc = self.scope.zone == Zone::UTC;
        let is_alike = match (&from, to) {
            _ if from == *to => return self.form(expr, to),
            (from, Text) => from.digits().is_some(),
            (Text, to) => to.is_number() || matches!(to, Date | Timestamp),
            (Date | Timestamp, Date | Timestamp) => true,
            (Date | Timestamp | TimestampTz, Date | Timestamp | TimestampTz) => is_utc,
            (from, to) => from.is_number() && to.is_number(),
        };
        if is_alike { Ok(cast(&self.form(expr, &from)?, to)) } else { Err(refusal(expr)) }
    }

    /// In the type that holds them all. A string takes the type of a time beside it.
    fn compared(&self, exprs: &[&Expr]) -> Result<Vec<String>, SqlError> {
        let types =
            exprs.iter().filter(|expr| !is_null(expr)).map(|expr| self.type_of(expr)).collect::<Result<Vec<_>, _>>()?;
        let mut others = types.iter().filter(|ty| **ty != Text).cloned();
        let first = others.next().unwrap_or(Text);
        let common = others.try_fold(first, |common, ty| common.widened(&ty)).ok_or_else(|| refusal(exprs[0]))?;
        let common = if common == Date && types.contains(&Text) { Timestamp } else { common };
        exprs.iter().map(|expr| self.write_as(expr, &common)).collect()
    }

    fn own(&self, expr: &Expr) -> Written {
        self.write_as(expr, &self.type_of(expr)?)
    }

    fn condition(&self, expr: &Expr) -> Written {
        self.write_as(expr, &ColumnType::Boolean)
    }

    /// `ty` is the expression's own.
    fn form(&self, expr: &Expr, ty: &ColumnType) -> Written {
        let not = |negated: bool| if negated { "NOT " } else { "" };
        Ok(match expr {
            Expr::Identifier(ident) if let Some(definition) = self.scope.definitions.get(&ident.value) => {
                let scope = &Scope { definitions: Default::default(), ..self.scope.clone() };
                FlinkWriter { scope, ..*self }.write(definition, ty)?
            }
            Expr::Identifier(_) | Expr::CompoundIdentifier(_) => {
                let input = self.scope.compile(&Syntax(expr.clone()))?.as_input();
                input.and_then(|index| self.inputs.get(index)).ok_or_else(|| refusal(expr))?.clone()
            }
            Expr::Nested(inner) => self.write_as(inner, ty)?,
            // Flink pads string constants of different lengths.
            Expr::Value(value) => match &value.value {
                Value::SingleQuotedString(text) => cast(&string(text), ty),
                Value::Number(digits, _) => cast(digits, ty),
                Value::Boolean(value) => value.to_string().to_uppercase(),
                _ => return Err(refusal(expr)),
            },
            Expr::TypedString(typed) if matches!(ty, Date | Timestamp) => {
                self.write_as(&Expr::Value(typed.value.clone()), ty)?
            }
            Expr::UnaryOp { op: UnaryOperator::Not, expr } => format!("(NOT {})", self.condition(expr)?),
            Expr::UnaryOp { op, expr } => format!("({op}{})", self.write_as(expr, ty)?),
            Expr::BinaryOp { left, op, right } => self.binary(expr, (left, op, right), ty)?,
            Expr::Cast { kind: CastKind::Cast, expr, .. } => self.write_as(expr, ty)?,
            Expr::Case { operand, conditions, else_result, .. } => {
                let arm = |arm: &sqlparser::ast::CaseWhen| {
                    let condition = match operand {
                        Some(operand) => self.compared(&[operand, &arm.condition])?.join(" = "),
                        None => self.condition(&arm.condition)?,
                    };
                    Ok(format!("WHEN {condition} THEN {} ", self.write_as(&arm.result, ty)?))
                };
                let otherwise = else_result.as_ref().map_or(Ok(cast("NULL", ty)), |expr| self.write_as(expr, ty))?;
                format!("CASE {}ELSE {otherwise} END", conditions.iter().map(arm).collect::<Written>()?)
            }
            Expr::IsNull(inner) => format!("({} IS NULL)", self.own(inner)?),
            Expr::IsNotNull(inner) => format!("({} IS NOT NULL)", self.own(inner)?),
            Expr::IsTrue(inner) => format!("({} IS TRUE)", self.condition(inner)?),
            Expr::IsNotTrue(inner) => format!("({} IS NOT TRUE)", self.condition(inner)?),
            Expr::IsFalse(inner) => format!("({} IS FALSE)", self.condition(inner)?),
            Expr::IsNotFalse(inner) => format!("({} IS NOT FALSE)", self.condition(inner)?),
            Expr::IsDistinctFrom(a, b) => format!("({})", self.compared(&[a, b])?.join(" IS DISTINCT FROM ")),
            Expr::IsNotDistinctFrom(a, b) => format!("({})", self.compared(&[a, b])?.join(" IS NOT DISTINCT FROM ")),
            Expr::InList { expr, list, negated } => {
                let all = self.compared(&[&**expr].into_iter().chain(list).collect::<Vec<_>>())?;
                format!("({} {}IN ({}))", all[0], not(*negated), all[1..].join(", "))
            }
            Expr::Between { expr, negated, low, high } => {
                let all = self.compared(&[expr, low, high])?;
                format!("({} {}BETWEEN {} AND {})", all[0], not(*negated), all[1], all[2])
            }
            // Flink's versions disagree on the backslash.
            Expr::Like { negated, expr, pattern, escape_char: None, any: false }
                if let Expr::Value(value) = &**pattern
                    && let Value::SingleQuotedString(pattern) = &value.value
                    && !pattern.contains('\\') =>
            {
                format!("({} {}LIKE {})", self.write_as(expr, &Text)?, not(*negated), string(pattern))
            }
            Expr::Substring { expr: text, substring_from, substring_for, .. } => {
                let bounds = substring_from
                    .iter()
                    .chain(substring_for)
                    .map(|bound| bound.to_string().parse::<u16>().ok().filter(|n| *n > 0));
                let bounds: Vec<u16> = bounds.collect::<Option<_>>().ok_or_else(|| refusal(expr))?;
                format!(
                    "SUBSTRING({}{})",
                    self.write_as(text, &Text)?,
                    bounds.iter().map(|bound| format!(", {bound}")).collect::<String>()
                )
            }
            Expr::Ceil { expr, .. } => cast(&format!("CEIL({})", self.own(expr)?), ty),
            Expr::Floor { expr, .. } => cast(&format!("FLOOR({})", self.own(expr)?), ty),
            Expr::Function(call) => self.call(call, ty)?.ok_or_else(|| refusal(expr))?,
            _ => return Err(refusal(expr)),
        })
    }

    fn binary(
        &self,
        whole: &Expr,
        (left, operator, right): (&Expr, &BinaryOperator, &Expr),
        ty: &ColumnType,
    ) -> Written {
        use BinaryOperator::{And, Divide, Minus, Modulo, Multiply, Or, Plus, StringConcat};
        let sides = match (operator, ty) {
            // Flink rounds a quotient elsewhere, and gives up digits after the point to keep those before it.
            (Divide | Modulo, Decimal { .. }) | (Plus | Minus | Multiply, Decimal { precision: 38, scale: 7.. }) => {
                return Err(refusal(whole));
            }
            (Plus | Minus | Multiply, Decimal { .. }) => vec![self.own(left)?, self.own(right)?],
            (Modulo, _) if ty.is_float() => return Err(refusal(whole)),
            (Plus | Minus | Multiply | Divide | Modulo | And | Or | StringConcat, _) => {
                vec![self.write_as(left, ty)?, self.write_as(right, ty)?]
            }
            _ => self.compared(&[left, right])?,
        };
        let sql = sides.join(&format!(" {operator} "));
        Ok(if ty.is_number() { cast(&sql, ty) } else { format!("({sql})") })
    }

    /// `None` for a function that Flink lacks, or gives another meaning.
    fn call(&self, call: &Function, ty: &ColumnType) -> Result<Option<String>, SqlError> {
        let FunctionArguments::List(list) = &call.args else { return Ok(None) };
        let plain = |argument| {
            if let &FunctionArg::Unnamed(FunctionArgExpr::Expr(ref expr)) = argument { Some(expr) } else { None }
        };
        let (function, arguments): (_, Vec<&Expr>) =
            (call.name.to_string().to_uppercase(), list.args.iter().filter_map(plain).collect());
        let all_as = |ty| {
            arguments
                .iter()
                .map(|argument| self.write_as(argument, ty))
                .collect::<Result<Vec<_>, _>>()
                .map(|all| all.join(", "))
        };
        let digits =
            |expr: Option<&&Expr>, default: u8| expr.map_or(Some(default), |expr| expr.to_string().parse().ok());
        Ok(Some(match (function.as_str(), &arguments[..]) {
            ("UPPER" | "LOWER" | "CONCAT" | "REPLACE" | "CHAR_LENGTH", _) => format!("{function}({})", all_as(&Text)?),
            ("MD5" | "SHA256", [text]) if self.type_of(text)? == Text => format!("{function}({})", all_as(&Text)?),
            ("COALESCE" | "IFNULL", _) => format!("COALESCE({})", all_as(ty)?),
            ("CEILING", [number]) => cast(&format!("CEIL({})", self.own(number)?), ty),
            ("ABS", _) => format!("ABS({})", all_as(ty)?),
            ("IF", [condition, value, otherwise]) => {
                format!(
                    "CASE WHEN {} THEN {} ELSE {} END",
                    self.condition(condition)?,
                    self.write_as(value, ty)?,
                    self.write_as(otherwise, ty)?
                )
            }
            ("NULLIF", [value, other]) => {
                format!(
                    "CASE WHEN {} THEN {} ELSE {} END",
                    self.compared(&[value, other])?.join(" = "),
                    cast("NULL", ty),
                    self.write_as(value, ty)?
                )
            }
            ("ROUND", [number, rest @ ..])
                if !ty.is_float()
                    && let Some(digits) = digits(rest.first(), 0) =>
            {
                cast(&format!("ROUND({}, {digits})", self.own(number)?), ty)
            }
            ("TO_TIMESTAMP_LTZ", [number, rest @ ..])
                if self.type_of(number)?.is_integer()
                    && let Some(digits @ (0 | 3)) = digits(rest.first(), 3) =>
            {
                cast(&format!("TO_TIMESTAMP_LTZ({}, {digits})", self.write_as(number, &ColumnType::Int64)?), ty)
            }
            ("DATE_FORMAT", [time, pattern]) => {
                format!("DATE_FORMAT({}, {})", self.write_as(time, &Timestamp)?, self.write_as(pattern, &Text)?)
            }
            _ => return Ok(None),
        }))
    }
}
