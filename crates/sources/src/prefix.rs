//! `table-id.prefix`, which keeps the ids of one source's tables apart from another's.

use std::sync::Arc;

use pipeline_api::{TableId, TableSchema};
use serde::{Deserialize, Serialize};

/// A source knows a table by its *inner* id, and the rest of the pipeline by its *outer* id. Checkpoints store this.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Prefix {
    #[default]
    None,
    /// It is a further part, before the others.
    Part(String),
    /// It is the start of the first part.
    Text(String),
}

impl Prefix {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let name = text.strip_suffix('.').unwrap_or(text);
        if name.is_empty() || !name.chars().all(|character| character.is_alphanumeric() || "_-".contains(character)) {
            return Err("write one name, such as `eu` for eu.public.orders, or `eu_` for eu_public.orders".to_owned());
        }
        Ok(if text.ends_with(['_', '-']) { Self::Text(name.to_owned()) } else { Self::Part(name.to_owned()) })
    }

    /// The part that it adds to an id, if it adds one.
    pub fn part(&self) -> Option<&str> {
        if let Self::Part(part) = self { Some(part) } else { None }
    }

    pub fn outer(&self, inner: &TableId) -> TableId {
        let mut parts = inner.parts().to_vec();
        match (self, parts.first_mut()) {
            (Self::Part(part), _) => parts.insert(0, part.clone()),
            (Self::Text(text), Some(first)) => first.insert_str(0, text),
            _ => {}
        }
        TableId::new(parts)
    }

    /// Returns `None` for an id that lacks the prefix.
    pub fn inner(&self, outer: &TableId) -> Option<TableId> {
        let (first, others) = outer.parts().split_first()?;
        let first = match self {
            Self::None => Some(first.as_str()),
            Self::Part(part) if part == first && !others.is_empty() => None,
            Self::Part(_) => return None,
            Self::Text(text) => Some(first.strip_prefix(text)?),
        };
        Some(TableId::new(first.into_iter().chain(others.iter().map(String::as_str))))
    }

    pub fn outer_schema(&self, inner: &Arc<TableSchema>) -> Arc<TableSchema> {
        match self {
            Self::None => inner.clone(),
            _ => Arc::new(TableSchema { id: self.outer(&inner.id), ..(**inner).clone() }),
        }
    }

    pub fn outer_keys<T>(&self, by_id: impl IntoIterator<Item = (TableId, T)>) -> impl Iterator<Item = (TableId, T)> {
        by_id.into_iter().map(|(id, value)| (self.outer(&id), value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_is_a_part_unless_it_ends_in_a_joining_character() {
        let inner = TableId::new(["public", "orders"]);
        for (text, expected) in [("eu", "eu.public.orders"), (" eu. ", "eu.public.orders"), ("eu_", "eu_public.orders")]
        {
            let prefix = Prefix::parse(text).unwrap();
            let outer = prefix.outer(&inner);
            assert_eq!(outer.to_string(), expected);
            assert_eq!(prefix.inner(&outer), Some(inner.clone()));
            assert_eq!(prefix.inner(&inner), None);
        }
        assert!(["", ".", "a.b", "a b", "../x"].iter().all(|text| Prefix::parse(text).is_err()));
    }
}
