//! Finds the keys whose values differ between two versions of a file.

use std::collections::BTreeSet;
use std::fmt;

use pipeline_api::{Entry, Node, Place, Value};
use pipeline_operators::OPERATOR_TYPES;

/// The edits of a block that holds rules show in the fingerprints, so it is not compared key by key.
fn holds_rules(block: &str) -> bool {
    ["function", "transform", "route", "watermark"].contains(&block)
        || OPERATOR_TYPES.iter().any(|operator| operator.key == block)
}

pub struct ChangedKey<'a> {
    pub block: &'a str,
    /// There is no key if the block has changed as a whole.
    pub key: Option<&'a str>,
    /// The place in the new file.
    pub place: Place,
}

impl fmt::Display for ChangedKey<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.key {
            Some(key) => write!(f, "`{}.{key}`", self.block),
            None => write!(f, "`{}`", self.block),
        }
    }
}

pub fn changed_keys<'a>(old_root: &'a Node, new_root: &'a Node) -> Vec<ChangedKey<'a>> {
    let mut changed = Vec::new();
    for Difference { key: block, old, new } in differences(Some(old_root), Some(new_root)) {
        let old_items = old.map_or(&[][..], Node::items);
        let new_items = new.map_or(&[][..], Node::items);
        let block_place = new.unwrap_or(new_root).place;
        if holds_rules(block) || (block != "pipeline" && old_items.len() != new_items.len()) {
            changed.push(ChangedKey { block, key: None, place: block_place });
            continue;
        }
        for index in 0..old_items.len().max(new_items.len()) {
            for difference in differences(old_items.get(index), new_items.get(index)) {
                let place = difference.new.map_or(block_place, |node| node.place);
                changed.push(ChangedKey { block, key: Some(difference.key), place });
            }
        }
    }
    changed
}

/// A key of two maps whose values differ.
struct Difference<'a> {
    key: &'a str,
    old: Option<&'a Node>,
    new: Option<&'a Node>,
}

fn differences<'a>(old: Option<&'a Node>, new: Option<&'a Node>) -> Vec<Difference<'a>> {
    let keys: BTreeSet<&str> = entries(old).iter().chain(entries(new)).map(|entry| entry.key.as_str()).collect();
    let value = |map, key: &str| entries(map).iter().find(|entry| entry.key == key).map(|entry| &entry.node);
    keys.into_iter()
        .map(|key| Difference { key, old: value(old, key), new: value(new, key) })
        .filter(|difference| !is_same(difference.old, difference.new))
        .collect()
}

fn entries(node: Option<&Node>) -> &[Entry] {
    if let Some(Value::Map(entries)) = node.map(|node| &node.value) { entries } else { &[] }
}

/// Compares two values whatever their places, and whatever the order of their keys.
fn is_same(old: Option<&Node>, new: Option<&Node>) -> bool {
    match (old.map(|node| &node.value), new.map(|node| &node.value)) {
        (None | Some(Value::Empty), None | Some(Value::Empty)) => true,
        (Some(Value::Text { text: old, .. }), Some(Value::Text { text: new, .. })) => old == new,
        (Some(Value::List(old)), Some(Value::List(new))) => {
            old.len() == new.len() && old.iter().zip(new).all(|(old, new)| is_same(Some(old), Some(new)))
        }
        (Some(Value::Map(_)), Some(Value::Map(_))) => differences(old, new).is_empty(),
        _ => false,
    }
}
