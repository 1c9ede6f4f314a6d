//! Binds the calls of built-in functions, and of those that the file defines.

use pipeline_core::{Column, ColumnType};
use sqlparser::ast::{Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments};

use super::bind::Binder;
use crate::error::SqlError;
use crate::eval::cast::cast;
use crate::eval::term::{Term, TermResult};
use crate::functions::registry;
use crate::user::{Body, UserFunction};

/// A function may call an earlier one twice, and so on, which doubles the work at each level.
const MAX_USER_CALLS: usize = 200;

/// What a name stands for in the body of a function.
pub(super) struct Argument {
    pub name: String,
    term: Term,
    is_read: bool,
}

impl Argument {
    /// The term is evaluated wherever the body names it, so it must give the same value each time.
    pub fn read(&mut self) -> TermResult {
        if std::mem::replace(&mut self.is_read, true) && self.term.is_random {
            let message = "a function is given UUID(), which would differ each time that its body names";
            return Err(SqlError::new(message, "compute it in a transform, and call the function in a named one"));
        }
        Ok(self.term.clone())
    }
}

impl Binder<'_> {
    /// Binds a function for which the parser has a form of its own.
    pub fn call<'e>(&mut self, name: &str, arguments: impl IntoIterator<Item = &'e Expr>) -> TermResult {
        let arguments = self.bind_all(arguments)?;
        registry::find(name)?.call(&mut self.context, arguments)
    }

    pub fn function(&mut self, call: &Function) -> TermResult {
        let name = call.name.to_string();
        let user_function = self.functions.find(&name).cloned();
        if user_function.is_none() {
            registry::find(&name)?;
        }
        if call.filter.is_some() || call.over.is_some() {
            return Err(SqlError::unsupported_form());
        }
        let written = match &call.args {
            FunctionArguments::None => &[][..],
            FunctionArguments::List(list) if list.duplicate_treatment.is_none() && list.clauses.is_empty() => {
                &list.args
            }
            _ => return Err(SqlError::unsupported_form()),
        };

        // The first argument of these is a bare word, such as DAY, which is no column.
        let takes_unit = matches!(name.to_uppercase().as_str(), "TIMESTAMPADD" | "TIMESTAMPDIFF");
        let mut arguments = Vec::new();
        for argument in written {
            let FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) = argument else {
                return Err(SqlError::unsupported_form());
            };
            let term = match expr {
                Expr::Identifier(unit) if takes_unit && arguments.is_empty() => Term::text(&unit.value),
                _ => self.bind(expr)?,
            };
            arguments.push(term);
        }
        // As in a projection, a field takes the name of the column that it is made of.
        if name.eq_ignore_ascii_case("ROW") {
            let names = written.iter().enumerate().map(|(index, argument)| Term::text(&field_name(argument, index)));
            arguments = names.zip(arguments).flat_map(<[Term; 2]>::from).collect();
        }
        match user_function {
            Some(function) => self.call_user_function(&function, arguments),
            None => registry::find(&name)?.call(&mut self.context, arguments),
        }
    }

    fn call_user_function(&mut self, function: &UserFunction, terms: Vec<Term>) -> TermResult {
        let zone = self.scope.zone;
        self.user_calls += 1;
        if self.user_calls > MAX_USER_CALLS {
            return Err(SqlError::new(
                format!("this makes over {MAX_USER_CALLS} calls of the file's functions:"),
                "simplify it",
            ));
        }
        if terms.len() != function.arguments.len() {
            let names = Vec::from_iter(function.arguments.iter().map(|argument| argument.name.as_str())).join(", ");
            return Err(SqlError::new(
                "the number of arguments is wrong:",
                format!("write {}({names})", function.name),
            ));
        }
        terms.iter().zip(&function.arguments).try_for_each(|(term, argument)| check_fields(term, argument))?;
        let typed = terms.into_iter().zip(&function.arguments).map(|(term, argument)| cast(term, &argument.ty, zone));
        let terms: Vec<Term> = typed.collect::<Result<_, _>>()?;
        let body = match &function.body {
            Body::Wasm(module) => return module.term(&terms),
            Body::Missing => return Ok(Term::unknown()),
            Body::Sql(body) => body,
        };

        let argument = |(column, term): (&Column, Term)| Argument { name: column.name.clone(), term, is_read: false };
        let outer_arguments = self.arguments.replace(function.arguments.iter().zip(terms).map(argument).collect());
        let earlier_warnings = self.context.warnings.len();
        let result = self.bind(&body.0);
        self.arguments = outer_arguments;
        // The warnings of a body are reported where it is written.
        self.context.warnings.truncate(earlier_warnings);
        match &function.returns {
            Some(ty) => cast(result?, ty, zone),
            None => result,
        }
    }
}

/// A ROW is cast by the names of its fields, so one that is missing would silently be NULL.
fn check_fields(term: &Term, argument: &Column) -> Result<(), SqlError> {
    let (Some(ColumnType::Row(given)), ColumnType::Row(wanted)) = (&term.ty, &argument.ty) else { return Ok(()) };
    match wanted.iter().find(|field| given.iter().all(|other| other.name != field.name)) {
        Some(field) => Err(SqlError::new(
            format!("the ROW for `{}` has no field `{}`:", argument.name, field.name),
            "name its fields with NAMED_STRUCT",
        )),
        None => Ok(()),
    }
}

fn field_name(argument: &FunctionArg, index: usize) -> String {
    match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Identifier(name))) => name.value.clone(),
        FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::CompoundIdentifier(names))) if let [.., name] = &names[..] => {
            name.value.clone()
        }
        _ => format!("f{index}"),
    }
}
