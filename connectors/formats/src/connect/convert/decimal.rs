//! Converts exact numbers as `decimal.handling.mode` says.

use arrow_array::Array;
use arrow_array::cast::AsArray;
use arrow_array::types::Decimal128Type;
use num_bigint::BigInt;
use pipeline_api::text;

use super::converter::{Converter, debezium_data, to_text};
use crate::connect::format::DecimalMode;
use crate::connect::schema::{DECIMAL, Datum, Field, Schema, Type};

/// The declared size of a decimal column. On PostgreSQL the scale may be negative.
#[derive(Clone, Copy)]
pub struct Size {
    pub precision: u32,
    pub scale: i32,
}

/// Converts MySQL's BIGINT UNSIGNED, which arrives as a decimal, to a signed number.
pub fn unsigned_as_long(array: &dyn Array) -> Converter<'_> {
    Converter::fallible(array, Schema::of(Type::Int64), move |row| {
        match array.as_primitive::<Decimal128Type>().value(row).try_into() {
            Ok(number) => Ok(Datum::Integer(number)),
            Err(_) => Err("it is past the largest int64; set `bigint.unsigned.handling.mode: precise`"),
        }
    })
}

pub fn from_cells(array: &dyn Array, precision: u8, scale: u8, mode: DecimalMode) -> Converter<'_> {
    let cells = array.as_primitive::<Decimal128Type>();
    let size = Size { precision: precision.into(), scale: scale.into() };
    from_text(array, Some(size), mode, move |row| to_text(|out| text::decimal(cells.value(row), scale, out)))
}

/// `text_of` gives a row's number as text. With no `size`, each value has its own scale.
pub fn from_text<'a>(
    array: &'a dyn Array,
    size: Option<Size>,
    mode: DecimalMode,
    text_of: impl Fn(usize) -> String + Send + Sync + 'a,
) -> Converter<'a> {
    match (mode, size) {
        (DecimalMode::Double, _) => {
            let convert = move |row| Datum::Double(text_of(row).parse().unwrap_or(f64::NAN));
            Converter::infallible(array, Schema::of(Type::Double), convert)
        }
        (DecimalMode::String, _) => {
            Converter::infallible(array, Schema::of(Type::String), move |row| as_string(text_of(row)))
        }
        (DecimalMode::Precise, Some(Size { precision, scale })) => {
            // The text of a number with a negative scale has those zeros among its digits.
            let schema = Schema::logical(Type::Bytes, DECIMAL)
                .with_parameter("scale", scale.max(0))
                .with_parameter("connect.decimal.precision", precision as i32 - scale.min(0));
            Converter::fallible(array, schema, move |row| Ok(BigDecimal::parse(&text_of(row))?.unscaled_bytes()))
        }
        (DecimalMode::Precise, None) => {
            let fields =
                vec![Field::new("scale", Schema::of(Type::Int32)), Field::new("value", Schema::of(Type::Bytes))];
            Converter::fallible(array, debezium_data(Type::Struct(fields), "VariableScaleDecimal"), move |row| {
                let number = BigDecimal::parse(&text_of(row))?.without_trailing_zeros();
                Ok(Datum::List(vec![Datum::Integer(number.scale.into()), number.unscaled_bytes()]))
            })
        }
    }
}

/// Debezium has its own words for the values that are not finite.
fn as_string(number: String) -> Datum<'static> {
    Datum::Text(match number.as_str() {
        "NaN" => "NAN".into(),
        "Infinity" => "POSITIVE_INFINITY".into(),
        "-Infinity" => "NEGATIVE_INFINITY".into(),
        _ => number.into(),
    })
}

/// A number of any size, as Java's class of this name holds it.
struct BigDecimal {
    /// The digits without their point.
    unscaled: BigInt,
    /// How many of the digits stand after the point.
    scale: i32,
}

impl BigDecimal {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        match format!("{whole}{fraction}").parse() {
            Ok(unscaled) => Ok(Self { unscaled, scale: fraction.len() as i32 }),
            Err(_) => Err("it is not a finite number; set `decimal.handling.mode` to string or double"),
        }
    }

    /// Zeros before the point go too, and make the scale negative.
    fn without_trailing_zeros(mut self) -> Self {
        if self.unscaled == BigInt::ZERO {
            return Self { scale: 0, ..self };
        }
        while &self.unscaled % 10 == BigInt::ZERO {
            self.unscaled /= 10;
            self.scale -= 1;
        }
        self
    }

    fn unscaled_bytes(&self) -> Datum<'static> {
        Datum::Bytes(self.unscaled.to_signed_bytes_be().into())
    }
}
