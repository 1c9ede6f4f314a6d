//! Parts of a stored state that seldom change, so that a checkpoint need neither serialize nor write them each time.
//!
//! A state has a [reference](Section::reference) in the place of each such part. Whoever reads a checkpoint gets the
//! state with every reference [expanded](expand).

use std::sync::Arc;

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::Result;

const REFERENCE: &str = "$section";

/// Clones are cheap, and have the same id.
#[derive(Debug, Clone)]
pub struct Section {
    pub id: Uuid,
    pub json: Arc<RawValue>,
}

impl PartialEq for Section {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Section {
    pub fn new(contents: &impl Serialize) -> Result<Self> {
        Ok(Self { id: Uuid::new_v4(), json: serde_json::value::to_raw_value(contents)?.into() })
    }

    /// As an item of a list, the reference to a list stands for that list's items.
    pub fn reference(&self) -> Value {
        json!({ REFERENCE: self.id })
    }
}

fn referenced<'a>(value: &Value, sections: &'a [Section]) -> Option<&'a Section> {
    let id: Uuid = value.get(REFERENCE)?.as_str()?.parse().ok()?;
    sections.iter().find(|section| section.id == id)
}

/// Those of the sections that `value` refers to. One that it refers to twice comes twice.
pub fn used<'a>(value: &Value, sections: &'a [Section]) -> Vec<&'a Section> {
    match (referenced(value, sections), value) {
        (Some(section), _) => vec![section],
        (None, Value::Object(fields)) => fields.values().flat_map(|field| used(field, sections)).collect(),
        (None, Value::Array(items)) => items.iter().flat_map(|item| used(item, sections)).collect(),
        (None, _) => Vec::new(),
    }
}

/// Replaces each reference to one of these sections with that section's contents.
pub fn expand(value: &mut Value, sections: &[Section]) -> Result<()> {
    if let Some(section) = referenced(value, sections) {
        *value = serde_json::from_str(section.json.get())?;
    } else if let Value::Object(fields) = value {
        fields.values_mut().try_for_each(|field| expand(field, sections))?;
    } else if let Value::Array(items) = value {
        for mut item in std::mem::take(items) {
            let is_reference = referenced(&item, sections).is_some();
            expand(&mut item, sections)?;
            match item {
                Value::Array(more) if is_reference => items.extend(more),
                item => items.push(item),
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_give_way_to_their_contents_and_nothing_else_does() {
        let sections = [Section::new(&[1, 2]).unwrap(), Section::new(&[[3]]).unwrap()];
        let [first, second] = sections.each_ref().map(Section::reference);
        let mut state = json!({"whole": first, "joined": [first, second, [4]], "names": {"$section": "a column"}});

        expand(&mut state, &sections).unwrap();

        assert_eq!(state, json!({"whole": [1, 2], "joined": [1, 2, [3], [4]], "names": {"$section": "a column"}}));
    }
}
