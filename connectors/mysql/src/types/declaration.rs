//! The declarations of strings, labels and bits, as far as a table map shows them.

use super::charset::Charset;
use super::charset_cache::CollationFacts;
use super::sql_type::SqlType;
use super::storage::{BINARY_COLLATION, Storage};

const SIZES: [&str; 4] = ["tiny", "", "medium", "long"];

/// A type with its collation, such as `varchar(40) COLLATE latin1_bin`.
pub fn with_collation(sql_type: &str, collation: Option<&str>) -> String {
    collation.map_or_else(|| sql_type.to_owned(), |name| format!("{sql_type} COLLATE {name}"))
}

/// How the catalog will declare a column of a table map. It is `None` for a number or a time.
pub fn of_storage(storage: &Storage, collation: &CollationFacts, known: &str) -> Option<String> {
    let text = |sql_type: String| with_collation(&sql_type, Some(&collation.name));
    Some(match storage {
        Storage::String { prefix_bytes, fixed_length, max_length, collation: id } => {
            let size = SIZES.get(prefix_bytes.checked_sub(1)?)?;
            match (*id == BINARY_COLLATION, fixed_length, max_length) {
                (true, Some(bytes), _) => format!("binary({bytes})"),
                (true, None, Some(bytes)) => format!("varbinary({bytes})"),
                (true, None, None) => format!("{size}blob"),
                (false, Some(bytes), _) => text(format!("char({})", bytes / collation.max_bytes)),
                (false, None, Some(bytes)) => text(format!("varchar({})", bytes / collation.max_bytes)),
                (false, None, None) => text(format!("{size}text")),
            }
        }
        Storage::Enum { labels, .. } => text(format!("enum({})", quote_labels(labels, &collation.charset)?)),
        Storage::Set { labels, .. } => text(format!("set({})", quote_labels(labels, &collation.charset)?)),
        Storage::Bit { bits } => format!("bit({bits})"),
        Storage::Json { .. } => "json".to_owned(),
        // A table map does not show which shapes the column takes.
        Storage::Geometry { .. } if !is_spatial(SqlType::parse(known).name) => "geometry".to_owned(),
        _ => return None,
    })
}

pub fn is_spatial(name: &str) -> bool {
    name.starts_with("geom") || ["point", "linestring", "polygon"].contains(&name.trim_start_matches("multi"))
}

fn quote_labels(labels: &[Vec<u8>], charset: &Charset) -> Option<String> {
    let mut quoted = Vec::new();
    for label in labels {
        let mut text = Vec::new();
        charset.decode(label, &mut text).ok()?;
        quoted.push(quote_label(&String::from_utf8(text).ok()?));
    }
    Some(quoted.join(","))
}

/// Writes a label as the catalog does.
pub fn quote_label(label: &str) -> String {
    let escaped = label.replace('\\', r"\\").replace('\'', "''").replace('\n', r"\n").replace('\r', r"\r");
    format!("'{}'", escaped.replace('\0', r"\0"))
}
