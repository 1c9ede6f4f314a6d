//! A YAML file as a tree in which every key and value knows its place.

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
