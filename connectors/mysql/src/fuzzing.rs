//! Gives any bytes to the decoders of the binlog. None may panic, and a value that is turned down must add nothing.

use pipeline_api::ColumnBuilder;

use crate::binlog::{events, table_map};
use crate::client::Product;
use crate::ddl::{self, SqlMode};
use crate::types::bytes::ByteReader;
use crate::types::{Charset, decode, json_diff, mapping};

/// Reads the bytes as an event's type and body, as a table map, and as a JSON document with its differences.
pub fn event(bytes: &[u8]) {
    let Some((&first, rest)) = bytes.split_first() else { return };
    events::parse_body(first, rest, 1, 0);
    table_map::split(bytes);
    for product in [Product::Mysql, Product::Mariadb] {
        let _ = table_map::parse(bytes, product);
    }
    if let Some((document, differences)) = rest.split_at_checked(first.into()) {
        json_diff::apply(document, differences);
    }
}

/// The first byte is a column's type, and the next two are its metadata. Returns whether the rest is a value of it.
pub fn value(bytes: &[u8]) -> bool {
    let Some(([code, metadata @ ..], row)) = bytes.split_first_chunk::<3>() else { return false };
    // The column is signed, has the default collation of utf8mb4, and is named `c`.
    let optional = [1, 1, 0, 3, 1, 45, 4, 2, 1, b'c'];
    let columns = [&[1, *code, 2], &metadata[..], &[0], &optional].concat();
    let Ok(table) = table_map::parse(&columns, Product::Mysql) else { return false };
    let storage = &table.columns[0].storage;
    let Some(bytes) = storage.take_value(&mut ByteReader::new(row)) else { return false };

    let mut column = ColumnBuilder::new(&mapping::of_storage(storage));
    let is_taken = column.push(|values| decode::push_logged(values, storage, &Charset::Utf8, None, bytes)).is_ok();
    if let Ok(array) = column.finish() {
        assert_eq!(array.len(), usize::from(is_taken), "{storage:?}");
    }
    is_taken
}

pub fn statement(text: &str) {
    ddl::effects(text, "shop", SqlMode::Strict);
}

#[test]
fn random_bytes_are_taken_or_turned_down() {
    let mut random = fastrand::Rng::with_seed(1);
    let is_value = |_: &usize| {
        let mut bytes = vec![random.u8(..)];
        for _ in 0..random.usize(..24) {
            bytes.push(if random.bool() { random.u8(..7) } else { random.u8(..) });
        }
        event(&bytes);
        value(&bytes)
    };
    assert!((0..50_000).filter(is_value).count() > 500);
}
