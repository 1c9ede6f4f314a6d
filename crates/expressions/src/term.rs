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

use crate::SqlError;
use crate::kernel::cause_of;

/// Some forms evaluate a part twice, so nesting them doubles the work at each level.
const MOST_STEPS: usize = 50_000;

static SETTINGS: LazyLock<Arc<ConfigOptions>> = LazyLock::new(Arc::default);

#[derive(Debug, Clone)]
pub struct Term {
    pub expr: Arc<dyn PhysicalExpr>,
    /// `None` for a bare NULL, and for a column whose table is not at hand. Either fits anywhere.
    pub ty: Option<ColumnType>,
    /// Text that PARSE_JSON gave, which is Flink's VARIANT.
    pub is_variant: bool,
    /// It reads a column that may be NULL.
    pub reads_nulls: bool,
    /// How the source compares this text, if not byte by byte.
    pub comparison: Option<LogicalType>,
    /// It compares text exactly that the source compares without regard to case, and no warning says so yet.
    pub needs_collation_warning: bool,
    is_constant: bool,
    steps: usize,
}

pub type Bound = Result<Term, SqlError>;

impl Term {
    fn leaf(expr: impl PhysicalExpr + 'static, ty: Option<ColumnType>, is_constant: bool) -> Self {
        Self {
            expr: Arc::new(expr),
            ty,
            is_variant: false,
            reads_nulls: false,
            comparison: None,
            needs_collation_warning: false,
            is_constant,
            steps: 1,
        }
    }

    pub fn input(index: usize, column: &pipeline_core::Column) -> Self {
        Self {
            reads_nulls: column.nullable,
            comparison: column.comparison().cloned(),
            ..Self::leaf(Column::new(&column.name, index), Some(column.ty.clone()), false)
        }
    }

    pub fn unknown() -> Self {
        Self::leaf(Literal::new(ScalarValue::Null), None, false)
    }

    pub fn null() -> Self {
        Self { is_constant: true, ..Self::unknown() }
    }

    pub fn literal(value: impl Into<ScalarValue>, ty: ColumnType) -> Self {
        Self::leaf(Literal::new(value.into()), Some(ty), true)
    }

    pub fn text(text: &str) -> Self {
        Self::literal(text, ColumnType::Text)
    }

    pub fn integer(number: i64) -> Self {
        i32::try_from(number)
            .map_or_else(|_| Self::literal(number, ColumnType::Int64), |small| Self::literal(small, ColumnType::Int32))
    }

    /// A term over `parts`. If they are all constant, it is evaluated now, so that its failure is the file's.
    pub fn derive(expr: Arc<dyn PhysicalExpr>, ty: ColumnType, parts: &[&Self]) -> Bound {
        let mut term = Self {
            expr,
            ty: Some(ty),
            is_variant: false,
            reads_nulls: parts.iter().any(|part| part.reads_nulls),
            comparison: None,
            needs_collation_warning: parts.iter().any(|part| part.needs_collation_warning),
            is_constant: !parts.is_empty() && parts.iter().all(|part| part.is_constant),
            steps: 1 + parts.iter().map(|part| part.steps).sum::<usize>(),
        };
        if term.steps > MOST_STEPS {
            return Err(SqlError::new("this takes too many steps:", "nest it less deeply"));
        }
        if term.is_constant {
            let options = RecordBatchOptions::new().with_row_count(Some(1));
            let row = RecordBatch::try_new_with_options(Arc::new(Schema::empty()), Vec::new(), &options);
            let value = (row.map_err(Into::into).and_then(|row| term.expr.evaluate(&row)?.into_array(1)))
                .and_then(|values| ScalarValue::try_from_array(&values, 0))
                .map_err(|error| SqlError::new(format!("{}:", cause_of(&error)), "correct the constant"))?;
            (term.expr, term.steps) = (Arc::new(Literal::new(value)), 1);
        }
        Ok(term)
    }

    /// A call of a function whose arguments have the types that it takes.
    pub fn call(function: Arc<ScalarUDF>, arguments: &[Self], ty: ColumnType) -> Bound {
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
    pub fn or_type(self, ty: &ColumnType) -> Bound {
        if self.ty.is_some() {
            return Ok(self);
        }
        let null = ScalarValue::try_from(&ty.arrow()).map_err(unsupported)?;
        Ok(Self { is_constant: self.is_constant, ..Self::literal(null, ty.clone()) })
    }

    pub fn is_padded(&self) -> bool {
        matches!(self.comparison, Some(LogicalType::Padded(_)))
    }

    /// Marks a term that is about to be compared.
    pub fn compared(self) -> Self {
        let ignores_case = self.comparison == Some(LogicalType::CaseInsensitive);
        Self { needs_collation_warning: self.needs_collation_warning || ignores_case, ..self }
    }

    pub fn is(&self, accepts: impl FnOnce(&ColumnType) -> bool) -> bool {
        self.ty.as_ref().is_some_and(accepts)
    }

    /// The term, if it has exactly this type.
    pub fn expect(self, ty: &ColumnType) -> Bound {
        if self.is(|own| own != ty) { Err(self.wrong_type(&ty.to_string())) } else { self.or_type(ty) }
    }

    pub fn condition(self) -> Bound {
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

/// For what DataFusion refuses although the types are in order.
pub fn unsupported<E>(_: E) -> SqlError {
    SqlError::new("this cannot be computed for these types:", "CAST its parts to types with fewer digits")
}
