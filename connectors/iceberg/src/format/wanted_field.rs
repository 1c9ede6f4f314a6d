//! A field to read, and what stands in for it in a file that is older than the field.

use arrow_array::{Array, ArrayRef, UInt32Array, new_null_array};
use arrow_schema::DataType;
use pipeline_api::{ColumnType, Result, cast, nested};

#[derive(Clone)]
pub struct WantedField {
    pub id: i32,
    /// The type in which the field is wanted.
    pub ty: DataType,
    /// The fields that held the column under its earlier types, newest first.
    pub formers: Vec<FormerField>,
    /// The one value of a file that has none of those either, in the last former field's type. Without it, that is NULL.
    pub default: Option<ArrayRef>,
}

#[derive(Clone)]
pub struct FormerField {
    pub id: i32,
    pub from: ColumnType,
    pub to: ColumnType,
}

impl WantedField {
    pub fn new(id: i32, ty: DataType) -> Self {
        Self { id, ty, formers: Vec::new(), default: None }
    }

    /// The index of a file's column for this field, and the former field that it is, if it is one.
    pub(super) fn find(&self, index_of: impl Fn(i32) -> Option<usize>) -> Option<(usize, Option<&FormerField>)> {
        let former = || self.formers.iter().find_map(|former| Some((index_of(former.id)?, Some(former))));
        index_of(self.id).map(|index| (index, None)).or_else(former)
    }

    /// The values of a file that has no column for this field.
    pub(super) fn absent(&self, rows: usize) -> Result<ArrayRef> {
        let value = match (&self.default, self.formers.last()) {
            (None, _) => return Ok(new_null_array(&self.ty, rows)),
            (Some(value), Some(former)) => self.convert(former, value)?,
            (Some(value), None) => arrow_cast::cast(value, &self.ty)?,
        };
        Ok(arrow_select::take::take(&value, &UInt32Array::from(vec![0; rows]), None)?)
    }

    /// A value that does not fit becomes NULL. See [`crate::table::unconverted`] for where it is kept.
    pub fn convert(&self, former: &FormerField, values: &ArrayRef) -> Result<ArrayRef> {
        if let Some(converted) = self.convert_all(former, values) {
            return Ok(converted);
        }
        let mut rows = Vec::new();
        for row in 0..values.len() as u32 {
            // A slice of a list would still have every row's elements.
            let value = arrow_select::take::take(values, &UInt32Array::from(vec![row]), None)?;
            rows.push(self.convert_all(former, &value).unwrap_or_else(|| new_null_array(&self.ty, 1)));
        }
        Ok(arrow_select::concat::concat(&rows.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
    }

    fn convert_all(&self, former: &FormerField, values: &ArrayRef) -> Option<ArrayRef> {
        if values.null_count() == values.len() {
            return Some(new_null_array(&self.ty, values.len()));
        }
        let values = nested::reshape(values, &former.from.arrow()).ok()?;
        nested::reshape(&nested::convert(&values, &former.from, &former.to, &convert_exactly)?, &self.ty).ok()
    }
}

/// Text fits any type that spells it the same again. Arrow would also take a number for a time, which is a guess.
fn convert_exactly(values: &ArrayRef, from: &ColumnType, to: &ColumnType) -> Option<ArrayRef> {
    (*from == ColumnType::Text || cast::is_convertible(from, to)).then(|| cast::convert(values, from, to))?
}
