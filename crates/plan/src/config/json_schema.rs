//! A JSON Schema of the file, for editors. It is made of the keys that the blocks' readers ask for.

use pipeline_api::{Key, KeyKind, Options};
use pipeline_expressions::{Dialect, Zone};
use pipeline_operators::OPERATOR_TYPES;
use pipeline_operators::rule::OperatorBlock;
use pipeline_operators::transform::TransformBlock;
use pipeline_operators::watermark::WatermarkRule;
use serde_json::{Map, Value, json};

use super::connectors::{Connectors, Reader};
use super::help;
use super::policy::{Behavior, Policy};
use super::route::Route;
use super::settings::Settings;

pub fn json_schema(connectors: &'static Connectors) -> Value {
    let described = |read: fn(&mut Options)| block_schema(&Options::describe(read));
    let mut lists = vec![
        ("source", connector_schema(connectors.sources, read_common_source_keys)),
        ("function", described(|options| _ = Dialect::new(Zone::UTC).define(options))),
        ("transform", described(|options| drop(TransformBlock::read(options, &Dialect::new(Zone::UTC))))),
        ("watermark", described(|options| drop(WatermarkRule::read(options)))),
    ];
    for operator_type in OPERATOR_TYPES {
        let keys =
            Options::describe(|options| drop(OperatorBlock::read(operator_type, options, &Dialect::new(Zone::UTC))));
        lists.push((operator_type.key, block_schema(&keys)));
    }
    lists.push(("route", described(|options| drop(Route::read(options)))));
    lists.push(("sink", connector_schema(connectors.sinks, read_common_sink_keys)));

    let mut schema = json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A pipeline file",
        "type": "object",
        "required": ["source", "sink"],
        "additionalProperties": false,
        "properties": {
            "pipeline": described(|options| drop(Settings::read(options, std::path::Path::new(""), "name"))),
        },
    });
    for (name, item) in lists {
        schema["properties"][name] = one_or_many(json!({ "$ref": format!("#/definitions/{name}") }));
        schema["definitions"][name] = item;
    }
    schema
}

fn read_common_source_keys(options: &mut Options) {
    options.explain(help::SOURCE);
    options.text(super::sources::PREFIX);
}

fn read_common_sink_keys(options: &mut Options) {
    options.explain(help::SINK);
    options.selector("tables");
    options.duration(super::pace::KEY);
    Policy::read(options, Behavior::Evolve);
}

fn one_or_many(item: Value) -> Value {
    json!({ "if": { "type": "array" }, "then": { "items": item }, "else": item })
}

/// The schema of a block whose `type` decides its other keys. `read_common` asks for the keys that all types have.
fn connector_schema<Config: ?Sized>(
    readers: &[(&'static str, Reader<Config>)],
    read_common: fn(&mut Options),
) -> Value {
    let mut type_names = Vec::new();
    let mut cases = Vec::new();
    for (type_name, read) in readers {
        let keys = Options::describe(|options| {
            options.explain(help::CONNECTOR);
            options.node("type");
            options.node("name");
            read(options, "name");
            read_common(options);
        });
        type_names.push((*type_name).to_owned());
        cases.push(json!({
            "if": { "required": ["type"], "properties": { "type": { "const": type_name } } },
            "then": block_schema(&keys),
        }));
    }
    json!({
        "type": "object",
        "required": ["type"],
        "properties": { "type": value_schema(&KeyKind::Choice(type_names)) },
        "allOf": cases,
    })
}

fn block_schema(keys: &[Key]) -> Value {
    let mut properties = Map::new();
    let mut prefixes = Map::new();
    let mut required = Vec::new();
    for Key { name, kind, example, help } in keys {
        let mut schema = value_schema(kind);
        if let Some(help) = help {
            schema["description"] = json!(help);
        }
        // Only a required key has an example.
        if let Some(example) = example {
            schema["examples"] = json!([example]);
            // `after` is needed only without `before`.
            if name != "after" {
                required.push(name);
            }
        }
        match kind {
            KeyKind::Prefix => prefixes.insert(format!("^{}", regex::escape(name)), schema),
            _ => properties.insert(name.clone(), schema),
        };
    }
    json!({
        "type": "object",
        "properties": properties,
        "patternProperties": prefixes,
        "required": required,
        "additionalProperties": false,
    })
}

/// Any scalar may be quoted, in another letter case, or a `${...}`. So the schema only suggests choices, and `validate`
/// checks them.
fn value_schema(kind: &KeyKind) -> Value {
    let scalar = ["string", "number", "boolean"];
    match kind {
        KeyKind::Any | KeyKind::Prefix | KeyKind::Refused => json!({}),
        KeyKind::Text => json!({ "type": scalar }),
        KeyKind::Number | KeyKind::Duration => json!({ "type": ["integer", "string"] }),

        KeyKind::Choice(choices) => json!({ "anyOf": [{ "enum": choices }, { "type": scalar }] }),
        KeyKind::List => json!({ "type": ["string", "number", "boolean", "array"], "items": { "type": scalar } }),
        KeyKind::Blocks(keys) => one_or_many(block_schema(keys)),
        KeyKind::PatternsOrBlocks(keys) => {
            let mut item = block_schema(keys);
            item["type"] = json!(["object", "string"]);
            one_or_many(item)
        }
        KeyKind::Ignored => {
            json!({ "deprecated": true, "description": "It is accepted for Flink CDC's files, and has no effect here." })
        }
    }
}
