//! Tells which changes of a column's type leave its values as they are.

use crate::ddl::labels;
use crate::types::SqlType;

/// Whether, in strict mode, every value is the same after a column has gone from one type to the other. `old` is empty
/// for a column that no review has seen.
pub fn keeps_values(old: &str, new: &str) -> bool {
    if old == new || old.is_empty() {
        return true;
    }
    let from = SqlType::parse(old);
    let to = SqlType::parse(new);

    // A value that is too large for its new type is an error, so only rounding and padding count.
    match (from.name, to.name) {
        (from, to) if from.ends_with("int") && to.ends_with("int") && !from.ends_with("point") => true,
        ("char" | "varchar" | "tinytext" | "text" | "mediumtext", "tinytext" | "text" | "mediumtext" | "longtext") => {
            true
        }
        ("varbinary" | "tinyblob" | "blob" | "mediumblob", "varbinary" | "blob" | "mediumblob" | "longblob") => true,
        ("float", "double") => to.arguments.is_empty(),
        ("decimal", "decimal") => from.last_argument() == to.last_argument(),
        // A shorter VARCHAR loses trailing spaces without an error.
        ("char", "char" | "varchar")
        | ("varchar", "varchar")
        | ("time", "time")
        | ("datetime", "datetime")
        | ("timestamp", "timestamp") => from.last_argument() <= to.last_argument(),
        ("enum", "enum") => {
            let new_labels = labels(new);
            labels(old).iter().all(|label| new_labels.contains(label))
        }
        ("set", "set") => to.arguments.starts_with(from.arguments),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::keeps_values;

    #[test]
    fn only_a_type_that_neither_rounds_nor_pads_keeps_its_values() {
        for (old, new) in [
            ("int", "bigint unsigned"),
            ("decimal(5,2)", "decimal(9,2)"),
            ("datetime", "datetime(3)"),
            ("enum('a','b')", "enum('c','b','a')"),
        ] {
            assert!(keeps_values(old, new), "{old} to {new}");
        }
        for (old, new) in [
            ("decimal(5,2)", "decimal(9,1)"),
            ("double", "float"),
            ("binary(2)", "binary(4)"),
            ("enum('a')", "enum('A')"),
            ("varchar(5)", "int"),
        ] {
            assert!(!keeps_values(old, new), "{old} to {new}");
        }
    }
}
