//! The canonical text of expressions.

use sqlparser::ast::{
    AccessExpr, BinaryOperator, CaseWhen, CastKind, CeilFloorKind, DataType, DateTimeField, DuplicateTreatment, Expr,
    Function, FunctionArg, FunctionArgExpr, FunctionArgumentClause, FunctionArguments, NullTreatment, OrderByExpr,
    Subscript, TrimWhereField, TypedString, UnaryOperator,
};

use super::time_unit::{interval_parts, unit_text};
use super::token::{name_text, object_name_text, quoted, value_text};
use super::type_name::type_text;

pub fn expression_text(expr: &Expr) -> String {
    let text = expression_text;
    match expr {
        Expr::Identifier(name) => quoted(&name.value, '`'),
        // The parts of a qualified name keep the quotes that they were written with.
        Expr::CompoundIdentifier(names) => names.iter().map(name_text).collect::<Vec<_>>().join("."),
        Expr::CompoundFieldAccess { root, access_chain } => {
            text(root) + &access_chain.iter().map(access_text).collect::<String>()
        }
        Expr::Array(array) => format!("ARRAY[{}]", comma_separated(&array.elem, text)),
        Expr::Value(value) => value_text(&value.value),
        Expr::TypedString(typed) => typed_string_text(typed),
        Expr::Nested(inner) => format!("({})", text(inner)),

        Expr::UnaryOp { op: UnaryOperator::Not, expr } => format!("NOT {}", text(expr)),
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => format!("-{}", text(expr)),
        Expr::UnaryOp { op: UnaryOperator::Plus, expr } => format!("+{}", text(expr)),
        Expr::BinaryOp { left, op, right } if let Some(operator) = operator_text(op) => {
            format!("{} {operator} {}", text(left), text(right))
        }

        Expr::Cast { kind, expr, data_type, format: None, array: false } => cast_text(kind, expr, data_type),
        Expr::Case { operand, conditions, else_result, .. } => {
            case_text(operand.as_deref(), conditions, else_result.as_deref())
        }
        Expr::Function(call) => call_text(call).unwrap_or_else(|| call.to_string()),
        Expr::Ceil { expr, field: CeilFloorKind::DateTimeField(DateTimeField::NoDateTime) } => {
            format!("CEIL({})", text(expr))
        }
        Expr::Floor { expr, field: CeilFloorKind::DateTimeField(DateTimeField::NoDateTime) } => {
            format!("FLOOR({})", text(expr))
        }
        Expr::Ceil { expr, field: CeilFloorKind::DateTimeField(unit) } => {
            format!("CEIL({} TO {})", text(expr), unit_text(unit))
        }
        Expr::Floor { expr, field: CeilFloorKind::DateTimeField(unit) } => {
            format!("FLOOR({} TO {})", text(expr), unit_text(unit))
        }
        Expr::Extract { field, expr, .. } => format!("EXTRACT({} FROM {})", unit_text(field), text(expr)),
        Expr::Position { expr, r#in } => format!("POSITION({} IN {})", text(expr), text(r#in)),
        Expr::Interval(interval) if let Some((count, unit)) = interval_parts(interval) => {
            format!("INTERVAL '{count}' {unit}")
        }
        Expr::Substring { expr, substring_from, substring_for, special: has_commas, shorthand } => {
            let name = if *shorthand { "SUBSTR" } else { "SUBSTRING" };
            let start = clause(if *has_commas { ", " } else { " FROM " }, substring_from.as_deref());
            let length = clause(if *has_commas { ", " } else { " FOR " }, substring_for.as_deref());
            format!("{name}({}{start}{length})", text(expr))
        }
        Expr::Trim { trim_where, trim_what, expr, trim_characters: None } => {
            trim_text(*trim_where, trim_what.as_deref(), expr)
        }
        _ => predicate_text(expr),
    }
}

fn predicate_text(expr: &Expr) -> String {
    let text = expression_text;
    let not = |negated: &bool| if *negated { "NOT " } else { "" };
    match expr {
        Expr::IsNull(inner) => text(inner) + " IS NULL",
        Expr::IsNotNull(inner) => text(inner) + " IS NOT NULL",
        Expr::IsTrue(inner) => text(inner) + " IS TRUE",
        Expr::IsNotTrue(inner) => text(inner) + " IS NOT TRUE",
        Expr::IsFalse(inner) => text(inner) + " IS FALSE",
        Expr::IsNotFalse(inner) => text(inner) + " IS NOT FALSE",
        Expr::IsUnknown(inner) => text(inner) + " IS UNKNOWN",
        Expr::IsNotUnknown(inner) => text(inner) + " IS NOT UNKNOWN",
        Expr::IsDistinctFrom(left, right) => format!("{} IS DISTINCT FROM {}", text(left), text(right)),
        Expr::IsNotDistinctFrom(left, right) => format!("{} IS NOT DISTINCT FROM {}", text(left), text(right)),
        Expr::InList { expr, list, negated } => {
            format!("{} {}IN ({})", text(expr), not(negated), comma_separated(list, text))
        }
        Expr::Between { expr, negated, low, high } => {
            format!("{} {}BETWEEN {} AND {}", text(expr), not(negated), text(low), text(high))
        }
        Expr::Like { negated, any: false, expr, pattern, escape_char } => {
            let like = format!("{} {}LIKE {}", text(expr), not(negated), text(pattern));
            match escape_char {
                Some(escape) => format!("{like} ESCAPE {}", value_text(&escape.value)),
                None => like,
            }
        }
        refused => refused.to_string(),
    }
}

fn comma_separated<T>(items: &[T], text: impl Fn(&T) -> String) -> String {
    items.iter().map(text).collect::<Vec<_>>().join(", ")
}

/// Writes an optional part of an expression after `lead`, or nothing if the part is absent.
fn clause(lead: &str, expr: Option<&Expr>) -> String {
    expr.map(|expr| format!("{lead}{}", expression_text(expr))).unwrap_or_default()
}

fn operator_text(operator: &BinaryOperator) -> Option<&'static str> {
    Some(match operator {
        BinaryOperator::And => "AND",
        BinaryOperator::Or => "OR",
        BinaryOperator::Eq => "=",
        BinaryOperator::NotEq => "<>",
        BinaryOperator::Lt => "<",
        BinaryOperator::LtEq => "<=",
        BinaryOperator::Gt => ">",
        BinaryOperator::GtEq => ">=",
        BinaryOperator::Plus => "+",
        BinaryOperator::Minus => "-",
        BinaryOperator::Multiply => "*",
        BinaryOperator::Divide => "/",
        BinaryOperator::Modulo => "%",
        BinaryOperator::StringConcat => "||",
        _ => return None,
    })
}

fn access_text(access: &AccessExpr) -> String {
    match access {
        AccessExpr::Dot(name) => format!(".{}", expression_text(name)),
        AccessExpr::Subscript(Subscript::Index { index }) => format!("[{}]", expression_text(index)),
        refused => refused.to_string(),
    }
}

fn typed_string_text(typed: &TypedString) -> String {
    let value = value_text(&typed.value.value);
    match &typed.data_type {
        DataType::Date if typed.uses_odbc_syntax => format!("{{d {value}}}"),
        DataType::Time(..) if typed.uses_odbc_syntax => format!("{{t {value}}}"),
        DataType::Timestamp(..) if typed.uses_odbc_syntax => format!("{{ts {value}}}"),
        ty => format!("{} {value}", type_text(ty)),
    }
}

fn cast_text(kind: &CastKind, operand: &Expr, to: &DataType) -> String {
    let operand = expression_text(operand);
    let to = type_text(to);
    match kind {
        CastKind::Cast => format!("CAST({operand} AS {to})"),
        CastKind::TryCast => format!("TRY_CAST({operand} AS {to})"),
        CastKind::SafeCast => format!("SAFE_CAST({operand} AS {to})"),
        CastKind::DoubleColon => format!("{operand}::{to}"),
    }
}

fn case_text(operand: Option<&Expr>, branches: &[CaseWhen], otherwise: Option<&Expr>) -> String {
    let mut text = format!("CASE{}", clause(" ", operand));
    for branch in branches {
        text += &format!(" WHEN {} THEN {}", expression_text(&branch.condition), expression_text(&branch.result));
    }
    text + &clause(" ELSE ", otherwise) + " END"
}

fn trim_text(side: Option<TrimWhereField>, characters: Option<&Expr>, operand: &Expr) -> String {
    let side = match side {
        None => "",
        Some(TrimWhereField::Both) => "BOTH ",
        Some(TrimWhereField::Leading) => "LEADING ",
        Some(TrimWhereField::Trailing) => "TRAILING ",
    };
    let operand = expression_text(operand);
    match characters {
        Some(characters) => format!("TRIM({side}{} FROM {operand})", expression_text(characters)),
        None => format!("TRIM({side}{operand})"),
    }
}

/// Returns the name of the function that is called, in upper case.
pub fn function_name(call: &Function) -> String {
    object_name_text(&call.name).to_uppercase()
}

/// Writes the call of a scalar function or an aggregate. Returns `None` for a form that neither may have.
fn call_text(call: &Function) -> Option<String> {
    if call.over.is_some() {
        return None;
    }

    let mut text = function_name(call);
    match &call.args {
        FunctionArguments::None => {}
        FunctionArguments::List(list) => {
            let order = match &list.clauses[..] {
                [] => String::new(),
                [FunctionArgumentClause::OrderBy(order)] => {
                    format!(" ORDER BY {}", comma_separated(order, ordering_text))
                }
                _ => return None,
            };
            let quantifier = match list.duplicate_treatment {
                None => "",
                Some(DuplicateTreatment::Distinct) => "DISTINCT ",
                Some(DuplicateTreatment::All) => "ALL ",
            };
            text += &format!("({quantifier}{}{order})", comma_separated(&list.args, argument_text));
        }
        _ => return None,
    }

    if !call.within_group.is_empty() {
        text += &format!(" WITHIN GROUP (ORDER BY {})", comma_separated(&call.within_group, ordering_text));
    }
    if let Some(filter) = &call.filter {
        text += &format!(" FILTER (WHERE {})", expression_text(filter));
    }
    text += match call.null_treatment {
        None => "",
        Some(NullTreatment::IgnoreNulls) => " IGNORE NULLS",
        Some(NullTreatment::RespectNulls) => " RESPECT NULLS",
    };
    Some(if call.uses_odbc_syntax { format!("{{fn {text}}}") } else { text })
}

fn argument_text(argument: &FunctionArg) -> String {
    match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => expression_text(expr),
        FunctionArg::Unnamed(FunctionArgExpr::Wildcard) => "*".to_owned(),
        refused => refused.to_string(),
    }
}

fn ordering_text(ordering: &OrderByExpr) -> String {
    let direction = match ordering.options.asc {
        None => "",
        Some(true) => " ASC",
        Some(false) => " DESC",
    };
    let nulls = match ordering.options.nulls_first {
        None => "",
        Some(true) => " NULLS FIRST",
        Some(false) => " NULLS LAST",
    };
    format!("{}{direction}{nulls}", expression_text(&ordering.expr))
}
