//! Reads the names of types.

use pipeline_core::ColumnType;

use crate::suggest::did_you_mean;

/// The names that are offered for a misspelt type.
const SUGGESTED_TYPES: &str =
    "BOOLEAN TINYINT SMALLINT INT BIGINT FLOAT DOUBLE DECIMAL STRING BYTES DATE TIME TIMESTAMP TIMESTAMP_LTZ";

#[derive(Debug)]
pub struct TypeError {
    /// The type's text is to follow this.
    pub message: &'static str,
    pub fix: String,
}

/// Reads a type by its name in Flink. Lengths and the precision of times are accepted, and have no effect.
pub fn parse_type(text: &str) -> Result<ColumnType, TypeError> {
    let upper = text.trim().to_uppercase();
    if let Some(element) = upper.strip_prefix("ARRAY<").and_then(|rest| rest.strip_suffix('>'))
        && !element.contains('<')
    {
        return Ok(ColumnType::Array(Box::new(parse_type(element)?)));
    }

    // The sizes may stand inside the name, as in TIMESTAMP(3) WITH TIME ZONE.
    let mut name = upper.clone();
    let mut sizes = "";
    if let Some((before, rest)) = upper.split_once('(')
        && let Some((inside, after)) = rest.split_once(')')
    {
        name = format!("{}{after}", before.trim_end());
        sizes = inside;
    }

    Ok(match name.as_str() {
        "BOOLEAN" | "BOOL" => ColumnType::Boolean,
        "TINYINT" | "SMALLINT" => ColumnType::Int16,
        "INT" | "INTEGER" => ColumnType::Int32,
        "BIGINT" => ColumnType::Int64,
        "FLOAT" | "REAL" => ColumnType::Float32,
        "DOUBLE" | "DOUBLE PRECISION" => ColumnType::Float64,
        "STRING" | "VARCHAR" | "CHAR" | "TEXT" => ColumnType::Text,
        "BYTES" | "BINARY" | "VARBINARY" => ColumnType::Bytes,
        "DATE" => ColumnType::Date,
        "TIME" => ColumnType::Time,
        "TIMESTAMP" | "TIMESTAMP WITHOUT TIME ZONE" => ColumnType::Timestamp,
        "TIMESTAMP_LTZ" | "TIMESTAMPTZ" | "TIMESTAMP WITH LOCAL TIME ZONE" | "TIMESTAMP WITH TIME ZONE" => {
            ColumnType::TimestampTz
        }
        "DECIMAL" | "NUMERIC" | "DEC" => decimal(sizes).ok_or_else(|| {
            let fix = "give it 1 to 38 digits, and no more than that after the point";
            TypeError { message: "there is no type", fix: fix.to_owned() }
        })?,
        _ => return Err(TypeError { message: "unknown type", fix: did_you_mean(&name, SUGGESTED_TYPES.split(' ')) }),
    })
}

/// Reads what stands in the brackets of a DECIMAL. As in Flink, the default is `10, 0`.
fn decimal(sizes: &str) -> Option<ColumnType> {
    let sizes = if sizes.is_empty() { "10" } else { sizes };
    let (precision, scale) = sizes.split_once(',').unwrap_or((sizes, "0"));
    let precision: u8 = precision.trim().parse().ok()?;
    let scale: u8 = scale.trim().parse().ok()?;
    let is_valid = (1..=38).contains(&precision) && scale <= precision;
    is_valid.then_some(ColumnType::Decimal { precision, scale })
}
