//! Our own functions, in the form in which DataFusion calls them.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex, PoisonError};

use arrow_array::cast::AsArray;
use arrow_array::types::{Date32Type, Decimal128Type, Int64Type, Time64MicrosecondType, TimestampMicrosecondType};
use arrow_array::{Array, ArrayRef};
use arrow_schema::{ArrowError, DataType};
use datafusion_common::DataFusionError;
use datafusion_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility};
use pipeline_core::{ColumnBuilder, ColumnType, Values};

use crate::SqlError;
use crate::term::{Bound, Term};

/// Why a row failed. It is fixed text, since a value in it might be one that the pipeline is there to mask.
pub type Cause = &'static str;
/// In place of a cause, before anything is written: the result is NULL.
pub const NULL: Cause = "";
pub const OVERFLOW: Cause = "the result overflows its type";
const UNFIT: Cause = "the value does not fit the type that it is cast to";

#[derive(Debug)]
struct Failed(Cause);

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for Failed {}

pub fn cause_of(error: &DataFusionError) -> Cause {
    match error.find_root() {
        DataFusionError::External(cause) => cause.downcast_ref::<Failed>().map_or(UNFIT, |failed| failed.0),
        DataFusionError::ArrowError(cause, _) => match **cause {
            ArrowError::DivideByZero => "division by zero",
            ArrowError::ArithmeticOverflow(_) | ArrowError::ComputeError(_) => OVERFLOW,
            _ => UNFIT,
        },
        _ => "it cannot be computed",
    }
}

/// A call's arguments. A constant is one value, not one for each row.
pub struct Arguments {
    arrays: Vec<(ArrayRef, bool)>,
    pub rows: usize,
}

impl Arguments {
    pub fn array(&self, argument: usize) -> &ArrayRef {
        &self.arrays[argument].0
    }

    pub fn row(&self, index: usize) -> Row<'_> {
        Row { arguments: self, index }
    }
}

#[derive(Clone, Copy)]
pub struct Row<'a> {
    arguments: &'a Arguments,
    index: usize,
}

impl<'a> Row<'a> {
    /// Whether its batch has no other row.
    pub fn is_alone(self) -> bool {
        self.arguments.rows == 1
    }

    /// An argument's array, and this row's place in it.
    pub fn cell(self, argument: usize) -> (&'a dyn Array, usize) {
        let (array, is_constant) = &self.arguments.arrays[argument];
        (array.as_ref(), if *is_constant { 0 } else { self.index })
    }

    pub fn text(self, argument: usize) -> &'a str {
        let (array, index) = self.cell(argument);
        array.as_string::<i32>().value(index)
    }

    /// Of text or bytes.
    pub fn bytes(self, argument: usize) -> &'a [u8] {
        let (array, index) = self.cell(argument);
        array.as_binary_opt::<i32>().map_or_else(|| self.text(argument).as_bytes(), |bytes| bytes.value(index))
    }

    /// Of a BIGINT, a date, a time or a timestamp.
    pub fn integer(self, argument: usize) -> i64 {
        let (array, index) = self.cell(argument);
        match array.data_type() {
            DataType::Date32 => array.as_primitive::<Date32Type>().value(index).into(),
            DataType::Time64(_) => array.as_primitive::<Time64MicrosecondType>().value(index),
            DataType::Timestamp(..) => array.as_primitive::<TimestampMicrosecondType>().value(index),
            _ => array.as_primitive::<Int64Type>().value(index),
        }
    }

    pub fn unscaled(self, argument: usize) -> i128 {
        let (array, index) = self.cell(argument);
        array.as_primitive::<Decimal128Type>().value(index)
    }
}

type Compute = dyn Fn(&Arguments) -> Result<ArrayRef, Cause> + Send + Sync;

struct Kernel {
    signature: Signature,
    result: DataType,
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
        let array = |value: &ColumnarValue| {
            let is_constant = has_array && !is_array(value);
            Ok((value.to_array(if is_constant { 1 } else { call.number_rows })?, is_constant))
        };
        let arrays = call.args.iter().map(array).collect::<datafusion_common::Result<_>>()?;
        let values = (self.compute)(&Arguments { arrays, rows: call.number_rows });
        values.map(ColumnarValue::Array).map_err(|cause| DataFusionError::External(Box::new(Failed(cause))))
    }
}

/// A function of whole columns.
pub fn per_column(
    arguments: &[Term],
    ty: ColumnType,
    compute: impl Fn(&Arguments) -> Result<ArrayRef, Cause> + Send + Sync + 'static,
) -> Bound {
    let kernel = Kernel {
        signature: Signature::variadic_any(Volatility::Volatile),
        result: ty.arrow(),
        compute: Box::new(compute),
    };
    Term::call(Arc::new(ScalarUDF::new_from_impl(kernel)), arguments, ty)
}

/// A function that is NULL where any argument is.
pub fn per_row(
    arguments: &[Term],
    ty: ColumnType,
    compute: impl Fn(Row, &mut Values) -> Result<(), Cause> + Send + Sync + 'static,
) -> Bound {
    per_column(arguments, ty.clone(), move |arguments| {
        let mut column = ColumnBuilder::new(&ty);
        let with_nulls: Vec<usize> =
            (0..arguments.arrays.len()).filter(|&at| arguments.array(at).null_count() > 0).collect();
        for row in (0..arguments.rows).map(|index| arguments.row(index)) {
            let has_null =
                with_nulls.iter().map(|&argument| row.cell(argument)).any(|(array, index)| array.is_null(index));
            match if has_null { Err(NULL) } else { column.push(|out| compute(row, out)) } {
                Err(NULL) => column.push_null(),
                outcome => outcome?,
            }
        }
        column.finish().map_err(|_| "the result is not valid text")
    })
}

/// A text argument that is parsed before use, such as a pattern: once if it is constant, or else whenever it changes.
pub struct Parsed<T> {
    argument: usize,
    parse: fn(&str) -> Result<T, Cause>,
    constant: Option<T>,
    latest: Mutex<Option<(String, T)>>,
}

impl<T> Parsed<T> {
    pub fn new(
        arguments: &[Term],
        argument: usize,
        parse: fn(&str) -> Result<T, Cause>,
        fix: &str,
    ) -> Result<Self, SqlError> {
        let parse_constant = |text| parse(text).map_err(|cause| SqlError::new(format!("{cause}:"), fix).about(text));
        let constant = arguments[argument].constant_text().map(parse_constant).transpose()?;
        Ok(Self { argument, parse, constant, latest: Mutex::new(None) })
    }

    pub fn with<R>(&self, row: Row, apply: impl FnOnce(&T) -> Result<R, Cause>) -> Result<R, Cause> {
        if let Some(constant) = &self.constant {
            return apply(constant);
        }
        let text = row.text(self.argument);
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        let parsed = match latest.take().filter(|(known, _)| known == text) {
            Some(known) => known,
            None => (text.to_owned(), (self.parse)(text)?),
        };
        apply(&latest.insert(parsed).1)
    }
}
