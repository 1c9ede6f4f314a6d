//! A part of an expression, with its type.

use std::sync::{Arc, LazyLock};

use arrow_array::{RecordBatch, RecordBatchOptions};
use arrow_schema::{Field, Schema};
use datafusion_common::ScalarValue;
use datafusion_common::config::ConfigOptions;
use datafusion_expr::ScalarUDF;
use datafusion_physical_expr::expressions::{Column, Literal};
use datafusion_physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use pipeline_core::{ColumnType, LogicalType};

use super::failure::cause_of;
use crate::error::SqlError;
use crate::time::Zone;

/// Some forms evaluate a part twice, so nesting them doubles the work at each level.
const MAX_STEPS: usize = 50_000;

static SETTINGS: LazyLock<Arc<ConfigOptions>> = LazyLock::new(Arc::default);

#[derive(Debug, Clone)]
pub struct Term {
    pub expr: Arc<dyn PhysicalExpr>,
    /// A bare NULL has no type, and neither has a column in an open scope. Such a term fits anywhere.
    pub ty: Option<ColumnType>,
    /// The term is JSON text from PARSE_JSON, which stands for Flink's VARIANT.
    pub is_variant: bool,
    /// The term reads a column that may be NULL.
    pub reads_nulls: bool,
    /// How the source compares this text, if it does not compare byte by byte.
    pub comparison: Option<LogicalType>,
    /// The term compares text exactly although the source ignores its letter case, and no warning says so yet.
    pub needs_collation_warning: bool,
    /// The term gives another value each time that it is evaluated.
    pub is_random: bool,
    is_constant: bool,
    /// How many nodes are evaluated for a row.
    steps: usize,
}

pub type TermResult = Result<Term, SqlError>;

impl Term {
    fn leaf(expr: impl PhysicalExpr + 'static, ty: Option<ColumnType>) -> Self {
        Self {
            expr: Arc::new(expr),
            ty,
            is_variant: false,
            reads_nulls: false,
            comparison: None,
            needs_collation_warning: false,
            is_random: false,
            is_constant: false,
            steps: 1,
        }
    }

    pub fn input(index: usize, column: &pipeline_core::Column) -> Self {
        Self {
            reads_nulls: column.nullable,
            comparison: column.comparison().cloned(),
            ..Self::leaf(Column::new(&column.name, index), Some(column.ty.clone()))
        }
    }

    /// A term of which neither the type nor the value is known.
    pub fn unknown() -> Self {
        Self::leaf(Literal::new(ScalarValue::Null), None)
    }

    pub fn null() -> Self {
        Self { is_constant: true, ..Self::unknown() }
    }

    pub fn literal(value: impl Into<ScalarValue>, ty: ColumnType) -> Self {
        Self { is_constant: true, ..Self::leaf(Literal::new(value.into()), Some(ty)) }
    }

    pub fn text(text: &str) -> Self {
        Self::literal(text, ColumnType::Text)
    }

    /// The constant is an INT if it fits one, and a BIGINT otherwise.
    pub fn integer(number: i64) -> Self {
        match i32::try_from(number) {
            Ok(small) => Self::literal(small, ColumnType::Int32),
            Err(_) => Self::literal(number, ColumnType::Int64),
        }
    }

    /// Makes the term for `expr`, whose operands are `parts`. If they are all constant it is evaluated now, so that a
    /// failure is reported as a problem of the file and not of a row.
    pub fn derive(expr: Arc<dyn PhysicalExpr>, ty: ColumnType, parts: &[&Self]) -> TermResult {
        let mut term = Self {
            expr,
            ty: Some(ty),
            is_variant: false,
            reads_nulls: parts.iter().any(|part| part.reads_nulls),
            comparison: None,
            needs_collation_warning: parts.iter().any(|part| part.needs_collation_warning),
            is_random: parts.iter().any(|part| part.is_random),
            is_constant: !parts.is_empty() && parts.iter().all(|part| part.is_constant),
            steps: 1 + parts.iter().map(|part| part.steps).sum::<usize>(),
        };
        if term.steps > MAX_STEPS {
            return Err(SqlError::new("this takes too many steps:", "nest it less deeply"));
        }
        if term.is_constant {
            let value = evaluate_constant(term.expr.as_ref())
                .map_err(|error| SqlError::new(format!("{}:", cause_of(&error)), "correct the constant"))?;
            term.expr = Arc::new(Literal::new(value));
            term.steps = 1;
        }
        Ok(term)
    }

    /// Makes the call of a DataFusion function. The arguments must already have the types that it takes.
    pub fn call(function: Arc<ScalarUDF>, arguments: &[Self], ty: ColumnType) -> TermResult {
        let exprs = arguments.iter().map(|argument| argument.expr.clone()).collect();
        let name = function.name().to_owned();
        let result = Arc::new(Field::new("", ty.arrow(), true));
        let call = ScalarFunctionExpr::new(&name, function, exprs, result, SETTINGS.clone());
        Self::derive(Arc::new(call), ty, &arguments.iter().collect::<Vec<_>>())
    }

    pub fn constant(&self) -> Option<&ScalarValue> {
        self.expr.downcast_ref::<Literal>().filter(|_| self.is_constant).map(Literal::value)
    }

    pub fn constant_text(&self) -> Option<&str> {
        self.constant()?.try_as_str().flatten()
    }

    /// Gives `ty` to a term that has no type.
    pub fn or_type(self, ty: &ColumnType) -> TermResult {
        if self.ty.is_some() {
            return Ok(self);
        }
        let null = ScalarValue::try_from(&ty.arrow()).map_err(unsupported)?;
        Ok(Self { is_constant: self.is_constant, ..Self::literal(null, ty.clone()) })
    }

    /// Tells whether the source ignores trailing spaces when it compares this text.
    pub fn is_padded(&self) -> bool {
        matches!(self.comparison, Some(LogicalType::Padded(_)))
    }

    /// Tells whether the source has a number where this has text.
    pub fn is_number_in_text(&self) -> bool {
        matches!(self.comparison, Some(LogicalType::Numeric(_)))
    }

    /// Marks a term that is about to be compared.
    pub fn compared(self) -> Self {
        let ignores_case = self.comparison == Some(LogicalType::CaseInsensitive);
        Self { needs_collation_warning: self.needs_collation_warning || ignores_case, ..self }
    }

    /// Tells whether the term has a type, and `accepts` accepts it.
    pub fn is(&self, accepts: impl FnOnce(&ColumnType) -> bool) -> bool {
        self.ty.as_ref().is_some_and(accepts)
    }

    /// Fails if the term has a type other than `ty`. It does not cast, but a JSON string passes for its text.
    pub fn expect(self, ty: &ColumnType) -> TermResult {
        if self.ty == Some(ColumnType::Json) && *ty == ColumnType::Text {
            return super::cast::cast(self, ty, Zone::UTC);
        }
        if self.is(|own| own != ty) { Err(self.wrong_type(&ty.to_string())) } else { self.or_type(ty) }
    }

    /// Fails if the term has a type other than BOOLEAN.
    pub fn condition(self) -> TermResult {
        match &self.ty {
            Some(ty) if *ty != ColumnType::Boolean => {
                Err(SqlError::new(format!("a condition is needed, and {ty} is given:"), "compare it with something"))
            }
            _ => self.or_type(&ColumnType::Boolean),
        }
    }

    pub fn wrong_type(&self, wanted: &str) -> SqlError {
        let given = self.ty.as_ref().map_or_else(|| "NULL".to_owned(), ToString::to_string);
        SqlError::new(format!("{wanted} is needed, and {given} is given:"), "convert it with CAST(value AS type)")
    }
}

fn evaluate_constant(expr: &dyn PhysicalExpr) -> datafusion_common::Result<ScalarValue> {
    let options = RecordBatchOptions::new().with_row_count(Some(1));
    let row = RecordBatch::try_new_with_options(Arc::new(Schema::empty()), Vec::new(), &options)?;
    let values = expr.evaluate(&row)?.into_array(1)?;
    ScalarValue::try_from_array(&values, 0)
}

/// Replaces the error of an expression that DataFusion refuses although its types are in order.
pub fn unsupported<E>(_: E) -> SqlError {
    SqlError::new("this cannot be computed for these types:", "CAST its parts to types with fewer digits")
}
