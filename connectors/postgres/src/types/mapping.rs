//! Which column type each of PostgreSQL's built-in types becomes. Any type that is not named here arrives as its text.
//!
//! A *typmod* is the number in which PostgreSQL packs a type's length, precision and scale. It is -1 if none is declared.

use pipeline_api::{ColumnType, LogicalType};
use tokio_postgres::types::{Kind, Type};

/// PostgreSQL adds this to the typmod of a `numeric` or a `char`.
const TYPMOD_OFFSET: i32 = 4;
const MAX_DECIMAL_DIGITS: i32 = 38;
/// The digits of a second that a time has if it declares none.
const DEFAULT_FRACTION_DIGITS: u8 = 6;

/// The column type of a type that is neither a domain nor an array.
pub fn scalar_type(oid: u32, typmod: i32) -> ColumnType {
    match Type::from_oid(oid) {
        Some(Type::BOOL) => ColumnType::Boolean,
        Some(Type::INT2) => ColumnType::Int16,
        Some(Type::INT4) => ColumnType::Int32,
        Some(Type::INT8 | Type::OID) => ColumnType::Int64,
        Some(Type::FLOAT4) => ColumnType::Float32,
        Some(Type::FLOAT8) => ColumnType::Float64,
        Some(Type::NUMERIC) => decimal_type(typmod).unwrap_or(ColumnType::Text),
        Some(Type::BYTEA) => ColumnType::Bytes,
        Some(Type::DATE) => ColumnType::Date,
        Some(Type::TIME) => ColumnType::Time,
        Some(Type::TIMESTAMP) => ColumnType::Timestamp,
        Some(Type::TIMESTAMPTZ) => ColumnType::TimestampTz,
        _ => ColumnType::Text,
    }
}

/// The logical type of a built-in type. An array has the logical type of its elements.
pub fn logical_type(oid: u32, typmod: i32) -> Option<LogicalType> {
    let declared = Type::from_oid(oid)?;
    let scalar = match declared.kind() {
        Kind::Array(element) => element.clone(),
        _ => declared,
    };
    Some(match scalar {
        Type::TIME | Type::TIMESTAMP | Type::TIMESTAMPTZ => {
            LogicalType::Fraction(u8::try_from(typmod).unwrap_or(DEFAULT_FRACTION_DIGITS))
        }
        Type::NUMERIC => LogicalType::Numeric(NumericSize::of(typmod).map(|size| (size.precision as u32, size.scale))),
        Type::BIT | Type::VARBIT => LogicalType::Bits(u32::try_from(typmod).unwrap_or(i32::MAX as u32)),
        Type::JSON | Type::JSONB => LogicalType::Json,
        Type::UUID => LogicalType::Uuid,
        Type::BPCHAR => padded_type(typmod),
        Type::XML => LogicalType::Xml,
        Type::INTERVAL => LogicalType::Interval,
        Type::TIMETZ => LogicalType::ZonedTime,
        _ => return None,
    })
}

/// The name of a built-in type that is not an array, with the size of a number or a time.
pub fn builtin_name(oid: u32, typmod: i32) -> Option<String> {
    let ty = Type::from_oid(oid).filter(|ty| *ty.kind() == Kind::Simple)?;
    Some(match (&ty, NumericSize::of(typmod)) {
        (&Type::NUMERIC, Some(size)) => format!("numeric({},{})", size.precision, size.scale),
        (&(Type::TIME | Type::TIMESTAMP | Type::TIMESTAMPTZ), _) if typmod >= 0 => format!("{}({typmod})", ty.name()),
        (&Type::BPCHAR, _) => "character".to_owned(),
        _ => ty.name().to_owned(),
    })
}

/// The logical type of a `char(n)`.
pub fn padded_type(typmod: i32) -> LogicalType {
    LogicalType::Padded(declared_length(typmod))
}

/// The n of a `char(n)` or a `varchar(n)`.
pub fn declared_length(typmod: i32) -> Option<u32> {
    u32::try_from(typmod - TYPMOD_OFFSET).ok()
}

/// Whether the old values have the same text after a column has gone from one type to the other with no rewrite.
pub fn keeps_text_form(old_oid: u32, new_oid: u32) -> bool {
    let is_text = |oid| oid == Type::TEXT.oid() || oid == Type::VARCHAR.oid();
    let is_bits = |oid| oid == Type::BIT.oid() || oid == Type::VARBIT.oid();
    old_oid == new_oid || (is_text(old_oid) && is_text(new_oid)) || (is_bits(old_oid) && is_bits(new_oid))
}

/// What a `numeric` declares.
pub struct NumericSize {
    pub precision: i32,
    /// The scale may be negative, or greater than the precision.
    pub scale: i32,
}

impl NumericSize {
    pub fn of(typmod: i32) -> Option<Self> {
        if typmod < TYPMOD_OFFSET {
            return None;
        }
        let packed = typmod - TYPMOD_OFFSET;
        // The scale is in the low 11 bits, with a sign.
        Some(Self { precision: packed >> 16, scale: ((packed & 0x7ff) ^ 1024) - 1024 })
    }
}

/// Returns `None` for a `numeric` that declares no precision, or has more digits than a decimal can.
fn decimal_type(typmod: i32) -> Option<ColumnType> {
    let declared = NumericSize::of(typmod)?;
    let precision = (declared.precision - declared.scale.min(0)).max(declared.scale);
    let scale = declared.scale.max(0);
    let fits = (1..=MAX_DECIMAL_DIGITS).contains(&precision);
    fits.then_some(ColumnType::Decimal { precision: precision as u8, scale: scale as u8 })
}
