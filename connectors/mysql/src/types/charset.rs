//! Converts text to UTF-8. The binlog has each text in the character set of its column.

use ahash::AHashMap;

use super::bytes::big_endian;
use super::result::DecodeResult;

const INVALID: &str = "the text is not valid in the column's character set";

/// The most bytes that a character takes in a [`Charset::Mapped`].
pub(super) const MAX_MAPPED_BYTES: usize = 3;

#[derive(Debug)]
pub enum Charset {
    Utf8,
    /// UCS-2 is read as UTF-16 too.
    Utf16 {
        is_little_endian: bool,
    },
    Utf32,
    /// A character set that is not one of Unicode's own.
    Mapped {
        /// Each character, by its bytes as a big-endian number. No character's bytes begin another's.
        characters: AHashMap<u32, char>,
        /// Each byte below 128 stands for the ASCII character with that number.
        keeps_ascii: bool,
    },
}

impl Charset {
    /// Only gb18030 is not supported. It is the one set with characters of four bytes that is not Unicode's own.
    pub fn is_supported(name: &str) -> bool {
        name != "gb18030"
    }

    /// Appends the text as UTF-8.
    pub fn decode(&self, text: &[u8], out: &mut Vec<u8>) -> DecodeResult {
        match self {
            Self::Utf8 => out.extend_from_slice(text),
            Self::Utf16 { is_little_endian } => {
                let read_unit = if *is_little_endian { u16::from_le_bytes } else { u16::from_be_bytes };
                let (units, _) = text.as_chunks();
                for character in char::decode_utf16(units.iter().copied().map(read_unit)) {
                    push_character(character.map_err(|_| INVALID)?, out);
                }
            }
            Self::Utf32 => {
                let (units, _) = text.as_chunks();
                for unit in units {
                    push_character(char::from_u32(u32::from_be_bytes(*unit)).ok_or(INVALID)?, out);
                }
            }
            Self::Mapped { keeps_ascii: true, .. } if text.is_ascii() => out.extend_from_slice(text),
            Self::Mapped { characters, .. } => {
                let mut rest = text;
                while !rest.is_empty() {
                    push_character(take_mapped(characters, &mut rest).ok_or(INVALID)?, out);
                }
            }
        }
        Ok(())
    }
}

/// Takes one character from the front of `text`.
fn take_mapped(characters: &AHashMap<u32, char>, text: &mut &[u8]) -> Option<char> {
    for length in 1..=text.len().min(MAX_MAPPED_BYTES) {
        let (first, rest) = text.split_at(length);
        if let Some(&character) = characters.get(&(big_endian(first) as u32)) {
            *text = rest;
            return Some(character);
        }
    }
    None
}

fn push_character(character: char, out: &mut Vec<u8>) {
    out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
}
