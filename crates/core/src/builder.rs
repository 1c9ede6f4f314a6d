//! Plain vectors that a source decodes into, and that become Arrow columns without a copy.

use std::sync::Arc;

use arrow_array::types::{
    Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type, Time64MicrosecondType,
    TimestampMicrosecondType,
};
use arrow_array::{
    ArrayRef, ArrowPrimitiveType, BinaryArray, BooleanArray, ListArray, PrimitiveArray, RecordBatch, StringArray,
    StructArray,
};
use arrow_buffer::{NullBuffer, NullBufferBuilder, OffsetBuffer};
use arrow_schema::{DataType, Field, SchemaRef};

use crate::{ColumnType, Error, Result, TableSchema, nested};

/// A column's values so far. For `Text`, `Bytes`, `Array` and `Map` these are the contents of all rows, end to end.
pub enum Values {
    Boolean(Vec<bool>),
    Int16(Vec<i16>),
    Int32(Vec<i32>),
    Int64(Vec<i64>),
    Float32(Vec<f32>),
    Float64(Vec<f64>),
    Decimal {
        unscaled: Vec<i128>,
        scale: u8,
    },
    Text(Vec<u8>),
    Bytes(Vec<u8>),
    /// Days since 1970.
    Date(Vec<i32>),
    /// Microseconds since midnight.
    Time(Vec<i64>),
    /// Microseconds since 1970.
    Timestamp(Vec<i64>),
    /// A row adds either its elements, or the server's text if it is no plain list.
    Array {
        elements: Box<ColumnBuilder>,
        server_texts: Box<ColumnBuilder>,
    },
    /// A row adds as many keys as values.
    Map {
        keys: Box<ColumnBuilder>,
        values: Box<ColumnBuilder>,
    },
    /// A row adds one value to each field.
    Row(Vec<ColumnBuilder>),
}

impl Values {
    /// Appends a whole number, a date, a time or a timestamp.
    #[inline]
    pub fn push_integer(&mut self, number: i64) -> Result<(), &'static str> {
        match self {
            Self::Int16(values) => values.push(number.try_into().map_err(|_| "the number does not fit SMALLINT")?),
            Self::Int32(values) | Self::Date(values) => {
                values.push(number.try_into().map_err(|_| "the number does not fit INT")?);
            }
            Self::Int64(values) | Self::Time(values) | Self::Timestamp(values) => values.push(number),
            _ => return Err(OTHER_TYPE),
        }
        Ok(())
    }

    #[inline]
    pub fn push_boolean(&mut self, value: bool) -> Result<(), &'static str> {
        let Self::Boolean(values) = self else { return Err(OTHER_TYPE) };
        values.push(value);
        Ok(())
    }

    #[inline]
    pub fn push_decimal(&mut self, number: i128, precision: u8) -> Result<(), &'static str> {
        let Self::Decimal { unscaled, .. } = self else { return Err(OTHER_TYPE) };
        if !crate::number::has_precision(number, precision) {
            return Err("the number has more digits than its DECIMAL");
        }
        unscaled.push(number);
        Ok(())
    }

    /// Appends the float that `text` stands for, which may be `NaN` or `Infinity`.
    pub fn push_float(&mut self, text: &str) -> Result<(), &'static str> {
        let check = |is_finite: bool| match is_finite || !text.contains(|c: char| c.is_ascii_digit()) {
            true => Ok(()),
            false => Err("the number is too large for its type"),
        };
        match self {
            Self::Float32(values) => {
                let number: f32 = text.parse().map_err(|_| "it is not a number")?;
                check(number.is_finite()).map(|()| values.push(number))
            }
            Self::Float64(values) => {
                let number: f64 = text.parse().map_err(|_| "it is not a number")?;
                check(number.is_finite()).map(|()| values.push(number))
            }
            _ => Err(OTHER_TYPE),
        }
    }

    /// Where text or bytes are appended.
    #[inline]
    pub fn buffer(&mut self) -> Result<&mut Vec<u8>, &'static str> {
        if let Self::Text(bytes) | Self::Bytes(bytes) = self { Ok(bytes) } else { Err(OTHER_TYPE) }
    }

    #[inline]
    pub fn push_bytes(&mut self, bytes: impl AsRef<[u8]>) -> Result<(), &'static str> {
        self.buffer().map(|buffer| buffer.extend_from_slice(bytes.as_ref()))
    }
}

const OTHER_TYPE: &str = "the value is of another type than its column";

pub struct ColumnBuilder {
    data_type: DataType,
    values: Values,
    /// Where each row ends, for the types of varying length.
    ends: Vec<i32>,
    nulls: NullBufferBuilder,
}

impl ColumnBuilder {
    pub fn new(ty: &ColumnType) -> Self {
        let values = match ty {
            ColumnType::Boolean => Values::Boolean(Vec::new()),
            ColumnType::Int16 => Values::Int16(Vec::new()),
            ColumnType::Int32 => Values::Int32(Vec::new()),
            ColumnType::Int64 => Values::Int64(Vec::new()),
            ColumnType::Float32 => Values::Float32(Vec::new()),
            ColumnType::Float64 => Values::Float64(Vec::new()),
            ColumnType::Decimal { scale, .. } => Values::Decimal { unscaled: Vec::new(), scale: *scale },
            ColumnType::Text | ColumnType::Json => Values::Text(Vec::new()),
            ColumnType::Bytes => Values::Bytes(Vec::new()),
            ColumnType::Date => Values::Date(Vec::new()),
            ColumnType::Time => Values::Time(Vec::new()),
            ColumnType::Timestamp | ColumnType::TimestampTz => Values::Timestamp(Vec::new()),
            ColumnType::Array(element) => Values::Array {
                elements: Box::new(Self::new(element)),
                server_texts: Box::new(Self::new(&ColumnType::Text)),
            },
            ColumnType::Map { key, value } => {
                Values::Map { keys: Box::new(Self::new(key)), values: Box::new(Self::new(value)) }
            }
            ColumnType::Row(fields) => Values::Row(fields.iter().map(|field| Self::new(&field.ty)).collect()),
        };
        Self { data_type: ty.arrow(), values, ends: vec![0], nulls: NullBufferBuilder::new(0) }
    }

    /// The values so far, for a caller that takes each out again and never finishes the builder.
    pub fn values_mut(&mut self) -> &mut Values {
        &mut self.values
    }

    /// Adds a row, whose value `write` appends. After an error the column is as it was.
    #[inline(always)]
    pub fn push(&mut self, write: impl FnOnce(&mut Values) -> Result<(), &'static str>) -> Result<(), &'static str> {
        if let Err(cause) = write(&mut self.values) {
            self.truncate(self.nulls.len());
            return Err(cause);
        }
        let end = match &mut self.values {
            Values::Text(bytes) | Values::Bytes(bytes) => Some(bytes.len()),
            Values::Array { elements, server_texts } => {
                if server_texts.nulls.len() == self.nulls.len() {
                    server_texts.push_null();
                }
                Some(elements.nulls.len())
            }
            Values::Map { keys, .. } => Some(keys.nulls.len()),
            _ => None,
        };
        if let Some(end) = end {
            self.ends.push(end.try_into().map_err(|_| "the value is larger than 2 GB")?);
        }
        self.nulls.append_non_null();
        Ok(())
    }

    #[inline]
    pub fn push_null(&mut self) {
        match &mut self.values {
            Values::Boolean(values) => values.push(false),
            Values::Int16(values) => values.push(0),
            Values::Int32(values) | Values::Date(values) => values.push(0),
            Values::Int64(values) | Values::Time(values) | Values::Timestamp(values) => values.push(0),
            Values::Float32(values) => values.push(0.0),
            Values::Float64(values) => values.push(0.0),
            Values::Decimal { unscaled, .. } => unscaled.push(0),
            Values::Text(_) | Values::Bytes(_) | Values::Map { .. } => self.ends.extend(self.ends.last().copied()),
            Values::Array { server_texts, .. } => {
                server_texts.push_null();
                self.ends.extend(self.ends.last().copied());
            }
            Values::Row(fields) => fields.iter_mut().for_each(Self::push_null),
        }
        self.nulls.append_null();
    }

    /// Keeps the first `rows` rows, and nothing of a row that was begun after them.
    #[cold]
    fn truncate(&mut self, rows: usize) {
        self.nulls.truncate(rows);
        self.ends.truncate(rows + 1);
        let end = self.ends.last().map_or(0, |end| *end as usize);
        match &mut self.values {
            Values::Boolean(values) => values.truncate(rows),
            Values::Int16(values) => values.truncate(rows),
            Values::Int32(values) | Values::Date(values) => values.truncate(rows),
            Values::Int64(values) | Values::Time(values) | Values::Timestamp(values) => values.truncate(rows),
            Values::Float32(values) => values.truncate(rows),
            Values::Float64(values) => values.truncate(rows),
            Values::Decimal { unscaled, .. } => unscaled.truncate(rows),
            Values::Text(bytes) | Values::Bytes(bytes) => bytes.truncate(end),
            Values::Array { elements, server_texts } => {
                elements.truncate(end);
                server_texts.truncate(rows);
            }
            Values::Map { keys, values } => {
                keys.truncate(end);
                values.truncate(end);
            }
            Values::Row(fields) => fields.iter_mut().for_each(|field| field.truncate(rows)),
        }
    }

    /// Takes the rows so far.
    pub fn finish(&mut self) -> Result<ArrayRef> {
        let ty = self.data_type.clone();
        let nulls = self.nulls.finish();
        let offsets = OffsetBuffer::new(take(&mut self.ends).into());
        self.ends.push(0);
        Ok(match &mut self.values {
            Values::Boolean(values) => Arc::new(BooleanArray::new(take(values).into(), nulls)),
            Values::Int16(values) => primitive::<Int16Type>(values, nulls, ty),
            Values::Int32(values) => primitive::<Int32Type>(values, nulls, ty),
            Values::Int64(values) => primitive::<Int64Type>(values, nulls, ty),
            Values::Float32(values) => primitive::<Float32Type>(values, nulls, ty),
            Values::Float64(values) => primitive::<Float64Type>(values, nulls, ty),
            Values::Decimal { unscaled, .. } => primitive::<Decimal128Type>(unscaled, nulls, ty),
            Values::Date(values) => primitive::<Date32Type>(values, nulls, ty),
            Values::Time(values) => primitive::<Time64MicrosecondType>(values, nulls, ty),
            Values::Timestamp(values) => primitive::<TimestampMicrosecondType>(values, nulls, ty),
            Values::Text(bytes) => Arc::new(StringArray::try_new(offsets, take(bytes).into(), nulls)?),
            Values::Bytes(bytes) => Arc::new(BinaryArray::try_new(offsets, take(bytes).into(), nulls)?),
            Values::Array { elements, server_texts } => {
                let field = Field::new_list_field(elements.data_type.clone(), true);
                let items = Arc::new(ListArray::try_new(Arc::new(field), offsets, elements.finish()?, nulls.clone())?);
                let DataType::Struct(fields) = ty else { return Ok(items) };
                Arc::new(StructArray::try_new(fields, vec![items, server_texts.finish()?], nulls)?)
            }
            Values::Map { keys, values } => nested::map_array(&ty, offsets, keys.finish()?, values.finish()?, nulls)?,
            Values::Row(fields) => {
                nested::struct_array(&ty, fields.iter_mut().map(Self::finish).collect::<Result<_>>()?, nulls)?
            }
        })
    }
}

/// Spare capacity is given back, because queues are bounded by the memory that their batches hold.
fn take<T>(values: &mut Vec<T>) -> Vec<T> {
    let mut taken = std::mem::take(values);
    taken.shrink_to_fit();
    taken
}

fn primitive<T: ArrowPrimitiveType>(values: &mut Vec<T::Native>, nulls: Option<NullBuffer>, ty: DataType) -> ArrayRef {
    Arc::new(PrimitiveArray::<T>::new(take(values).into(), nulls).with_data_type(ty))
}

/// A builder for each column of a table.
pub struct RowsBuilder {
    schema: Arc<TableSchema>,
    arrow: SchemaRef,
    pub columns: Vec<ColumnBuilder>,
}

impl RowsBuilder {
    pub fn new(schema: &Arc<TableSchema>) -> Self {
        let columns = schema.columns.iter().map(|column| ColumnBuilder::new(&column.ty)).collect();
        Self { schema: schema.clone(), arrow: schema.arrow(), columns }
    }

    #[inline]
    pub fn rows(&self) -> usize {
        self.columns.last().map_or(0, |column| column.nulls.len())
    }

    pub fn finish(&mut self) -> Result<RecordBatch> {
        let finish = |(builder, column): (&mut ColumnBuilder, &crate::Column)| {
            builder
                .finish()
                .map_err(|error: Error| error.within(format!("table {}, column {}", self.schema.id, column.name)))
        };
        let columns = self.columns.iter_mut().zip(&self.schema.columns).map(finish).collect::<Result<_>>()?;
        Ok(RecordBatch::try_new(self.arrow.clone(), columns)?)
    }
}
