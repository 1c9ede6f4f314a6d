//! The names of entries in a metastore, which has one level of namespaces and ignores case.

use std::fmt;

use pipeline_api::{Code, Error, Result, TableId};

use crate::table::identifier;

/// Iceberg's Java library allows Glue no longer name for a database. Hive has a limit of its own, which it reports.
const MOST_NAME_BYTES: usize = 252;

/// Both parts are in lower case.
#[derive(Debug, Clone, PartialEq)]
pub struct Name {
    pub database: String,
    pub table: String,
}

impl Name {
    /// Fails for an id that a metastore cannot hold.
    pub fn of(id: &TableId, takes_any_name: bool) -> Result<Self> {
        let refusal = |reason: &str| {
            let error = Error::new(Code::UnsupportedTable, format!("{id} cannot be a name in this catalog, {reason}"));
            error.with_fix("give it another name with a `route`").of_table(id)
        };

        let namespace = identifier(id).namespace.inner();
        let [database] = namespace.as_slice() else {
            return Err(refusal("which has only one level of namespaces"));
        };
        if !(takes_any_name || (is_plain(database) && is_plain(id.name()))) {
            return Err(refusal(&format!("which takes up to {MOST_NAME_BYTES} letters, digits and `_` in each part")));
        }
        Ok(Self { database: database.to_lowercase(), table: id.name().to_lowercase() })
    }
}

fn is_plain(part: &str) -> bool {
    (1..=MOST_NAME_BYTES).contains(&part.len()) && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.database, self.table)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_put_in_lower_case_and_gets_the_default_database() {
        assert_eq!(Name::of(&TableId::new(["Shop", "Orders"]), false).unwrap().to_string(), "shop.orders");
        assert_eq!(Name::of(&TableId::new(["orders"]), false).unwrap().to_string(), "default.orders");
    }

    #[test]
    fn unusual_characters_and_a_second_level_are_refused() {
        assert!(Name::of(&TableId::new(["shop", "order-lines"]), false).is_err());
        assert!(Name::of(&TableId::new(["shop", "order-lines"]), true).is_ok());
        assert!(Name::of(&TableId::new(["eu", "shop", "orders"]), true).is_err());
    }
}
