//! Checks that each operator finds all rows of a group in one partition, and so in one shard.

use std::collections::BTreeMap;

use pipeline_api::{Problem, TableId};
use pipeline_expressions::Item;

use crate::config::Pipeline;
use crate::plan::{Origin, Topology};

/// For each table, the columns that decide which partition a row is in.
type PartitionKeys<'a> = BTreeMap<&'a TableId, Vec<String>>;

/// Returns an error for each operator whose results would be wrong if each shard saw only its own partitions.
pub fn unkeyed_operators(pipeline: &Pipeline, topology: &Topology) -> Vec<Problem> {
    let mut keys = source_keys(pipeline, topology);
    let mut problems = Vec::new();
    for rule in pipeline.branches.iter().filter(|rule| rule.rule.keys.is_some() && rule.is_union()) {
        let problem =
            Problem::error(format!("{} cannot be split: rows of one key may be in different shards", rule.title()));
        problems.push(problem.at(rule.place).fix("remove its `primary-keys`, or run it with no shards"));
    }
    for node in &topology.operators {
        let operator = &pipeline.operators[node.index];
        let cannot_split =
            |cause: &str| Problem::error(format!("{} cannot be split: {cause}", operator.title())).at(operator.place);
        let regroup = "read a topic whose key is among the `group-by` columns, and name it in the table's `key.fields`";

        let [input] = &node.inputs[..] else {
            let problem = cannot_split("rows that match may be in different shards");
            problems.push(problem.fix("give the join a pipeline of its own, with no shards"));
            continue;
        };
        let Some(key) = keys.get(input).cloned() else {
            problems.push(cannot_split(&format!("{input} is not known to be keyed by its groups")).fix(regroup));
            continue;
        };
        let Some(grouped_key) = output_names(operator.groups(), &key) else {
            let cause = format!("{input} is keyed by {}, and the step does not group by that", key.join(", "));
            problems.push(cannot_split(&cause).fix(regroup));
            continue;
        };

        // Another operator may read what this one makes.
        if let Some(result_key) = output_names(operator.results.items(), &grouped_key) {
            keys.insert(&operator.name, result_key);
        }
        if let Some(late_table) = &operator.inputs[0].late_table {
            keys.insert(late_table, key);
        }
    }
    problems
}

/// The keys of the source's tables, as far as they come through the transforms unchanged.
fn source_keys<'a>(pipeline: &Pipeline, topology: &'a Topology) -> PartitionKeys<'a> {
    let mut keys = PartitionKeys::new();
    for (id, stream) in &topology.streams {
        let Origin::Source { transform, .. } = stream.origin else { continue };
        let items = transform.map_or(Item::EVERY_COLUMN, |index| pipeline.transforms[index].rule.items());
        if let Some(key) = output_names(items, &pipeline.source.table_properties(id).key_fields)
            && !key.is_empty()
        {
            keys.insert(id, key);
        }
    }
    keys
}

/// What a select list calls these columns, if it passes all of them on unchanged.
fn output_names(items: &[Item], columns: &[String]) -> Option<Vec<String>> {
    columns.iter().map(|column| output_name(items, column)).collect()
}

fn output_name(items: &[Item], column: &str) -> Option<String> {
    let named = || {
        items.iter().filter_map(|item| if let Item::Named(name, syntax) = item { Some((name, syntax)) } else { None })
    };
    // Of two items with one name, the later counts.
    let definition = |name: &str| named().rfind(|(other, _)| *other == name).map(|(_, syntax)| syntax);

    let has_star =
        items.iter().any(|item| matches!(item, Item::All { except } if !except.iter().any(|name| name == column)));
    if has_star && definition(column).is_none() {
        return Some(column.to_owned());
    }
    let is_alias = |name: &&String| definition(name).is_some_and(|syntax| syntax.as_column() == Some(column));
    named().map(|(name, _)| name).find(is_alias).cloned()
}
