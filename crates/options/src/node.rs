//! A YAML file as a tree in which every key and value knows its place.

use serde::{Serialize, Serializer};

use crate::Place;

#[derive(Debug, Clone)]
pub struct Node {
    pub place: Place,
    pub value: Value,
}

impl Node {
    /// The value of a map's key.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let Value::Map(entries) = &self.value else { return None };
        entries.iter().find(|entry| entry.key == key).map(|entry| &entry.node)
    }

    /// Lists each text under this node as its key, the text and its place. `key` is the key of the node itself.
    pub fn texts<'a>(&'a self, key: &'a str) -> Vec<(&'a str, &'a str, Place)> {
        match &self.value {
            Value::Map(entries) => entries.iter().flat_map(|entry| entry.node.texts(&entry.key)).collect(),
            Value::List(items) => items.iter().flat_map(|item| item.texts(key)).collect(),
            Value::Text { text, .. } => vec![(key, text, self.place)],
            Value::Empty | Value::Unresolved(_) => Vec::new(),
        }
    }

    /// The items of a list. Any other node counts as a list of one.
    pub fn items(&self) -> &[Self] {
        if let Value::List(items) = &self.value { items } else { std::slice::from_ref(self) }
    }
}

/// Every scalar is written as a string, which reads back as the same node.
impl Serialize for Node {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.value {
            Value::Empty => serializer.serialize_none(),
            Value::Text { text, .. } | Value::Unresolved(text) => serializer.serialize_str(text),
            Value::List(items) => serializer.collect_seq(items),
            Value::Map(entries) => serializer.collect_map(entries.iter().map(|entry| (&entry.key, &entry.node))),
        }
    }
}

#[derive(Debug, Clone)]
pub enum Value {
    Empty,
    /// Any scalar, as it was written. One that was `expanded` from `${...}` may be a secret, and is never shown.
    Text {
        text: String,
        expanded: bool,
    },
    /// A scalar whose `${...}` has no value here. That has been reported already.
    Unresolved(String),
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Debug, Clone)]
pub struct Entry {
    pub key: String,
    pub place: Place,
    pub node: Node,
}
