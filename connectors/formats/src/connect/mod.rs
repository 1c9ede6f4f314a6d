//! Debezium's own records: Kafka Connect's schemas and values, written as JSON or as Confluent's Avro.
//!
//! - `format` has the settings, which are Debezium's.
//! - `schema` has Connect's data model.
//! - `convert` gives each column its Connect schema and values.
//! - `envelope` has what Debezium puts around the rows.
//! - `json` and `avro` do what Connect's converters of those names do.
//! - `encoder` puts these together for one batch.

mod avro;
mod convert;
mod encoder;
mod envelope;
mod format;
mod json;
mod schema;

pub use avro::adjust_name as avro_name;
pub(crate) use convert::{INFINITY_MILLIS, NEGATIVE_INFINITY_MILLIS};
pub use encoder::{ConnectEncoder, TopicUse, clashing_avro_names};
pub use envelope::SourceInfo;
pub use format::{
    BINARY_MODE, BINARY_MODES, BinaryMode, ConnectFormat, DECIMAL_MODE, DECIMAL_MODES, DecimalMode, Encoding,
    HandlingModes, TIME_MODE, TIME_MODES, TimeMode, UnsignedMode,
};
