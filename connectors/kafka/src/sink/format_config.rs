//! Reads `value.format`, and the settings of Debezium's own formats.

use pipeline_api::{Options, Problem};
use pipeline_formats::ValueFormat;
use pipeline_formats::connect::{
    BINARY_MODE, BINARY_MODES, BinaryMode, ConnectFormat, DECIMAL_MODE, DECIMAL_MODES, DecimalMode, Encoding,
    HandlingModes, TIME_MODE, TIME_MODES, TimeMode, UnsignedMode,
};

const UNSIGNED_MODE: &str = "bigint.unsigned.handling.mode";
const SCHEMAS: &str = "connect-json.schemas.enable";
pub const TOMBSTONES: &str = "tombstones.on.delete";

const UNSIGNED_MODES: &[(&str, UnsignedMode)] = &[("long", UnsignedMode::Long), ("precise", UnsignedMode::Precise)];

pub struct FormatConfig {
    pub format: ValueFormat,
    /// One of Debezium's own formats, which then stands in for `format`.
    pub connect: Option<ConnectFormat>,
}

/// The value of `value.format`.
#[derive(Clone, Copy)]
enum Choice {
    Schemaless(ValueFormat),
    Connect(Encoding),
}

impl FormatConfig {
    pub fn read(options: &mut Options) -> Self {
        let has_schemas = options.flag(SCHEMAS).unwrap_or(true);
        let choices = [
            ("debezium-json", Choice::Schemaless(ValueFormat::DebeziumJson)),
            ("json", Choice::Schemaless(ValueFormat::Json)),
            ("canal-json", Choice::Schemaless(ValueFormat::CanalJson)),
            ("connect-json", Choice::Connect(if has_schemas { Encoding::JsonWithSchemas } else { Encoding::Json })),
            ("avro-confluent", Choice::Connect(Encoding::Avro)),
        ];
        let choice = options.choice("value.format", &choices).unwrap_or(Choice::Schemaless(ValueFormat::DebeziumJson));
        let modes = read_modes(options);
        note_unused_keys(options, choice);

        match choice {
            Choice::Schemaless(format) => Self { format, connect: None },
            Choice::Connect(encoding) => {
                refuse_outbox_columns(options);
                Self { format: ValueFormat::DebeziumJson, connect: Some(ConnectFormat { encoding, modes }) }
            }
        }
    }
}

fn read_modes(options: &mut Options) -> HandlingModes {
    HandlingModes {
        decimal: options.choice(DECIMAL_MODE, DECIMAL_MODES).unwrap_or(DecimalMode::Precise),
        time: options.choice(TIME_MODE, TIME_MODES).unwrap_or(TimeMode::Adaptive),
        binary: options.choice(BINARY_MODE, BINARY_MODES).unwrap_or(BinaryMode::Bytes),
        unsigned: options.choice(UNSIGNED_MODE, UNSIGNED_MODES).unwrap_or(UnsignedMode::Long),
    }
}

fn note_unused_keys(options: &mut Options, choice: Choice) {
    let unused: &[&str] = match choice {
        Choice::Schemaless(_) => &[DECIMAL_MODE, TIME_MODE, BINARY_MODE, UNSIGNED_MODE, SCHEMAS, TOMBSTONES],
        Choice::Connect(Encoding::Avro) => &[SCHEMAS],
        Choice::Connect(Encoding::Json | Encoding::JsonWithSchemas) => &[],
    };
    for key in unused {
        if options.has(key) {
            options.report(key, Problem::note(format!("`{key}` has no effect with this `value.format`")));
        }
    }
}

fn refuse_outbox_columns(options: &mut Options) {
    if let Some(key) = ["topic-column", "key-column", "value-column"].into_iter().find(|key| options.has(key)) {
        let problem = Problem::error(format!("`{key}` does not go with Debezium's formats"));
        options.report(key, problem.fix("remove `value.format`"));
    }
}
