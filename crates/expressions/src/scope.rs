//! The columns that an expression may name.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use arrow_schema::{Field, Schema, SchemaRef};
use pipeline_core::{Column, ColumnType, now_micros};

use crate::bind::Binder;
use crate::term::Term;
use crate::{Compiled, SqlError, Syntax, Zone};

/// What NOW() and its kin read, so that all of them agree within a row.
#[derive(Debug, Clone, Default)]
pub struct Clock(Arc<AtomicI64>);

impl Clock {
    /// Takes a new reading, in whole milliseconds.
    pub fn tick(&self) {
        self.0.store(now_micros() / 1000 * 1000, Ordering::Relaxed);
    }

    pub(crate) fn read(&self) -> i64 {
        self.0.load(Ordering::Relaxed)
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Name {
    pub qualifier: Option<String>,
    pub name: String,
    pub input: usize,
}

/// Its inputs are the columns of the batches that its expressions evaluate, in the order in which they were added.
#[derive(Debug, Clone)]
pub struct Scope {
    pub(crate) inputs: Vec<Column>,
    pub(crate) names: Vec<Name>,
    /// They come before the inputs of the same name.
    pub(crate) definitions: BTreeMap<String, Syntax>,
    /// Any name is a column of any type.
    pub(crate) is_open: bool,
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

    /// For checking what can be checked with no table at hand.
    pub fn open(zone: Zone) -> Self {
        Self { is_open: true, ..Self::new(zone, &[]) }
    }

    pub fn add(&mut self, qualifier: Option<&str>, column: &Column) {
        let qualifier = qualifier.map(str::to_owned);
        let name = column.name.clone();
        self.names.push(Name { qualifier, name, input: self.inputs.len() });
        self.inputs.push(column.clone());
    }

    /// Gives an input a further name.
    pub fn alias(&mut self, name: &str, input: usize) {
        self.names.push(Name { qualifier: None, name: name.to_owned(), input });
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

    /// The expression that passes an input on.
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

    /// A bare NULL is a STRING.
    pub fn compile(&self, syntax: &Syntax) -> Result<Compiled, SqlError> {
        Binder::compile(self, syntax, |term| term.or_type(&ColumnType::Text))
    }

    pub fn compile_condition(&self, syntax: &Syntax) -> Result<Compiled, SqlError> {
        Binder::compile(self, syntax, Term::condition)
    }

    /// An expression that rows are grouped or joined by, cast to `ty`.
    pub fn compile_key(&self, syntax: &Syntax, ty: &ColumnType, drops_padding: bool) -> Result<Compiled, SqlError> {
        let compiled = Binder::compile(self, syntax, |term| {
            let term = crate::cast::cast(term.compared(), ty, self.zone)?;
            if drops_padding { crate::functions::text::without_padding(term) } else { Ok(term) }
        })?;
        Ok(Compiled { drops_padding, ..compiled })
    }
}
