//! One column's Connect schema, together with the function that gives its values.

use arrow_array::Array;

use crate::connect::schema::{Datum, Schema, Type};

/// A value, or why its Connect type cannot hold it.
pub type Converted<'a> = Result<Datum<'a>, &'static str>;

pub struct Converter<'a> {
    pub schema: Schema,
    /// Whether the column can have a value that its Connect type cannot hold.
    pub may_fail: bool,
    array: &'a dyn Array,
    /// It takes the number of a row whose value is not NULL.
    convert: Box<dyn Fn(usize) -> Converted<'a> + Send + Sync + 'a>,
}

impl<'a> Converter<'a> {
    pub fn infallible(
        array: &'a dyn Array,
        schema: Schema,
        convert: impl Fn(usize) -> Datum<'a> + Send + Sync + 'a,
    ) -> Self {
        Self { schema, may_fail: false, array, convert: Box::new(move |row| Ok(convert(row))) }
    }

    pub fn fallible(
        array: &'a dyn Array,
        schema: Schema,
        convert: impl Fn(usize) -> Converted<'a> + Send + Sync + 'a,
    ) -> Self {
        Self { schema, may_fail: true, array, convert: Box::new(convert) }
    }

    pub fn value(&self, row: usize) -> Converted<'a> {
        if self.array.is_null(row) { Ok(Datum::Null) } else { (self.convert)(row) }
    }

    /// A value that always fits the schema, even in an old row that holds its key alone.
    pub fn value_or_placeholder(&self, row: usize) -> Datum<'a> {
        match self.value(row) {
            Ok(Datum::Null) | Err(_) if !self.schema.is_optional => self.schema.placeholder(),
            Ok(value) => value,
            Err(_) => Datum::Null,
        }
    }
}

/// A type of the package `io.debezium.data`.
pub fn debezium_data(ty: Type, name: &str) -> Schema {
    Schema::logical(ty, format!("io.debezium.data.{name}"))
}

/// A type of the package `io.debezium.time`.
pub fn debezium_time(ty: Type, name: &str) -> Schema {
    Schema::logical(ty, format!("io.debezium.time.{name}"))
}

/// Collects what one of the writers of [`pipeline_api::text`] appends.
pub fn to_text(write: impl FnOnce(&mut Vec<u8>)) -> String {
    let mut out = Vec::new();
    write(&mut out);
    String::from_utf8_lossy(&out).into_owned()
}
