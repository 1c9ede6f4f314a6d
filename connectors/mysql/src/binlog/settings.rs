//! Reads the session's settings that are logged with a statement. Each follows its code, which also tells its length.

use crate::ddl::SqlMode;
use crate::types::bytes::ByteReader;

const FLAGS: u8 = 0;
const SQL_MODE: u8 = 1;
const AUTO_INCREMENT: u8 = 3;
const CHARACTER_SETS: u8 = 4;
const TIME_ZONE: u8 = 5;
const CATALOG: u8 = 6;
const TIME_NAMES: u8 = 7;
const DATABASE_COLLATION: u8 = 8;
const UPDATED_TABLES: u8 = 9;
const WRITTEN_BYTES: u8 = 10;
const INVOKER: u8 = 11;
const USED_DATABASES: u8 = 12;

pub fn sql_mode(settings: &[u8]) -> SqlMode {
    /// STRICT_TRANS_TABLES and STRICT_ALL_TABLES.
    const STRICT_BITS: u64 = 0b11 << 21;

    let bits = find(settings, SQL_MODE).and_then(|mut value| value.number(8));
    if bits.is_some_and(|bits| bits & STRICT_BITS != 0) { SqlMode::Strict } else { SqlMode::Lenient }
}

/// See [`super::events::Statement::used_databases`].
pub fn used_databases(settings: &[u8]) -> Option<Vec<String>> {
    const MOST_LISTED: u8 = 16;

    let mut value = find(settings, USED_DATABASES)?;
    let count = value.byte().filter(|count| (1..=MOST_LISTED).contains(count))?;
    let names = value.rest().split(|byte| *byte == 0).take(count.into());
    Some(names.map(|name| String::from_utf8_lossy(name).into_owned()).collect())
}

/// A reader at the value of a setting. Returns `None` if it is absent, or follows one that is not known here.
fn find(settings: &[u8], wanted: u8) -> Option<ByteReader<'_>> {
    let mut reader = ByteReader::new(settings);
    loop {
        let _skipped = match reader.byte()? {
            code if code == wanted => return Some(reader),
            TIME_NAMES | DATABASE_COLLATION => reader.take(2)?,
            FLAGS | AUTO_INCREMENT | WRITTEN_BYTES => reader.take(4)?,
            CHARACTER_SETS => reader.take(6)?,
            SQL_MODE | UPDATED_TABLES => reader.take(8)?,
            TIME_ZONE | CATALOG => reader.prefixed_bytes(1)?,
            INVOKER => {
                let _user = reader.prefixed_bytes(1)?;
                reader.prefixed_bytes(1)?
            }
            _ => return None,
        };
    }
}
