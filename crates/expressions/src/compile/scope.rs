//! The columns that an expression may name.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_schema::{Field, Schema, SchemaRef};
use pipeline_core::Column;

use crate::eval::compiled::Compiled;
use crate::eval::term::Term;
use crate::syntax::Syntax;
use crate::time::{Clock, Zone};

/// A name by which an expression can read an input.
#[derive(Debug, Clone)]
pub(crate) struct InputName {
    pub qualifier: Option<String>,
    pub name: String,
    pub input: usize,
}

/// The names that expressions may use. The *inputs* of a scope are the columns of the batches that its expressions
/// evaluate, in the order in which they were added.
#[derive(Debug, Clone)]
pub struct Scope {
    pub(crate) inputs: Vec<Column>,
    pub(crate) names: Vec<InputName>,
    /// Names that stand for expressions. Such a name hides an input of the same name.
    pub(crate) definitions: BTreeMap<String, Syntax>,
    /// In an open scope, every name is a column of unknown type.
    pub(crate) is_open: bool,
    /// The time zone in which expressions read and show times.
    pub(crate) zone: Zone,
    pub clock: Clock,
}

impl Scope {
    pub fn new(zone: Zone, columns: &[Column]) -> Self {
        let mut scope = Self {
            inputs: Vec::new(),
            names: Vec::new(),
            definitions: BTreeMap::new(),
            is_open: false,
            zone,
            clock: Clock::default(),
        };
        for column in columns {
            scope.add(None, column);
        }
        scope
    }

    /// Makes a scope that accepts any name, to check an expression before its table is known.
    pub fn open(zone: Zone) -> Self {
        Self { is_open: true, ..Self::new(zone, &[]) }
    }

    /// Adds an input. Expressions can name it with or without `qualifier`.
    pub fn add(&mut self, qualifier: Option<&str>, column: &Column) {
        let qualifier = qualifier.map(str::to_owned);
        let name = column.name.clone();
        self.names.push(InputName { qualifier, name, input: self.inputs.len() });
        self.inputs.push(column.clone());
    }

    /// Gives an input a further name.
    pub fn alias(&mut self, name: &str, input: usize) {
        self.names.push(InputName { qualifier: None, name: name.to_owned(), input });
    }

    /// Makes a name stand for an expression of the inputs.
    pub fn define(&mut self, name: &str, syntax: &Syntax) {
        self.definitions.insert(name.to_owned(), syntax.clone());
    }

    pub fn inputs(&self) -> &[Column] {
        &self.inputs
    }

    pub fn arrow(&self) -> SchemaRef {
        let fields = self.inputs.iter().map(|column| Field::new(&column.name, column.ty.arrow(), true));
        Arc::new(Schema::new(fields.collect::<Vec<_>>()))
    }

    /// Returns the expression that passes an input on unchanged.
    pub fn input(&self, index: usize) -> Compiled {
        let column = &self.inputs[index];
        let expr = Term::input(index, column).expr;
        let ty = column.ty.clone();
        Compiled {
            expr,
            ty,
            nullable: column.nullable,
            inputs: [index].into(),
            is_volatile: false,
            drops_padding: false,
            comparison: column.comparison().cloned(),
            warnings: Vec::new(),
        }
    }
}
