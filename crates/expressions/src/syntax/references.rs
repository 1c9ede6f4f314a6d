//! What an expression of a pattern reads of the rows that have been matched, as in `LAST(A.price, 1)` or `SUM(B.price)`.

use std::ops::ControlFlow;

use sqlparser::ast::{
    AccessExpr, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, Value, VisitMut, VisitorMut,
    visit_expressions_mut,
};

use super::canonical::function_name;
use super::tree::Syntax;
use crate::error::SqlError;

/// One value that an expression takes from some rows of a match.
#[derive(Debug, Clone)]
pub struct RowReference {
    /// The column that stands for it. This is its own text, so that a message about it reads as the file does.
    pub name: String,
    /// The index of the variable whose rows it reads. Without one, it reads all rows of the match.
    pub variable: Option<usize>,
    pub choice: RowChoice,
    /// An expression of one row, which names no variable. With [`RowChoice::All`], it is the call of an aggregate.
    pub value: Syntax,
}

/// Each number says how many rows are passed over.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RowChoice {
    First(u64),
    Last(u64),
    All,
}

impl Syntax {
    /// Returns the expression with a column in place of each reference, and those references.
    pub fn split_references(
        &self,
        variables: &[&str],
        aggregates: &[&str],
    ) -> Result<(Self, Vec<RowReference>), SqlError> {
        let mut splitter = Splitter { whole: self, variables, aggregates, references: Vec::new() };
        let mut outer = self.0.clone();
        match outer.visit(&mut splitter) {
            ControlFlow::Continue(()) => Ok((self.part(&outer), splitter.references)),
            ControlFlow::Break(error) => Err(error),
        }
    }

    /// Makes `A.price` read `price`. Returns the indexes of the variables that the expression has named.
    pub fn remove_variables(&mut self, variables: &[&str]) -> Vec<usize> {
        let index_of = |name: &Ident| variables.iter().position(|variable| *variable == name.value);
        let mut named = Vec::new();
        let _ = visit_expressions_mut(&mut self.0, |expr| {
            named.extend(remove_variable(expr, index_of));
            ControlFlow::<()>::Continue(())
        });
        named.sort_unstable();
        named.dedup();
        named
    }
}

fn remove_variable(expr: &mut Expr, index_of: impl Fn(&Ident) -> Option<usize>) -> Option<usize> {
    match expr {
        Expr::CompoundIdentifier(names) => {
            let index = index_of(names.first()?)?;
            names.remove(0);
            if let [only] = &names[..] {
                *expr = Expr::Identifier(only.clone());
            }
            Some(index)
        }
        Expr::CompoundFieldAccess { root, access_chain } => {
            let (Expr::Identifier(name), [AccessExpr::Dot(column), _, ..]) = (&**root, &access_chain[..]) else {
                return None;
            };
            let index = index_of(name)?;
            **root = column.clone();
            access_chain.remove(0);
            Some(index)
        }
        Expr::Function(call) => {
            let FunctionArg::Unnamed(argument) = arguments(call).first_mut()? else { return None };
            let FunctionArgExpr::QualifiedWildcard(name) = argument else { return None };
            let index = index_of(name.0.first()?.as_ident()?)?;
            *argument = FunctionArgExpr::Wildcard;
            Some(index)
        }
        _ => None,
    }
}

fn arguments(call: &mut Function) -> &mut [FunctionArg] {
    if let FunctionArguments::List(list) = &mut call.args { &mut list.args } else { &mut [] }
}

struct Splitter<'a> {
    whole: &'a Syntax,
    variables: &'a [&'a str],
    aggregates: &'a [&'a str],
    references: Vec<RowReference>,
}

impl Splitter<'_> {
    /// Which rows the expression reads, and what of them. Returns `None` if only its parts read any.
    fn choice(&self, expr: &mut Expr) -> Result<Option<(RowChoice, Expr)>, SqlError> {
        let call = match expr {
            Expr::Function(call) => call,
            Expr::Identifier(_) | Expr::CompoundIdentifier(_) => return Ok(Some((RowChoice::Last(0), expr.clone()))),
            Expr::CompoundFieldAccess { root, .. }
                if matches!(**root, Expr::Identifier(_) | Expr::CompoundIdentifier(_)) =>
            {
                return Ok(Some((RowChoice::Last(0), expr.clone())));
            }
            _ => return Ok(None),
        };
        match function_name(call).as_str() {
            "FIRST" => value_and_offset(call).map(|(value, offset)| Some((RowChoice::First(offset), value))),
            "LAST" => value_and_offset(call).map(|(value, offset)| Some((RowChoice::Last(offset), value))),
            "PREV" | "NEXT" => {
                Err(SqlError::new("a pattern has no PREV or NEXT:", "write LAST(price, 1) for the match's row before"))
            }
            // The first argument of these is a bare word, such as DAY, which is no column.
            "TIMESTAMPADD" | "TIMESTAMPDIFF" => {
                if let Some(FunctionArg::Unnamed(FunctionArgExpr::Expr(first))) = arguments(call).first_mut()
                    && let Expr::Identifier(unit) = first
                {
                    *first = Expr::value(Value::SingleQuotedString(unit.value.clone()));
                }
                Ok(None)
            }
            name => Ok(self.aggregates.contains(&name).then(|| (RowChoice::All, expr.clone()))),
        }
    }

    fn replace(&mut self, expr: &mut Expr) -> Result<(), SqlError> {
        let Some((choice, value)) = self.choice(expr)? else { return Ok(()) };
        let mut value = self.whole.part(&value);
        let variable = match value.remove_variables(self.variables)[..] {
            [] => None,
            [only] => Some(only),
            _ => return Err(SqlError::new("one call reads the rows of several variables:", "make a call for each")),
        };
        let name = expr.to_string();
        *expr = Expr::Identifier(Ident::new(&name));
        if self.references.iter().all(|known| known.name != name) {
            self.references.push(RowReference { name, variable, choice, value });
        }
        Ok(())
    }
}

impl VisitorMut for Splitter<'_> {
    type Break = SqlError;

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<SqlError> {
        match self.replace(expr) {
            Ok(()) => ControlFlow::Continue(()),
            Err(error) => ControlFlow::Break(error.about(expr)),
        }
    }
}

/// The arguments of FIRST or LAST.
fn value_and_offset(call: &mut Function) -> Result<(Expr, u64), SqlError> {
    let expression = |argument: &FunctionArg| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr.clone()),
        _ => None,
    };
    let parts = match &*arguments(call) {
        [value] => expression(value).zip(Some(0)),
        [value, offset] => expression(value).zip(offset.to_string().parse().ok()),
        _ => None,
    };
    parts.ok_or_else(|| {
        SqlError::new("the arguments are wrong:", "write LAST(A.price), or LAST(A.price, 1) for the one before")
    })
}
