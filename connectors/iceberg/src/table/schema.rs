//! A table's columns as Iceberg fields, and its rows in Iceberg's types.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Date32Type, Decimal128Type, Time64MicrosecondType, TimestampMicrosecondType};
use arrow_array::{Array, ArrayRef, RecordBatch};
use iceberg::spec::{ListType, NestedField, PrimitiveType, Schema, Type};
use pipeline_api::calendar::MICROS_PER_DAY;
use pipeline_api::special::{DateValue, DecimalValue, TimestampValue};
use pipeline_api::{ChangeBatch, ColumnType, Error, Result, RowError, TableSchema, special, text};

use crate::OrFatal;

/// Holds [`FieldIds`] as JSON. It is what lets a renamed column keep its field.
pub const FIELDS_PROPERTY: &str = "pipeline.fields";
/// The field id of each column id.
pub type FieldIds = BTreeMap<u32, i32>;

/// Holds the [`FieldIds`] of a schema that is no longer the current one, for a rewind.
pub fn former_fields_property(schema_id: i32) -> String {
    format!("{FIELDS_PROPERTY}.{schema_id}")
}

/// 0001-01-01, which is before the range that MySQL supports and within that of every reader.
const STAND_IN_DAY: i32 = -719_162;

/// A list's element takes the next id.
fn field_type(ty: &ColumnType, last_id: &mut i32) -> Type {
    Type::Primitive(match ty {
        ColumnType::Boolean => PrimitiveType::Boolean,
        ColumnType::Int16 | ColumnType::Int32 => PrimitiveType::Int,
        ColumnType::Int64 => PrimitiveType::Long,
        ColumnType::Float32 => PrimitiveType::Float,
        ColumnType::Float64 => PrimitiveType::Double,
        ColumnType::Decimal { precision, scale } => {
            PrimitiveType::Decimal { precision: (*precision).into(), scale: (*scale).into() }
        }
        ColumnType::Text => PrimitiveType::String,
        ColumnType::Bytes => PrimitiveType::Binary,
        ColumnType::Date => PrimitiveType::Date,
        ColumnType::Time => PrimitiveType::Time,
        ColumnType::Timestamp => PrimitiveType::Timestamp,
        ColumnType::TimestampTz => PrimitiveType::Timestamptz,
        ColumnType::Array(element) => {
            *last_id += 1;
            let id = *last_id;
            return Type::List(ListType::new(
                NestedField::list_element(id, field_type(element, last_id), false).into(),
            ));
        }
    })
}

/// The type that a field must have to hold `ty` too, if Iceberg allows that change.
fn promoted(old: &Type, ty: &ColumnType) -> Option<Type> {
    use PrimitiveType::{Decimal, Double, Float, Int, Long};
    if let (Type::List(list), ColumnType::Array(element)) = (old, ty) {
        let element =
            NestedField::list_element(list.element_field.id, promoted(&list.element_field.field_type, element)?, false);
        return Some(Type::List(ListType::new(element.into())));
    }
    let new = field_type(ty, &mut 0);
    match (old.as_primitive_type()?, new.as_primitive_type()?) {
        (Int, Long) | (Float, Double) => Some(new),
        (Long, Int) => Some(old.clone()),
        (Decimal { precision: had, scale }, Decimal { precision, scale: same }) if scale == same => {
            Some(if precision > had { new } else { old.clone() })
        }
        (had, has) => (had == has).then_some(new),
    }
}

pub fn holds(field: &Type, ty: &ColumnType) -> bool {
    promoted(field, ty).as_ref() == Some(field)
}

pub fn can_retype(from: &ColumnType, to: &ColumnType) -> bool {
    promoted(&field_type(from, &mut 0), to).is_some()
}

/// An existing table's schema, with what is needed to change it.
pub struct Existing<'a> {
    pub schema: &'a Schema,
    pub field_ids: FieldIds,
    pub last_id: i32,
    /// A field that cannot take its column's new type gives way to a new one.
    pub may_replace: bool,
}

/// The Iceberg schema for `table`, with one field for each column in order.
pub fn derive(table: &TableSchema, existing: Option<&Existing>) -> Result<(Schema, FieldIds)> {
    // A new table's fields are numbered as the catalog will number them: columns first, then the elements of lists.
    let mut last_id = existing.map_or(table.columns.len() as i32, |existing| existing.last_id);
    let mut fields = Vec::new();
    for (index, column) in table.columns.iter().enumerate() {
        let old = existing.and_then(|existing| existing.schema.field_by_id(*existing.field_ids.get(&column.id)?));
        let kept = old.and_then(|old| Some((old, promoted(&old.field_type, &column.ty)?)));
        let mut field = match (existing, kept) {
            (None, _) => NestedField::new(index as i32 + 1, "", field_type(&column.ty, &mut last_id), !column.nullable),
            (_, Some((old, ty))) => NestedField { field_type: Box::new(ty), ..(**old).clone() },
            (Some(existing), None) if old.is_none() || existing.may_replace => {
                last_id += 1;
                NestedField::optional(last_id, "", field_type(&column.ty, &mut last_id))
            }
            (Some(_), None) => {
                let id = &table.id;
                let name = &column.name;
                let ty = &column.ty;
                return Err(Error::fatal(format!(
                    "Iceberg cannot change column {name} to {ty}. `pipeline resnapshot FILE {id}` lets the next run replace \
                     the column and fill it again"
                )));
            }
        };
        field.name.clone_from(&column.name);
        field.required &= !column.nullable;
        fields.push(Arc::new(field));
    }
    let can_identify = |&index: &usize| {
        let field: &NestedField = &fields[index];
        field.required && field.field_type.is_primitive() && !field.field_type.is_floating_type()
    };
    let identifiers: Vec<i32> =
        table.key.iter().filter(|_| table.key.iter().all(can_identify)).map(|&index| fields[index].id).collect();
    let field_ids = table.columns.iter().zip(&fields).map(|(column, field)| (column.id, field.id)).collect();
    Ok((Schema::builder().with_fields(fields).with_identifier_field_ids(identifiers).build().or_fatal()?, field_ids))
}

/// The rows in the types of `target`. They must have passed [`unfit_rows`].
pub fn convert(table: &TableSchema, rows: &RecordBatch, target: &arrow_schema::SchemaRef) -> Result<RecordBatch> {
    let mut arrays = Vec::new();
    for (index, (array, field)) in rows.columns().iter().zip(target.fields()).enumerate() {
        let is_array = matches!(table.columns[index].ty, ColumnType::Array(_));
        arrays.push(arrow_cast::cast(if is_array { special::array_parts(array).0 } else { array }, field.data_type())?);
    }
    Ok(RecordBatch::try_new(target.clone(), arrays)?)
}

/// The batch's rows, with [`STAND_IN_DAY`] for each date that is in no calendar. It warns once, and then sets `has_warned`.
pub fn with_valid_dates(batch: &ChangeBatch, has_warned: &mut bool) -> Result<RecordBatch> {
    let mut arrays = batch.rows.columns().to_vec();
    for (column, array) in batch.schema.columns.iter().zip(&mut arrays) {
        let (row, replaced): (usize, ArrayRef) = match column.ty {
            ColumnType::Date => {
                let dates = array.as_primitive::<Date32Type>();
                let is_invalid = |cell: i32| DateValue::from_cell(cell).is_invalid();
                let Some(row) = dates.values().iter().position(|days| is_invalid(*days)) else { continue };
                (row, Arc::new(dates.unary::<_, Date32Type>(|days| if is_invalid(days) { STAND_IN_DAY } else { days })))
            }
            ColumnType::Timestamp | ColumnType::TimestampTz => {
                let times = array.as_primitive::<TimestampMicrosecondType>();
                let is_invalid = |cell: i64| TimestampValue::from_cell(cell).is_invalid();
                let Some(row) = times.values().iter().position(|micros| is_invalid(*micros)) else { continue };
                let replace =
                    |micros| if is_invalid(micros) { i64::from(STAND_IN_DAY) * MICROS_PER_DAY } else { micros };
                (row, Arc::new(times.unary::<_, TimestampMicrosecondType>(replace).with_data_type(column.ty.arrow())))
            }
            _ => continue,
        };
        if !std::mem::replace(has_warned, true) {
            let place = batch.describe_row(row);
            let value = text::value(&column.ty, array, row);
            tracing::warn!(
                "{place}, column {}: Iceberg has no date {value}, and gets 0001-01-01 for this and any like it. \
                 The source's `text-columns` keeps them as they are",
                column.name
            );
        }
        *array = replaced;
    }
    Ok(RecordBatch::try_new(batch.rows.schema(), arrays)?)
}

/// The changes with a value that Iceberg cannot hold. Of an old row, only the key counts.
pub fn unfit_rows(batch: &ChangeBatch) -> Vec<RowError> {
    let mut unfit = Vec::new();
    for (index, (column, array)) in batch.schema.columns.iter().zip(batch.rows.columns()).enumerate() {
        let is_key = batch.schema.key.contains(&index);
        let rows = unfit_values(&column.ty, array, is_key);
        if rows.is_empty() {
            continue;
        }
        let counted = batch.iter().filter(|change| is_key || change.new.is_some()).map(|change| change.key_row());
        unfit.extend(counted.filter(|row| rows.binary_search(row).is_ok()).map(|row| {
            let cause = format!("{:.100} does not fit Iceberg's {}", text::value(&column.ty, array, row), column.ty);
            let fix = format!(
                "add the column to the source's `text-columns`, then use `pipeline resnapshot FILE {}`",
                batch.schema.id
            );
            RowError::new(row, &column.name, cause).fix(fix)
        }));
    }
    unfit
}

/// Outside a key, a date that is in no calendar has a stand-in. In one, two keys would become one.
fn unfit_values(ty: &ColumnType, array: &dyn Array, is_key: bool) -> Vec<usize> {
    fn rows_where<T: Copy>(array: &dyn Array, values: &[T], is_unfit: impl Fn(T) -> bool) -> Vec<usize> {
        (0..values.len()).filter(|&row| is_unfit(values[row]) && array.is_valid(row)).collect()
    }

    match ty {
        ColumnType::Decimal { .. } => rows_where(array, array.as_primitive::<Decimal128Type>().values(), |cell| {
            DecimalValue::from_cell(cell).is_nan()
        }),
        ColumnType::Date => rows_where(array, array.as_primitive::<Date32Type>().values(), |cell| {
            is_key && DateValue::from_cell(cell).is_invalid()
        }),
        ColumnType::Time => rows_where(array, array.as_primitive::<Time64MicrosecondType>().values(), |micros| {
            !(0..MICROS_PER_DAY).contains(&micros)
        }),
        ColumnType::Timestamp | ColumnType::TimestampTz => {
            rows_where(array, array.as_primitive::<TimestampMicrosecondType>().values(), |cell| {
                match TimestampValue::from_cell(cell) {
                    TimestampValue::Far { .. } => true,
                    TimestampValue::Invalid { .. } => is_key,
                    TimestampValue::Micros(_) | TimestampValue::Infinity | TimestampValue::NegativeInfinity => false,
                }
            })
        }
        ColumnType::Array(element) => {
            let (lists, spellings) = special::array_parts(array);
            let has_unfit = |values: &dyn Array| !unfit_values(element, values, false).is_empty();
            let has_any = has_unfit(lists.values());
            (0..lists.len()).filter(|&row| spellings.is_valid(row) || has_any && has_unfit(&lists.value(row))).collect()
        }
        _ => Vec::new(),
    }
}
