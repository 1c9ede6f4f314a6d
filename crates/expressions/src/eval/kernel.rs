//! Wraps a Rust function of columns or of rows as a term that DataFusion can evaluate.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex, PoisonError};

use arrow_array::cast::AsArray;
use arrow_array::types::{Date32Type, Decimal128Type, Int64Type, Time64MicrosecondType, TimestampMicrosecondType};
use arrow_array::{Array, ArrayRef, UInt32Array};
use arrow_schema::DataType;
use datafusion_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility};
use datafusion_physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use pipeline_core::calendar::MICROS_PER_DAY;
use pipeline_core::{ColumnBuilder, ColumnType, Values};

use super::failure::{NULL, into_datafusion_error};
use super::term::{Term, TermResult};
use crate::error::{Cause, SqlError};
use crate::time::Zone;
use crate::time::local::LocalTime;

/// The values of a call's arguments for one batch.
pub struct Arguments {
    values: Vec<Argument>,
    pub rows: usize,
}

struct Argument {
    array: ArrayRef,
    /// The array of a constant holds one value, which stands for every row.
    is_constant: bool,
}

impl Arguments {
    pub fn array(&self, argument: usize) -> &ArrayRef {
        &self.values[argument].array
    }

    /// The argument's value for each row, even if it is a constant.
    pub fn expanded(&self, argument: usize) -> Result<ArrayRef, Cause> {
        let Argument { array, is_constant } = &self.values[argument];
        if !is_constant {
            return Ok(array.clone());
        }
        arrow_select::take::take(array, &UInt32Array::from(vec![0; self.rows]), None).map_err(|_| "it is too large")
    }

    pub fn row(&self, index: usize) -> Row<'_> {
        Row { arguments: self, index }
    }
}

/// Where the value of one argument for one row is.
pub struct Cell<'a> {
    pub array: &'a dyn Array,
    pub index: usize,
}

impl Cell<'_> {
    pub fn is_null(&self) -> bool {
        self.array.is_null(self.index)
    }
}

/// The values of a call's arguments for one row. Each method takes an argument's index.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    arguments: &'a Arguments,
    index: usize,
}

impl<'a> Row<'a> {
    /// Tells whether this is the only row of its batch.
    pub fn is_alone(self) -> bool {
        self.arguments.rows == 1
    }

    pub fn cell(self, argument: usize) -> Cell<'a> {
        let Argument { array, is_constant } = &self.arguments.values[argument];
        Cell { array: array.as_ref(), index: if *is_constant { 0 } else { self.index } }
    }

    pub fn text(self, argument: usize) -> &'a str {
        let Cell { array, index } = self.cell(argument);
        array.as_string::<i32>().value(index)
    }

    /// Reads text or bytes.
    pub fn bytes(self, argument: usize) -> &'a [u8] {
        let Cell { array, index } = self.cell(argument);
        array.as_binary_opt::<i32>().map_or_else(|| self.text(argument).as_bytes(), |bytes| bytes.value(index))
    }

    /// Reads a BIGINT, a date as days, or a time or a timestamp as microseconds.
    pub fn integer(self, argument: usize) -> i64 {
        let Cell { array, index } = self.cell(argument);
        match array.data_type() {
            DataType::Date32 => array.as_primitive::<Date32Type>().value(index).into(),
            DataType::Time64(_) => array.as_primitive::<Time64MicrosecondType>().value(index),
            DataType::Timestamp(..) => array.as_primitive::<TimestampMicrosecondType>().value(index),
            _ => array.as_primitive::<Int64Type>().value(index),
        }
    }

    /// Reads a date, a time or a timestamp. An instant becomes the local time in `zone`.
    pub fn local_time(self, argument: usize, zone: Zone) -> Result<LocalTime, Cause> {
        let value = self.integer(argument);
        match self.cell(argument).array.data_type() {
            DataType::Date32 => LocalTime::without_zone(value.saturating_mul(MICROS_PER_DAY)),
            DataType::Timestamp(_, Some(_)) => LocalTime::at(value, zone),
            DataType::Time64(_) if !(0..MICROS_PER_DAY).contains(&value) => Err("the time is not within a day"),
            _ => LocalTime::without_zone(value),
        }
    }

    /// Reads the digits of a decimal, without its point.
    pub fn unscaled(self, argument: usize) -> i128 {
        let Cell { array, index } = self.cell(argument);
        array.as_primitive::<Decimal128Type>().value(index)
    }
}

type Compute = dyn Fn(&Arguments) -> Result<ArrayRef, Cause> + Send + Sync;

/// DataFusion wants to compare and hash functions. Closures allow neither, so a kernel equals only itself.
struct Kernel {
    signature: Signature,
    result: DataType,
    may_read_zone: bool,
    compute: Box<Compute>,
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Kernel {}

impl Hash for Kernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self, state);
    }
}

impl ScalarUDFImpl for Kernel {
    fn name(&self) -> &str {
        "kernel"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> datafusion_common::Result<DataType> {
        Ok(self.result.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion_common::Result<ColumnarValue> {
        let is_array = |value: &ColumnarValue| matches!(value, ColumnarValue::Array(_));
        let has_array = call.args.iter().any(is_array);
        let mut values = Vec::with_capacity(call.args.len());
        for value in &call.args {
            // If every argument is constant they are expanded, so that a function of columns yields every row.
            let is_constant = has_array && !is_array(value);
            let array = value.to_array(if is_constant { 1 } else { call.number_rows })?;
            values.push(Argument { array, is_constant });
        }

        let result = (self.compute)(&Arguments { values, rows: call.number_rows });
        result.map(ColumnarValue::Array).map_err(into_datafusion_error)
    }
}

/// Makes a term of a function of whole columns, whose result has the type `ty`.
pub fn per_column(
    arguments: &[Term],
    ty: ColumnType,
    compute: impl Fn(&Arguments) -> Result<ArrayRef, Cause> + Send + Sync + 'static,
) -> TermResult {
    call_kernel(arguments, ty, false, compute)
}

fn call_kernel(
    arguments: &[Term],
    ty: ColumnType,
    may_read_zone: bool,
    compute: impl Fn(&Arguments) -> Result<ArrayRef, Cause> + Send + Sync + 'static,
) -> TermResult {
    let kernel = Kernel {
        signature: Signature::variadic_any(Volatility::Volatile),
        result: ty.arrow(),
        may_read_zone,
        compute: Box::new(compute),
    };
    Term::call(Arc::new(ScalarUDF::new_from_impl(kernel)), arguments, ty)
}

/// Makes a term of a function of one row. Where an argument is NULL, the function is not called and the result is NULL.
pub fn per_row(
    arguments: &[Term],
    ty: ColumnType,
    compute: impl Fn(Row, &mut Values) -> Result<(), Cause> + Send + Sync + 'static,
) -> TermResult {
    let takes = |wanted: ColumnType| arguments.iter().any(|argument| argument.ty.as_ref() == Some(&wanted));
    // Text may hold an offset, and is then an instant.
    let takes_instant = takes(ColumnType::TimestampTz) || (ty == ColumnType::Timestamp && takes(ColumnType::Text));
    let may_read_zone = takes_instant || ty == ColumnType::TimestampTz;
    call_kernel(arguments, ty.clone(), may_read_zone, move |arguments| {
        let mut column = ColumnBuilder::new(&ty);
        let with_nulls: Vec<usize> =
            (0..arguments.values.len()).filter(|&argument| arguments.array(argument).null_count() > 0).collect();
        for row in (0..arguments.rows).map(|index| arguments.row(index)) {
            if with_nulls.iter().any(|&argument| row.cell(argument).is_null()) {
                column.push_null();
                continue;
            }
            match column.push(|out| compute(row, out)) {
                Err(NULL) => column.push_null(),
                outcome => outcome?,
            }
        }
        column.finish().map_err(|_| "the result is not valid text")
    })
}

/// Whether the expression's value may depend on its scope's time zone. Only functions of rows are given that zone.
pub fn may_read_zone(expr: &Arc<dyn PhysicalExpr>) -> bool {
    let kernel = expr.downcast_ref::<ScalarFunctionExpr>().and_then(|call| call.fun().inner().downcast_ref::<Kernel>());
    kernel.is_some_and(|kernel| kernel.may_read_zone) || expr.children().into_iter().any(may_read_zone)
}

/// A text argument that is parsed before use, such as a pattern. A constant is parsed once, and any other argument
/// whenever its text differs from that of the row before.
pub struct ParsedArgument<T> {
    argument: usize,
    parse: fn(&str) -> Result<T, Cause>,
    constant: Option<T>,
    cache: Mutex<Option<Cached<T>>>,
}

struct Cached<T> {
    text: String,
    parsed: T,
}

impl<T> ParsedArgument<T> {
    /// Fails, with `fix` as the advice, if the argument is a constant that does not parse.
    pub fn new(
        arguments: &[Term],
        argument: usize,
        parse: fn(&str) -> Result<T, Cause>,
        fix: &str,
    ) -> Result<Self, SqlError> {
        let parse_constant = |text| parse(text).map_err(|cause| SqlError::new(format!("{cause}:"), fix).about(text));
        let constant = arguments[argument].constant_text().map(parse_constant).transpose()?;
        Ok(Self { argument, parse, constant, cache: Mutex::new(None) })
    }

    pub fn constant(&self) -> Option<&T> {
        self.constant.as_ref()
    }

    /// Calls `apply` with the parsed argument of `row`.
    pub fn with<R>(&self, row: Row, apply: impl FnOnce(&T) -> Result<R, Cause>) -> Result<R, Cause> {
        if let Some(constant) = &self.constant {
            return apply(constant);
        }
        let text = row.text(self.argument);
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        let cached = match cache.take() {
            Some(cached) if cached.text == text => cached,
            _ => Cached { text: text.to_owned(), parsed: (self.parse)(text)? },
        };
        apply(&cache.insert(cached).parsed)
    }
}
