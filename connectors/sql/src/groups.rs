//! Finds the tables that foreign keys tie together, and the order in which they are written.

use std::collections::BTreeMap;

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::unionfind::UnionFind;

use crate::target::{TableName, Target};

/// Tables that are published together. Each is given by its index.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Group {
    /// Parents come before their children.
    pub layers: Vec<Layer>,
}

/// One table, or several whose foreign keys form a cycle.
#[derive(Debug, Clone, PartialEq)]
pub struct Layer {
    pub tables: Vec<usize>,
    /// A row may refer to another row of this layer.
    pub is_cyclic: bool,
}

impl Group {
    pub fn tables(&self) -> impl DoubleEndedIterator<Item = usize> + '_ {
        self.layers.iter().flat_map(|layer| layer.tables.iter().copied())
    }
}

/// Each table is in one group.
pub fn find(tables: &[(&TableName, &Target)]) -> Vec<Group> {
    let indexes: BTreeMap<&TableName, usize> =
        tables.iter().enumerate().map(|(index, (name, _))| (*name, index)).collect();
    let mut graph = DiGraph::<(), ()>::new();
    let nodes: Vec<NodeIndex> = tables.iter().map(|_| graph.add_node(())).collect();
    let mut ties = UnionFind::new(tables.len());
    for key in tables.iter().flat_map(|(_, target)| &target.foreign_keys) {
        if let (Some(&child), Some(&parent)) = (indexes.get(&key.child), indexes.get(&key.parent)) {
            graph.update_edge(nodes[child], nodes[parent], ());
            ties.union(child, parent);
        }
    }

    // Each component comes after those that its edges lead to.
    let mut groups = BTreeMap::<usize, Group>::new();
    for component in kosaraju_scc(&graph) {
        let first = component[0];
        let is_cyclic = component.len() > 1 || graph.contains_edge(first, first);
        let layer = Layer { tables: component.iter().map(|node| node.index()).collect(), is_cyclic };
        groups.entry(ties.find(first.index())).or_default().layers.push(layer);
    }
    groups.into_values().collect()
}
