//! The SQL of a pipeline file: columns and expressions.
#![no_main]

use pipeline_expressions::{Scope, Zone, parse_columns, parse_expression};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = parse_columns(text);
    let columns = parse_columns("n INT, s STRING, t TIMESTAMP, j JSON, a ARRAY<ROW<d DECIMAL(8, 2)>>").unwrap();
    if let Ok(syntax) = parse_expression(text) {
        let _ = Scope::new(Zone::UTC, &columns).compile(&syntax);
    }
});
