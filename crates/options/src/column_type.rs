//! Reads the names of types.

use pipeline_core::{ColumnType, RowField};

use crate::suggest::did_you_mean;

/// The names that are offered for a misspelt type.
const SUGGESTED_TYPES: &str =
    "BOOLEAN TINYINT SMALLINT INT BIGINT FLOAT DOUBLE DECIMAL STRING BYTES DATE TIME TIMESTAMP TIMESTAMP_LTZ JSON";

#[derive(Debug)]
pub struct TypeError {
    /// The type's text is to follow this.
    pub message: &'static str,
    pub fix: String,
}

/// Reads a type by its name in Flink. Lengths and the precision of times are accepted, and have no effect.
pub fn parse_type(text: &str) -> Result<ColumnType, TypeError> {
    parse_nested(text, 0)
}

/// `depth` is the number of types that this one stands in.
fn parse_nested(text: &str, depth: usize) -> Result<ColumnType, TypeError> {
    let text = text.trim();
    let Some((kind, inside)) = split_brackets(text) else { return parse_scalar(text) };
    if depth == ColumnType::MAX_DEPTH {
        let fix = format!("nest up to {depth} levels, and declare what lies deeper as JSON");
        return Err(TypeError { message: "too deep a type:", fix });
    }

    let invalid = |fix: &str| TypeError { message: "there is no type", fix: fix.to_owned() };
    let parse_part = |part: &str| parse_nested(part, depth + 1);
    match (kind.as_str(), &split_at_commas(inside)[..]) {
        ("ARRAY", [element]) => Ok(ColumnType::array(parse_part(element)?)),
        ("MAP", [key, value]) => match parse_part(key)? {
            key if key.is_nested() || key.is_float() => Err(invalid("give a MAP plain keys, such as STRING or INT")),
            key => Ok(ColumnType::map(key, parse_part(value)?)),
        },
        ("ROW", parts) => {
            let mut fields = Vec::<RowField>::new();
            for part in parts {
                let (name, ty) = split_name(part).ok_or_else(|| invalid("give each field a name and a type"))?;
                if fields.iter().any(|field| field.name == name) {
                    return Err(invalid(&format!("remove one of the two fields named `{name}`")));
                }
                fields.push(RowField { name, ty: parse_part(ty)? });
            }
            Ok(ColumnType::Row(fields))
        }
        _ => Err(invalid("write ARRAY<INT>, MAP<STRING, INT> or ROW<id INT, name STRING>")),
    }
}

/// The word before the brackets of a nested type, in upper case, and what stands in them.
fn split_brackets(text: &str) -> Option<(String, &str)> {
    let (kind, rest) = text.split_at(text.find(['<', '('])?);
    let kind = kind.trim().to_uppercase();
    let in_angles = rest.strip_prefix('<').and_then(|rest| rest.strip_suffix('>'));
    let in_parentheses = || rest.strip_prefix('(')?.strip_suffix(')').filter(|_| kind == "ROW");
    let inside = in_angles.or_else(in_parentheses)?;
    Some((kind, inside))
}

/// Splits at the commas that are outside brackets and quotes.
fn split_at_commas(text: &str) -> Vec<&str> {
    let mut depth = 0;
    let mut quote = None;
    let is_separator = |character: char| {
        match (quote, character) {
            (None, '`' | '"') => quote = Some(character),
            (None, '<' | '(') => depth += 1,
            (None, '>' | ')') => depth -= 1,
            _ if quote == Some(character) => quote = None,
            _ => {}
        }
        character == ',' && depth == 0 && quote.is_none()
    };
    text.split(is_separator).collect()
}

/// Takes a field's name from the front of its type. Within quotes, a doubled quote stands for one.
fn split_name(text: &str) -> Option<(String, &str)> {
    let text = text.trim();
    let Some(quote) = text.chars().next().filter(|first| matches!(first, '`' | '"')) else {
        return text.split_once(char::is_whitespace).map(|(name, ty)| (name.to_owned(), ty));
    };
    let mut parts = Vec::new();
    let mut rest = text;
    while let Some(inner) = rest.strip_prefix(quote) {
        let (part, after) = inner.split_once(quote)?;
        parts.push(part);
        rest = after;
    }
    Some((parts.join(&quote.to_string()), rest)).filter(|(name, _)| !name.is_empty())
}

fn parse_scalar(text: &str) -> Result<ColumnType, TypeError> {
    let upper = text.to_uppercase();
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
        "JSON" => ColumnType::Json,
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
