//! Gives any bytes to the decoders of the log. None may panic, and a value that is turned down must add nothing.

use pipeline_api::ColumnBuilder;
use pipeline_api::ColumnType::{
    self, Boolean, Bytes, Date, Float32, Int16, Int64, Json, Text, Time, Timestamp, TimestampTz,
};

use crate::log::pgoutput::{self, Message};
use crate::types::decode;

/// Returns whether the bytes are a message.
pub fn message(bytes: &[u8]) -> bool {
    let message = pgoutput::parse(bytes);
    if let Ok(Message::Row(row)) = &message {
        for tuple in row.old.into_iter().chain(row.new) {
            assert_eq!(tuple.fields().count(), tuple.len);
            tuple.values().into_iter().flatten().for_each(value);
        }
    }
    message.is_ok()
}

/// Reads the bytes as a value of each type.
pub fn value(bytes: &[u8]) {
    let decimal = ColumnType::Decimal { precision: 12, scale: 3 };
    let scalars = [Boolean, Bytes, Date, decimal, Float32, Int16, Int64, Json, Text, Time, Timestamp, TimestampTz];
    for ty in scalars.into_iter().flat_map(|ty| [ColumnType::array(ty.clone()), ty]) {
        let mut column = ColumnBuilder::new(&ty);
        let is_taken = decode::push(&mut column, Some(bytes)).is_ok();
        if let Ok(array) = column.finish() {
            assert_eq!(array.len(), usize::from(is_taken), "{ty}");
        }
    }
}

#[test]
fn a_damaged_message_is_taken_or_turned_down() {
    let update = [&b"w"[..], &[0; 24], b"U\0\0\0\x01K\0\x01t\0\0\0\x017N\0\x03t\0\0\0\x05{1,2}nu"].concat();
    assert!(message(&update));
    let mut random = fastrand::Rng::with_seed(1);
    let damaged = |_: &usize| {
        let mut bytes = update.clone();
        bytes[random.usize(25..update.len())] = random.u8(..);
        bytes.truncate(random.usize(25..update.len() * 2));
        !message(&bytes)
    };
    assert!((0..3000).filter(damaged).count() > 1000);
}
