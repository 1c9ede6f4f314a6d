//! The numbers by which table maps and binary JSON name the server's types.

pub const TINYINT: u8 = 1;
pub const SMALLINT: u8 = 2;
pub const INT: u8 = 3;
pub const FLOAT: u8 = 4;
pub const DOUBLE: u8 = 5;
pub const TIMESTAMP: u8 = 7;
pub const BIGINT: u8 = 8;
pub const MEDIUMINT: u8 = 9;
pub const DATE: u8 = 10;
pub const TIME: u8 = 11;
pub const DATETIME: u8 = 12;
pub const YEAR: u8 = 13;
pub const NEW_DATE: u8 = 14;
pub const VARCHAR: u8 = 15;
pub const BIT: u8 = 16;
/// This and the next two are the forms that can hold a fraction of a second.
pub const TIMESTAMP2: u8 = 17;
pub const DATETIME2: u8 = 18;
pub const TIME2: u8 = 19;
pub const VECTOR: u8 = 242;
pub const JSON: u8 = 245;
pub const DECIMAL: u8 = 246;
pub const ENUM: u8 = 247;
pub const SET: u8 = 248;
/// Every size of BLOB and of TEXT.
pub const BLOB: u8 = 252;
pub const VAR_STRING: u8 = 253;
/// CHAR and BINARY. A table map also gives this code to an ENUM or a SET, and has the real one in its metadata.
pub const STRING: u8 = 254;
pub const GEOMETRY: u8 = 255;
