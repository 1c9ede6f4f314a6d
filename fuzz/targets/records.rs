//! A record in each format of text. One that is turned down must add nothing.
#![no_main]

use std::sync::{Arc, LazyLock};

use pipeline_api::{TableId, TableSchema};
use pipeline_expressions::parse_columns;
use pipeline_formats::DeclaredFormat::{CanalJson, Csv, DebeziumJson, Json, MaxwellJson};
use pipeline_formats::{DeclaredTable, Record, RecordReader};

const COLUMNS: &str = "id INT, d DECIMAL(8, 2), t TIMESTAMP, a ARRAY<ROW<m MAP<INT, DATE>>>, j JSON, b BYTES";
static SCHEMA: LazyLock<Arc<TableSchema>> = LazyLock::new(|| {
    Arc::new(TableSchema { id: TableId::new(["t"]), columns: parse_columns(COLUMNS).unwrap(), key: vec![0] })
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Making a reader takes far longer than a record, so the first byte chooses one form.
    let Some((&choice, bytes)) = bytes.split_first() else { return };
    // A bare value, or one within an envelope, is much likelier to be reached if the envelope is given.
    let mut forms =
        Vec::from([Json, Csv, DebeziumJson, CanalJson, MaxwellJson].map(|format| (format, String::new(), "")));
    for name in SCHEMA.names() {
        forms.push((Json, format!(r#"{{"id":1,"{name}":"#), "}"));
        forms.push((DebeziumJson, format!(r#"{{"op":"c","after":{{"id":1,"{name}":"#), "}}"));
    }
    let (format, start, end) = forms.swap_remove(usize::from(choice) % forms.len());
    let value = [start.as_bytes(), bytes, end.as_bytes()].concat();

    let mut reader = RecordReader::new(&DeclaredTable::plain(SCHEMA.clone(), format));
    let is_taken = reader.push(&Record { value: Some(&value), ..Record::default() }).is_ok();
    assert!(is_taken || reader.is_empty());
    reader.finish().unwrap();
});
