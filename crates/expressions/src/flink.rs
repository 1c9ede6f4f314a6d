//! Writes an expression in Flink SQL, or refuses it if Flink cannot be made to give the same value.
//!
//! Every operand is cast to the type that it has here, since Flink's own rules for types differ.

use pipeline_core::ColumnType::{self, Date, Decimal, Text, Timestamp, TimestampTz};
use sqlparser::ast::{
    BinaryOperator, CaseWhen, CastKind, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, UnaryOperator,
    Value,
};

use crate::compile::Scope;
use crate::error::SqlError;
use crate::syntax::Syntax;
use crate::time::Zone;

type SqlResult = Result<String, SqlError>;

/// Quotes a name.
pub fn name(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// Quotes a string.
pub fn string(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub fn type_name(ty: &ColumnType) -> String {
    match ty {
        Timestamp | TimestampTz => format!("{ty}(6)"),
        ColumnType::Time => format!("{ty}(3)"),
        ColumnType::Array(element) => format!("ARRAY<{}>", type_name(element)),
        ColumnType::Map { key, value } => format!("MAP<{}, {}>", type_name(key), type_name(value)),
        ColumnType::Row(fields) => {
            let fields = fields.iter().map(|field| format!("{} {}", name(&field.name), type_name(&field.ty)));
            format!("ROW<{}>", Vec::from_iter(fields).join(", "))
        }
        _ => ty.to_string(),
    }
}

pub fn cast(sql: &str, ty: &ColumnType) -> String {
    format!("CAST({sql} AS {})", type_name(ty))
}

fn refusal(expr: &Expr) -> SqlError {
    let message = "Flink SQL would not give the same value for the expression";
    let fix =
        "docs/reference/exports.md lists what is exported. Times with a zone need `pipeline.local-time-zone: UTC`";
    SqlError::new(message, fix).about(expr)
}

fn is_null(expr: &Expr) -> bool {
    matches!(expr, Expr::Value(value) if value.value == Value::Null)
}

/// Returns the value of a constant that is written as plain digits.
fn whole_number<T: std::str::FromStr>(expr: &Expr) -> Option<T> {
    expr.to_string().parse().ok()
}

/// Writes the expressions of one scope.
pub struct FlinkWriter<'a> {
    pub scope: &'a Scope,
    /// The SQL for each of the scope's inputs.
    pub inputs: &'a [String],
}

impl FlinkWriter<'_> {
    /// Writes the expression as a value of `ty`.
    pub fn write(&self, syntax: &Syntax, ty: &ColumnType) -> SqlResult {
        self.write_as(&syntax.0, ty)
    }

    fn type_of(&self, expr: &Expr) -> Result<ColumnType, SqlError> {
        let compiled = self.scope.compile(&Syntax::plain(expr.clone())).map_err(|_| refusal(expr))?;
        Ok(compiled.ty)
    }

    fn write_as(&self, expr: &Expr, to: &ColumnType) -> SqlResult {
        if is_null(expr) {
            return Ok(cast("NULL", to));
        }
        let from = self.type_of(expr)?;
        if from == *to {
            return self.write_form(expr, to);
        }

        let flink_casts_alike = match (&from, to) {
            (from, Text) => from.digits().is_some(),
            (Text, to) => to.is_number() || matches!(to, Date | Timestamp),
            (Date | Timestamp, Date | Timestamp) => true,
            (Date | Timestamp | TimestampTz, Date | Timestamp | TimestampTz) => self.scope.zone == Zone::UTC,
            (from, to) => from.is_number() && to.is_number(),
        };
        if flink_casts_alike { Ok(cast(&self.write_form(expr, &from)?, to)) } else { Err(refusal(expr)) }
    }

    /// Writes the expressions in the type that holds them all. A string takes the type of a time beside it.
    fn write_comparable(&self, exprs: &[&Expr]) -> Result<Vec<String>, SqlError> {
        let mut types = Vec::new();
        for expr in exprs.iter().filter(|expr| !is_null(expr)) {
            types.push(self.type_of(expr)?);
        }

        let mut not_text = types.iter().filter(|ty| **ty != Text).cloned();
        let first = not_text.next().unwrap_or(Text);
        let common = not_text
            .try_fold(first, |common, ty| crate::operand_type(&common, &ty))
            .ok_or_else(|| refusal(exprs[0]))?;
        let common = if common == Date && types.contains(&Text) { Timestamp } else { common };
        exprs.iter().map(|expr| self.write_as(expr, &common)).collect()
    }

    /// Writes the expression in its own type.
    fn write_uncast(&self, expr: &Expr) -> SqlResult {
        self.write_as(expr, &self.type_of(expr)?)
    }

    fn write_condition(&self, expr: &Expr) -> SqlResult {
        self.write_as(expr, &ColumnType::Boolean)
    }

    /// Writes an expression whose own type is `ty`.
    fn write_form(&self, expr: &Expr, ty: &ColumnType) -> SqlResult {
        Ok(match expr {
            Expr::Identifier(ident) if let Some(definition) = self.scope.definitions.get(&ident.value) => {
                let scope = &Scope { definitions: Default::default(), ..self.scope.clone() };
                FlinkWriter { scope, ..*self }.write(definition, ty)?
            }
            Expr::Identifier(_) | Expr::CompoundIdentifier(_) => {
                let input = self.scope.compile(&Syntax::plain(expr.clone()))?.as_input();
                input.and_then(|index| self.inputs.get(index)).ok_or_else(|| refusal(expr))?.clone()
            }
            Expr::Nested(inner) => self.write_as(inner, ty)?,
            Expr::Value(value) => match &value.value {
                // Without the cast, Flink pads string constants of different lengths.
                Value::SingleQuotedString(text) => cast(&string(text), ty),
                Value::Number(digits, _) => cast(digits, ty),
                Value::Boolean(value) => value.to_string().to_uppercase(),
                _ => return Err(refusal(expr)),
            },
            Expr::TypedString(typed) if matches!(ty, Date | Timestamp) => {
                self.write_as(&Expr::Value(typed.value.clone()), ty)?
            }
            Expr::UnaryOp { op: UnaryOperator::Not, expr } => format!("(NOT {})", self.write_condition(expr)?),
            Expr::UnaryOp { op, expr } => format!("({op}{})", self.write_as(expr, ty)?),
            Expr::BinaryOp { left, op, right } if flink_computes_alike(op, ty) => {
                self.write_binary(left, op, right, ty)?
            }
            Expr::Cast { kind: CastKind::Cast, expr, .. } => self.write_as(expr, ty)?,
            Expr::Case { operand, conditions, else_result, .. } => {
                self.write_case(operand.as_deref(), conditions, else_result.as_deref(), ty)?
            }
            Expr::Substring { expr: text, substring_from, substring_for, .. } => {
                // Only positive constants are sure to mean the same in Flink.
                let mut bounds = String::new();
                for bound in substring_from.iter().chain(substring_for) {
                    let Some(bound @ 1..) = whole_number::<u16>(bound) else { return Err(refusal(expr)) };
                    bounds += &format!(", {bound}");
                }
                format!("SUBSTRING({}{bounds})", self.write_as(text, &Text)?)
            }
            Expr::Ceil { expr, .. } if ty.is_number() => cast(&format!("CEIL({})", self.write_uncast(expr)?), ty),
            Expr::Floor { expr, .. } if ty.is_number() => cast(&format!("FLOOR({})", self.write_uncast(expr)?), ty),
            Expr::Function(call) => self.write_call(call, ty)?.ok_or_else(|| refusal(expr))?,
            _ => self.write_predicate(expr)?,
        })
    }

    fn write_predicate(&self, expr: &Expr) -> SqlResult {
        let not = |negated: bool| if negated { "NOT " } else { "" };
        Ok(match expr {
            Expr::IsNull(inner) => format!("({} IS NULL)", self.write_uncast(inner)?),
            Expr::IsNotNull(inner) => format!("({} IS NOT NULL)", self.write_uncast(inner)?),
            Expr::IsTrue(inner) => format!("({} IS TRUE)", self.write_condition(inner)?),
            Expr::IsNotTrue(inner) => format!("({} IS NOT TRUE)", self.write_condition(inner)?),
            Expr::IsFalse(inner) => format!("({} IS FALSE)", self.write_condition(inner)?),
            Expr::IsNotFalse(inner) => format!("({} IS NOT FALSE)", self.write_condition(inner)?),
            Expr::IsDistinctFrom(a, b) => format!("({})", self.write_comparable(&[a, b])?.join(" IS DISTINCT FROM ")),
            Expr::IsNotDistinctFrom(a, b) => {
                format!("({})", self.write_comparable(&[a, b])?.join(" IS NOT DISTINCT FROM "))
            }
            Expr::InList { expr, list, negated } => {
                let all = self.write_comparable(&[&**expr].into_iter().chain(list).collect::<Vec<_>>())?;
                format!("({} {}IN ({}))", all[0], not(*negated), all[1..].join(", "))
            }
            Expr::Between { expr, negated, low, high } => {
                let all = self.write_comparable(&[expr, low, high])?;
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
            _ => return Err(refusal(expr)),
        })
    }

    fn write_binary(&self, left: &Expr, operator: &BinaryOperator, right: &Expr, ty: &ColumnType) -> SqlResult {
        use BinaryOperator::{And, Divide, Minus, Modulo, Multiply, Or, Plus, StringConcat};
        let sides = match (operator, ty) {
            (Plus | Minus | Multiply, Decimal { .. }) => vec![self.write_uncast(left)?, self.write_uncast(right)?],
            (Plus | Minus | Multiply | Divide | Modulo | And | Or | StringConcat, _) => {
                vec![self.write_as(left, ty)?, self.write_as(right, ty)?]
            }
            _ => self.write_comparable(&[left, right])?,
        };
        let sql = sides.join(&format!(" {operator} "));
        Ok(if ty.is_number() { cast(&sql, ty) } else { format!("({sql})") })
    }

    fn write_case(
        &self,
        operand: Option<&Expr>,
        branches: &[CaseWhen],
        otherwise: Option<&Expr>,
        ty: &ColumnType,
    ) -> SqlResult {
        let otherwise = match otherwise {
            Some(otherwise) => self.write_as(otherwise, ty)?,
            None => cast("NULL", ty),
        };
        let mut sql = "CASE".to_owned();
        for branch in branches {
            let condition = match operand {
                Some(operand) => self.write_comparable(&[operand, &branch.condition])?.join(" = "),
                None => self.write_condition(&branch.condition)?,
            };
            sql += &format!(" WHEN {condition} THEN {}", self.write_as(&branch.result, ty)?);
        }
        Ok(format!("{sql} ELSE {otherwise} END"))
    }

    fn write_arguments(&self, arguments: &[&Expr], ty: &ColumnType) -> SqlResult {
        let written: Vec<String> =
            arguments.iter().map(|argument| self.write_as(argument, ty)).collect::<Result<_, _>>()?;
        Ok(written.join(", "))
    }

    /// Returns `None` for a function that Flink lacks, or gives another meaning.
    fn write_call(&self, call: &Function, ty: &ColumnType) -> Result<Option<String>, SqlError> {
        let FunctionArguments::List(list) = &call.args else { return Ok(None) };
        let function = call.name.to_string().to_uppercase();
        let mut arguments = Vec::new();
        for argument in &list.args {
            if let FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) = argument {
                arguments.push(expr);
            }
        }
        let all_as = |ty| self.write_arguments(&arguments, ty);
        let digits_or = |default: u8| arguments.get(1).map_or(Some(default), |digits| whole_number(digits));

        Ok(Some(match (function.as_str(), &arguments[..]) {
            ("UPPER" | "LOWER" | "CONCAT" | "REPLACE" | "CHAR_LENGTH", _) => format!("{function}({})", all_as(&Text)?),
            ("MD5" | "SHA256", [text]) if self.type_of(text)? == Text => format!("{function}({})", all_as(&Text)?),
            ("COALESCE" | "IFNULL", _) => format!("COALESCE({})", all_as(ty)?),
            ("CEILING", [number]) => cast(&format!("CEIL({})", self.write_uncast(number)?), ty),
            ("ABS", _) => format!("ABS({})", all_as(ty)?),
            ("IF", [condition, value, otherwise]) => {
                let condition = self.write_condition(condition)?;
                let value = self.write_as(value, ty)?;
                format!("CASE WHEN {condition} THEN {value} ELSE {} END", self.write_as(otherwise, ty)?)
            }
            ("NULLIF", [value, other]) => {
                let is_equal = self.write_comparable(&[value, other])?.join(" = ");
                format!("CASE WHEN {is_equal} THEN {} ELSE {} END", cast("NULL", ty), self.write_as(value, ty)?)
            }
            ("ROUND", [number, ..])
                if !ty.is_float()
                    && let Some(digits) = digits_or(0) =>
            {
                cast(&format!("ROUND({}, {digits})", self.write_uncast(number)?), ty)
            }
            ("TO_TIMESTAMP_LTZ", [number, ..])
                if self.type_of(number)?.is_integer()
                    && let Some(digits @ (0 | 3)) = digits_or(3) =>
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

/// Tells whether Flink gives the same value for an operator whose result has the type `ty`.
fn flink_computes_alike(operator: &BinaryOperator, ty: &ColumnType) -> bool {
    use BinaryOperator::{Divide, Minus, Modulo, Multiply, Plus};
    match (operator, ty) {
        // Flink rounds a quotient at another digit.
        (Divide | Modulo, Decimal { .. }) => false,
        // Flink gives up digits after the point to keep those before it.
        (Plus | Minus | Multiply, Decimal { precision: 38, scale: 7.. }) => false,
        (Modulo, _) => !ty.is_float(),
        _ => true,
    }
}
