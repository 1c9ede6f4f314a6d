//! Whether each window finds all rows of a group in one partition.

use std::collections::BTreeMap;

use pipeline_api::{Problem, TableId};
use pipeline_expressions::Item;

use crate::config::Pipeline;
use crate::plan::{Topology, Origin};

/// What a select list calls these columns, if it passes them all on as they are.
fn carried(items: &[Item], columns: Vec<String>) -> Option<Vec<String>> {
    let named = || {
        items.iter().filter_map(|item| if let Item::Named(name, syntax) = item { Some((name, syntax)) } else { None })
    };
    // Of two items with one name, the later counts.
    let source_of = |name: &String| named().rfind(|(other, _)| *other == name).map(|(_, syntax)| syntax.as_column());
    let carry = |column: String| {
        let copy = named().map(|(name, _)| name).find(|name| source_of(name) == Some(Some(&column))).cloned();
        let is_kept = items.iter().any(|item| matches!(item, Item::All)) && source_of(&column).is_none();
        if is_kept { Some(column) } else { copy }
    };
    columns.into_iter().map(carry).collect()
}

pub fn unkeyed_operators(pipeline: &Pipeline, topology: &Topology) -> Vec<Problem> {
    // For each table, the columns that decide its rows' partitions.
    let (mut keys, mut problems) = (BTreeMap::<&TableId, Vec<String>>::new(), Vec::new());
    for (id, stream) in &topology.streams {
        if let Origin::Source { transform, .. } = stream.origin {
            let items = transform.map_or(&[Item::All][..], |index| pipeline.transforms[index].rule.items());
            keys.extend(
                carried(items, pipeline.source.key_fields(id)).filter(|key| !key.is_empty()).map(|key| (id, key)),
            );
        }
    }
    for (index, inputs) in &topology.operators {
        let operator = &pipeline.operators[*index];
        let title = operator.title();
        let key = inputs.first().and_then(|id| keys.get(id)).cloned();
        let (cause, fix) = match (&inputs[..], key.clone().and_then(|key| carried(operator.groups(), key))) {
            ([_], Some(grouped)) => {
                keys.extend(carried(operator.rule.items(), grouped).map(|key| (&operator.name, key)));
                keys.extend(operator.inputs[0].late_table.as_ref().zip(key));
                continue;
            }
            ([id], None) => (
                match key {
                    Some(key) => format!("{id} is keyed by {}, and the window does not group by that", key.join(", ")),
                    None => format!("{id} is not known to be keyed by its groups"),
                },
                "read a topic whose key is among the `group-by` columns, and name it in the table's `key.fields`",
            ),
            _ => (
                "rows that match may be in different shards".to_owned(),
                "give the join a pipeline of its own, with no shards",
            ),
        };
        problems.push(Problem::error(format!("{title} cannot be split: {cause}")).at(operator.place).fix(fix));
    }
    problems
}
