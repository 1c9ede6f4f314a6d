//! The settings that decide the form of Debezium's records.

pub const DECIMAL_MODE: &str = "decimal.handling.mode";
pub const TIME_MODE: &str = "time.precision.mode";
pub const BINARY_MODE: &str = "binary.handling.mode";

pub const DECIMAL_MODES: &[(&str, DecimalMode)] =
    &[("precise", DecimalMode::Precise), ("double", DecimalMode::Double), ("string", DecimalMode::String)];
pub const TIME_MODES: &[(&str, TimeMode)] = &[
    ("adaptive", TimeMode::Adaptive),
    ("adaptive_time_microseconds", TimeMode::AdaptiveMicroseconds),
    ("connect", TimeMode::Connect),
    ("isostring", TimeMode::IsoString),
    ("microseconds", TimeMode::Microseconds),
    ("nanoseconds", TimeMode::Nanoseconds),
];
pub const BINARY_MODES: &[(&str, BinaryMode)] = &[
    ("bytes", BinaryMode::Bytes),
    ("base64", BinaryMode::Base64),
    ("base64-url-safe", BinaryMode::Base64UrlSafe),
    ("hex", BinaryMode::Hex),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ConnectFormat {
    pub encoding: Encoding,
    pub modes: HandlingModes,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    /// JSON of the payload alone.
    Json,
    /// JSON in which each key and value is an object of `schema` and `payload`.
    JsonWithSchemas,
    /// Avro, after the id that a schema registry has given to the schema.
    Avro,
}

/// Which Connect type a column gets, where Debezium offers a choice.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HandlingModes {
    pub decimal: DecimalMode,
    pub time: TimeMode,
    pub binary: BinaryMode,
    pub unsigned: UnsignedMode,
}

/// Debezium's `decimal.handling.mode`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DecimalMode {
    Precise,
    Double,
    String,
}

/// Debezium's `time.precision.mode`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TimeMode {
    /// The unit follows from the column's precision.
    Adaptive,
    /// The unit follows from the column's precision, but a time of day is always in microseconds.
    AdaptiveMicroseconds,
    /// Connect's own types are used, which count milliseconds.
    Connect,
    IsoString,
    Microseconds,
    Nanoseconds,
}

/// Debezium's `binary.handling.mode`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BinaryMode {
    Bytes,
    Base64,
    Base64UrlSafe,
    Hex,
}

/// Debezium's `bigint.unsigned.handling.mode`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum UnsignedMode {
    Long,
    Precise,
}
