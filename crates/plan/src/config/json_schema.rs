//! A JSON Schema of the file, for editors. It is made of the keys that the blocks' readers ask for.

use pipeline_api::{Key, KeyKind, Options};
use pipeline_expressions::Zone;
use serde_json::{Map, Value, json};

use super::settings::Settings;
use crate::plan::{Behavior, Route};
use crate::registry::{self, Reader};
use pipeline_operators::transform::TransformRule;
use pipeline_operators::window::{OperatorRule, WatermarkRule};

pub fn json_schema() -> Value {
    let described = |read: fn(&mut Options)| block(&Options::describe(read));
    let lists = [
        ("transform", described(|options| drop(TransformRule::read(options, Zone::UTC)))),
        ("watermark", described(|options| drop(WatermarkRule::read(options)))),
        ("window", described(|options| drop(OperatorRule::read_window(options, Zone::UTC)))),
        ("join", described(|options| drop(OperatorRule::read_join(options, Zone::UTC)))),
        ("route", described(|options| drop(Route::read(options)))),
        ("sink", connectors(registry::SINKS, |options| drop(super::read_sink_rules(options, Behavior::Evolve)))),
    ];
    let mut schema = json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A pipeline file",
        "type": "object",
        "required": ["source", "sink"],
        "additionalProperties": false,
        "properties": {
            "source": connectors(registry::SOURCES, |_| {}),
            "pipeline": described(|options| drop(Settings::read(options, std::path::Path::new(""), "name"))),
        },
    });
    for (name, item) in lists {
        schema["properties"][name] = one_or_many(json!({ "$ref": format!("#/definitions/{name}") }));
        schema["definitions"][name] = item;
    }
    schema
}

fn one_or_many(item: Value) -> Value {
    json!({ "if": { "type": "array" }, "then": { "items": item }, "else": item })
}

fn connectors<Config: ?Sized>(known: &[(&'static str, Reader<Config>)], read_rest: fn(&mut Options)) -> Value {
    let case = |(kind, read): &(&str, Reader<Config>)| {
        let keys = Options::describe(|options| {
            options.node("type");
            options.node("name");
            read(options, "name");
            read_rest(options);
        });
        json!({ "if": { "required": ["type"], "properties": { "type": { "const": kind } } }, "then": block(&keys) })
    };
    let kinds = KeyKind::Choice(known.iter().map(|(kind, _)| (*kind).to_owned()).collect());
    json!({ "type": "object", "required": ["type"], "properties": { "type": value(&kinds) }, "allOf": known.iter().map(case).collect::<Vec<_>>() })
}

fn block(keys: &[Key]) -> Value {
    let mut properties = Map::new();
    let mut prefixes = Map::new();
    for Key { name, kind, example } in keys {
        let mut schema = value(kind);
        if let Some(example) = example {
            schema["examples"] = json!([example]);
        }
        match kind {
            KeyKind::Prefix => prefixes.insert(format!("^{}", regex::escape(name)), schema),
            _ => properties.insert(name.clone(), schema),
        };
    }
    // `after` is needed only without `before`.
    let required: Vec<_> =
        keys.iter().filter(|key| key.example.is_some() && key.name != "after").map(|key| &key.name).collect();
    json!({ "type": "object", "properties": properties, "patternProperties": prefixes, "required": required, "additionalProperties": false })
}

/// Any scalar may be quoted, in another letter case, or a `${...}`. So choices are offered, and left to `validate`.
fn value(kind: &KeyKind) -> Value {
    let scalar = ["string", "number", "boolean"];
    match kind {
        KeyKind::Any | KeyKind::Prefix | KeyKind::Refused => json!({}),
        KeyKind::Text => json!({ "type": scalar }),
        KeyKind::Number => json!({ "type": ["integer", "string"] }),
        KeyKind::Duration => {
            json!({ "type": ["integer", "string"], "description": "A length of time, such as 500ms, 10s, 5m or 1d" })
        }
        KeyKind::Choice(choices) => json!({ "anyOf": [{ "enum": choices }, { "type": scalar }] }),
        KeyKind::List => json!({ "type": ["string", "number", "boolean", "array"], "items": { "type": scalar } }),
        KeyKind::Blocks(keys) => one_or_many(block(keys)),
        KeyKind::Ignored => json!({ "description": "Accepted for Flink CDC's files. It has no effect here" }),
    }
}
