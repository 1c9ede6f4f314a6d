//! Parsed expressions, and what can be told of them without a table.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::ControlFlow;

use sqlparser::ast::{
    self, BinaryOperator, DuplicateTreatment, Expr, FunctionArg, FunctionArgExpr, FunctionArgumentClause,
    FunctionArguments,
};

use super::canonical;
use crate::user::Functions;

/// A parsed expression. Its `Display` is for messages only: anything that is stored uses [`Self::canonical`].
#[derive(Debug, Clone)]
pub struct Syntax(pub(crate) Expr, pub(crate) Functions);

/// An item of a select list.
#[derive(Debug, Clone)]
pub enum Item {
    /// `*`, or `* EXCEPT (a, b)`.
    All { except: Vec<String> },
    /// The name of a result column, and the expression that computes it.
    Named(String, Box<Syntax>),
}

impl Item {
    /// The select list of a rule that has none.
    pub const EVERY_COLUMN: &[Self] = &[Self::All { except: Vec::new() }];
}

/// A term of an ORDER BY.
#[derive(Debug, Clone)]
pub struct OrderTerm {
    pub value: Syntax,
    pub is_descending: bool,
    pub has_nulls_first: bool,
}

/// A call such as `SUM(amount) FILTER (WHERE paid)`.
#[derive(Debug, Clone)]
pub struct Aggregate {
    /// The function's name, in upper case.
    pub function: String,
    /// The argument is `None` for `*`.
    pub argument: Option<Syntax>,
    pub second_argument: Option<Syntax>,
    /// The terms of its ORDER BY, each with whether it is descending.
    pub order: Vec<(Syntax, bool)>,
    pub is_distinct: bool,
    pub filter: Option<Syntax>,
}

impl Syntax {
    /// An expression that calls none of the file's functions.
    pub(crate) fn plain(expr: Expr) -> Self {
        Self(expr, Functions::default())
    }

    pub(super) fn part(&self, expr: &Expr) -> Self {
        Self(expr.clone(), self.1.clone())
    }

    pub fn column(name: &str) -> Self {
        Self::plain(Expr::Identifier(ast::Ident::with_quote('`', name)))
    }

    /// The constant NULL.
    pub fn null() -> Self {
        Self::plain(Expr::value(ast::Value::Null))
    }

    /// The constant TRUE.
    pub fn truth() -> Self {
        Self::plain(Expr::value(ast::Value::Boolean(true)))
    }

    pub fn text(text: &str) -> Self {
        Self::plain(Expr::value(ast::Value::SingleQuotedString(text.to_owned())))
    }

    pub fn is_not_null(&self) -> Self {
        self.part(&Expr::IsNotNull(Box::new(Expr::Nested(Box::new(self.0.clone())))))
    }

    /// Builds `IF(condition, self, NULL)`.
    pub fn only_if(self, condition: Self) -> Self {
        Self::call("IF", vec![condition, self, Self::null()])
    }

    /// Builds a ROW of these values, whose fields are named by their numbers.
    pub fn row(values: Vec<Self>) -> Self {
        let named = values.into_iter().enumerate().flat_map(|(index, value)| [Self::text(&format!("f{index}")), value]);
        Self::call("NAMED_STRUCT", named.collect())
    }

    fn call(name: &str, arguments: Vec<Self>) -> Self {
        let functions = arguments.iter().map(|argument| &argument.1).find(|functions| !functions.is_empty());
        let functions = functions.cloned().unwrap_or_default();
        let args = arguments.into_iter().map(|syntax| FunctionArg::Unnamed(FunctionArgExpr::Expr(syntax.0))).collect();
        let list = ast::FunctionArgumentList { duplicate_treatment: None, args, clauses: Vec::new() };
        let call = ast::Function {
            name: ast::Ident::new(name).into(),
            uses_odbc_syntax: false,
            parameters: FunctionArguments::None,
            args: FunctionArguments::List(list),
            filter: None,
            null_treatment: None,
            over: None,
            within_group: Vec::new(),
        };
        Self(Expr::Function(call), functions)
    }

    /// Returns the number, if the expression is just one.
    pub fn as_number(&self) -> Option<f64> {
        let Expr::Value(value) = &self.0 else { return None };
        if let ast::Value::Number(digits, _) = &value.value { digits.parse().ok() } else { None }
    }

    /// Returns `orders` for `orders.id`, and `None` for anything but a qualified column.
    pub fn qualifier(&self) -> Option<&str> {
        match &self.0 {
            Expr::CompoundIdentifier(names) if let [.., qualifier, _] = &names[..] => Some(&qualifier.value),
            _ => None,
        }
    }

    /// Returns the column's name, if the expression is just a column.
    pub fn as_column(&self) -> Option<&str> {
        match &self.0 {
            Expr::Identifier(name) => Some(&name.value),
            Expr::CompoundIdentifier(names) => names.last().map(|name| name.value.as_str()),
            _ => None,
        }
    }

    /// Returns every name in the expression that no dot precedes. One before a dot may be a table's.
    pub fn names(&self) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        let _ = ast::visit_expressions(&self.0, |expr| {
            match expr {
                Expr::Identifier(name) => names.extend([name.value.clone()]),
                Expr::CompoundIdentifier(path) => names.extend(path.first().map(|name| name.value.clone())),
                _ => {}
            }
            ControlFlow::<()>::Continue(())
        });
        names
    }

    /// Splits a join key at its `AND`s, and returns the two sides of each `a = b`. Any other part, such as a column
    /// that both tables have, stands on both sides.
    pub fn equalities(&self) -> Vec<(Self, Self)> {
        let part = |expr: &Expr| self.part(expr);
        match &self.0 {
            Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
                [part(left).equalities(), part(right).equalities()].concat()
            }
            Expr::BinaryOp { left, op: BinaryOperator::Eq, right } => vec![(part(left), part(right))],
            _ => vec![(self.clone(), self.clone())],
        }
    }

    /// Returns the parts of a call that has the form of an aggregate. The function's name is not checked.
    pub fn as_aggregate(&self) -> Option<Aggregate> {
        let Expr::Function(call) = &self.0 else { return None };
        let FunctionArguments::List(list) = &call.args else { return None };
        let order = match (&list.clauses[..], &call.within_group[..]) {
            ([FunctionArgumentClause::OrderBy(order)], []) => &order[..],
            ([], order) => order,
            _ => return None,
        };
        let has_other_clause = call.over.is_some()
            || call.null_treatment.is_some()
            || order.iter().any(|term| term.options.nulls_first.is_some());
        if has_other_clause {
            return None;
        }

        let expression = |argument: &FunctionArg| match argument {
            FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(self.part(expr)),
            _ => None,
        };
        let (argument, second_argument) = match &list.args[..] {
            [FunctionArg::Unnamed(FunctionArgExpr::Wildcard)] => (None, None),
            [only] => (Some(expression(only)?), None),
            [first, second] => (Some(expression(first)?), Some(expression(second)?)),
            _ => return None,
        };
        Some(Aggregate {
            function: canonical::function_name(call),
            argument,
            second_argument,
            order: order.iter().map(|term| (self.part(&term.expr), term.options.asc == Some(false))).collect(),
            is_distinct: list.duplicate_treatment == Some(DuplicateTreatment::Distinct),
            filter: call.filter.as_deref().map(|filter| self.part(filter)),
        })
    }

    /// Returns the text that stored digests are made of. It is the same whatever the spacing, the letter case of
    /// keywords and functions, and the quoting of unqualified names, and it is the same in every release. It
    /// changes with each function of the file that the expression calls.
    pub fn canonical(&self) -> String {
        let mut text = canonical::expression_text(&self.0);
        let _ = ast::visit_expressions(&self.0, |expr| {
            if let Expr::Function(call) = expr
                && let Some(function) = self.1.find(&call.name.to_string())
            {
                text += &format!(" [{}]", function.recipe);
            }
            ControlFlow::<()>::Continue(())
        });
        text
    }
}

impl fmt::Display for Syntax {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
