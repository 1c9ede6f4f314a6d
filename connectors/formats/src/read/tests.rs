//! Whatever a record holds, the reader takes it or turns it down, and its batch stays whole.

use std::sync::Arc;

use pipeline_api::{Change, TableId, TableSchema, text};
use pipeline_expressions::parse_columns;

use super::{Record, RecordReader};
use crate::{DeclaredFormat, DeclaredTable};

const COLUMNS: &str = "id INT, price DECIMAL(8, 2), at TIMESTAMP, items ARRAY<ROW<sku STRING, tags MAP<INT, ARRAY<DATE>>>>, \
                       extra JSON, blob BYTES";
const ROW: &str = r#"{"id":1,"price":1.5,"at":"2031-05-09 08:15:00","items":[{"sku":"a","tags":{"7":["2031-05-09"]}},null],"extra":{"a": [1]},"blob":"yv4="}"#;
const SCHEMA: &str = r#"{"type":"struct","fields":[{"type":"bytes","name":"org.apache.kafka.connect.data.Decimal","parameters":{"scale":"2"},"field":"price"},{"type":"int64","name":"io.debezium.time.MicroTimestamp","field":"at"},{"type":"bytes","name":"io.debezium.data.Bits","parameters":{"length":"10"},"field":"blob"}]}"#;

fn reader(format: DeclaredFormat) -> RecordReader {
    let schema = TableSchema { id: TableId::new(["t"]), columns: parse_columns(COLUMNS).unwrap(), key: vec![0] };
    RecordReader::new(&DeclaredTable::plain(Arc::new(schema), format))
}

fn samples() -> Vec<(DeclaredFormat, String)> {
    vec![
        (DeclaredFormat::Json, ROW.to_owned()),
        (
            DeclaredFormat::Json,
            format!(r#"{{"schema":{SCHEMA},"payload":{{"id":1,"price":"/2o=","at":99,"blob":"AQI="}}}}"#),
        ),
        (
            DeclaredFormat::DebeziumJson,
            format!(r#"{{"op":"u","before":{{"id":2}},"after":{}}}"#, ROW.replace(r#"{"a": [1]}"#, r#""[1]""#)),
        ),
        (DeclaredFormat::CanalJson, format!(r#"{{"type":"UPDATE","data":[{ROW}],"old":[{{"price":"2"}}]}}"#)),
        (DeclaredFormat::MaxwellJson, format!(r#"{{"type":"delete","data":{ROW}}}"#)),
        (DeclaredFormat::Csv, r#"1,"1.5",2031-05-09,"[{""sku"":""a""}]",7,yv4="#.to_owned()),
    ]
}

fn mutate(sample: &str, random: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = sample.as_bytes().to_vec();
    for _ in 0..random.usize(1..4) {
        let at = random.usize(..bytes.len());
        let inserted = random.choice(b"\"\\{}[]:,\n09-.eZ=\xff").copied().filter(|_| random.bool());
        bytes.splice(at..at + random.usize(0..2), inserted);
    }
    bytes
}

#[test]
fn a_damaged_record_leaves_the_rows_around_it_as_they_are() {
    let mut random = fastrand::Rng::with_seed(1);
    for (format, sample) in samples() {
        let mut reader = reader(format);
        let mut last_row = |damaged: &[u8]| {
            let is_taken = reader.push(&Record { value: Some(damaged), ..Record::default() }).is_ok();
            assert!(is_taken || reader.is_empty());
            reader.push_value(sample.as_bytes(), Change::default()).unwrap();
            let batch = reader.finish().unwrap();
            let values = batch.schema.columns.iter().zip(batch.rows.columns());
            Vec::from_iter(values.map(|(column, array)| text::value(&column.ty, array, array.len() - 1)))
        };
        let expected = last_row(sample.as_bytes());
        for _ in 0..1500 {
            let damaged = mutate(&sample, &mut random);
            assert_eq!(last_row(&damaged), expected, "after {}", String::from_utf8_lossy(&damaged));
        }
    }
}

#[test]
fn a_quote_opens_a_field_of_csv_only_at_its_start() {
    let format = super::CsvFormat::default();
    for (line, is_open) in [(r#"1,"a"#, true), (r#"1,5" disk"#, false), (r#""a""b"#, true), (r#""a""b",c""#, false)] {
        assert_eq!(format.ends_in_quotes(line.as_bytes(), false), is_open, "{line}");
    }
    assert!(!format.ends_in_quotes(br#"end",2"#, true));
}

#[test]
fn a_row_is_the_same_however_its_fields_are_written() {
    let columns = parse_columns("r ROW<a INT, b ROW<c STRING, C STRING>, d STRING>").unwrap();
    let schema = Arc::new(TableSchema { id: TableId::new(["t"]), columns, key: Vec::new() });
    let read = |row: &str| {
        let mut reader = RecordReader::plain(&schema, DeclaredFormat::Json);
        reader.push_value(format!(r#"{{"r":{row}}}"#).as_bytes(), Change::default()).map_err(|record| record.cause)?;
        Ok::<_, String>(reader.finish().unwrap().rows)
    };
    let expected = read(r#"{"a":10,"b":{"c":"}"},"d":null}"#).unwrap();
    for row in [
        r#"{"b": {"x": [{}, []], "c": "}"}, "a": 10}"#,
        r#"{ "A" : 1e1 , "B":{"\u0063":"\u007d"} }"#,
        r#"{"A":11,"a":10,"x":[[[[[[[[[[{"a":12}]]]]]]]]]],"b":{"c":"}"}}"#,
    ] {
        assert_eq!(read(row).as_ref(), Ok(&expected), "{row}");
    }
    assert_ne!(read(r#"{"a":10,"b":{}}"#).unwrap(), expected);
    assert_eq!(read(r#"{"a":10,"a":10}"#).unwrap_err(), "it gives a field twice");
    for broken in [r#"{"a":010}"#, r#"{"a":10,}"#, r#"{"x":[1}}"#, r#"{"x":[1}"#, r#"{"x" 1}"#, r#"{"b":{"x":tru}}"#] {
        assert!(read(broken).is_err(), "{broken}");
    }
}
