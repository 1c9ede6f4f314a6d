//! The `function` block.

use std::sync::Arc;

use pipeline_core::{Column, ColumnType};
use pipeline_options::{KeyHelp, Options, Problem};
use sqlparser::ast::Expr;

use super::wasm::WasmFunction;
use crate::compile::Scope;
use crate::functions::registry;
use crate::option::{Dialect, Sql};
use crate::syntax::{Syntax, parse_columns, parse_expression, parse_type};

const HELP: KeyHelp = &[
    ("name", "The name by which expressions call it, in any letter case."),
    ("arguments", "Its arguments and their types, such as `gross DOUBLE, rate DOUBLE`. A call casts to these."),
    ("expression", "The SQL that computes it. It may call the functions that stand before it in the file."),
    ("wasm", "A WebAssembly module that exports it under its name, in place of `expression`."),
    ("returns", "The type of its result. It is required with `wasm`."),
    ("description", "A remark for people. It has no effect."),
];

/// The functions that an expression may call beside the built-in ones.
#[derive(Debug, Clone, Default)]
pub struct Functions(Arc<Vec<Arc<UserFunction>>>);

#[derive(Debug)]
pub struct UserFunction {
    pub name: String,
    pub arguments: Vec<Column>,
    pub returns: Option<ColumnType>,
    pub body: Body,
    /// A digest of all that its results depend on. Stored digests of rules are made of it, so it must never change.
    pub recipe: String,
}

#[derive(Debug)]
pub enum Body {
    Sql(Box<Syntax>),
    Wasm(Arc<WasmFunction>),
    /// Its module could not be loaded, which has been reported. Its calls cause no further problem.
    Missing,
}

impl Functions {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn find(&self, name: &str) -> Option<&Arc<UserFunction>> {
        self.0.iter().find(|function| function.name.eq_ignore_ascii_case(name))
    }
}

impl Dialect {
    /// Reads a `function` block, and adds it. Returns `None` if it has been reported.
    pub fn define(&mut self, options: &mut Options) -> Option<()> {
        let function = UserFunction::read(options, self)?;
        Arc::make_mut(&mut self.functions.0).push(Arc::new(function));
        Some(())
    }
}

impl UserFunction {
    fn read(options: &mut Options, dialect: &Dialect) -> Option<Self> {
        options.explain(HELP);
        options.node("description");
        let is_word = |name: &str| {
            name.starts_with(char::is_alphabetic)
                && name.chars().all(|letter| letter.is_alphanumeric() || letter == '_')
        };
        let name = options.require("name", "net").text_where("name", is_word, "use letters, digits and `_`");
        let arguments = Sql::read(options, "arguments", parse_columns);
        let returns = Sql::read(options, "returns", parse_type).map(|sql| sql.value);
        let expression = dialect.own_blocks().read(options, "expression", parse_expression);
        let module = options.path("wasm");
        if options.has("wasm") {
            options.require("returns", "DOUBLE");
        }

        let name = name?;
        // The parser has forms of its own for some words, such as TRIM.
        let is_callable = parse_expression(&format!("{name}(x)")).is_ok_and(|call| matches!(call.0, Expr::Function(_)));
        if !is_callable || registry::is_taken(&name) || dialect.functions.find(&name).is_some() {
            options.report(
                "name",
                Problem::error(format!("there is a function {name} already")).fix("choose another name"),
            );
            return None;
        }
        if options.has("wasm") == options.has("expression") {
            options.report(
                "name",
                Problem::error(format!("function {name} needs one body")).fix("give it `expression` or `wasm`"),
            );
            return None;
        }
        let arguments = if options.has("arguments") { arguments?.value } else { Vec::new() };

        let (body, source) = match (expression, module) {
            (Some(sql), _) => {
                let mut problems = Vec::new();
                let compiled = sql.report(Scope::new(dialect.zone, &arguments).compile(&sql.value), &mut problems);
                problems.into_iter().for_each(|problem| options.push(problem));
                compiled?;
                let source = sql.value.canonical();
                (Body::Sql(Box::new(sql.value)), source)
            }
            (None, path) => match WasmFunction::load(&path?, &name, &arguments, returns.as_ref()?) {
                Ok(function) => {
                    let digest = function.digest.clone();
                    (Body::Wasm(Arc::new(function)), digest)
                }
                Err(problem) => {
                    options.report("wasm", problem);
                    (Body::Missing, String::new())
                }
            },
        };
        let types = arguments.iter().map(|argument| format!("`{}` {}", argument.name, argument.ty));
        let result = returns.as_ref().map(ColumnType::to_string).unwrap_or_default();
        let recipe = digest(&format!("({}) {result}: {source}", Vec::from_iter(types).join(", ")));
        Some(Self { name, arguments, returns, body, recipe })
    }
}

/// The word tells a rule's digest to include the time zone, which a function's casts may read.
fn digest(text: &str) -> String {
    use sha2::{Digest, Sha256};
    format!("CAST {}", hex::encode(Sha256::digest(text)))
}
