//! The binlog holds text in its column's character set. The server is asked how it converts each one, so the log gives
//! exactly the text that a query does.

use std::collections::HashMap;
use std::sync::Arc;

use ahash::AHashMap;
use pipeline_api::{Code, Error, Result};

use crate::client::session::Session;
use crate::types::bytes::big_endian;

#[derive(Debug)]
pub enum Charset {
    Utf8,
    Ucs2OrUtf16 {
        is_little_endian: bool,
    },
    Utf32,
    /// Each character's bytes as a number. No character's bytes begin another's.
    Table {
        characters: AHashMap<u32, char>,
        keeps_ascii: bool,
    },
}

const INVALID: &str = "the text is not valid in the column's character set";

/// The one set with characters of four bytes that is not Unicode's own.
pub fn is_supported(name: &str) -> bool {
    name != "gb18030"
}

impl Charset {
    /// Appends the text as UTF-8.
    pub fn decode(&self, mut text: &[u8], out: &mut Vec<u8>) -> Result<(), &'static str> {
        let mut push = |character: Option<char>| {
            out.extend_from_slice(character.ok_or(INVALID)?.encode_utf8(&mut [0; 4]).as_bytes());
            Ok(())
        };
        match self {
            Self::Table { characters, keeps_ascii } if !(*keeps_ascii && text.is_ascii()) => {
                while !text.is_empty() {
                    let found = (1..=text.len().min(3))
                        .find_map(|length| Some((length, *characters.get(&(big_endian(&text[..length]) as u32))?)));
                    let (length, character) = found.ok_or(INVALID)?;
                    push(Some(character))?;
                    text = &text[length..];
                }
                Ok(())
            }
            Self::Utf8 | Self::Table { .. } => {
                out.extend_from_slice(text);
                Ok(())
            }
            Self::Ucs2OrUtf16 { is_little_endian } => {
                let unit = if *is_little_endian { u16::from_le_bytes } else { u16::from_be_bytes };
                char::decode_utf16(text.as_chunks().0.iter().copied().map(unit))
                    .try_for_each(|character| push(character.ok()))
            }
            Self::Utf32 => {
                text.as_chunks().0.iter().try_for_each(|unit| push(char::from_u32(u32::from_be_bytes(*unit))))
            }
        }
    }
}

#[derive(Default)]
pub struct Charsets {
    by_collation: HashMap<usize, Arc<Charset>>,
    by_name: HashMap<String, Arc<Charset>>,
}

impl Charsets {
    pub async fn of_collation(&mut self, session: &mut Session, collation: usize) -> Result<Arc<Charset>> {
        if let Some(charset) = self.by_collation.get(&collation) {
            return Ok(charset.clone());
        }
        // MariaDB's newer collations serve several character sets, and have an id for each.
        let has_shared_collations = session.is_mariadb && collation >= 2048;
        let view = if has_shared_collations { "COLLATION_CHARACTER_SET_APPLICABILITY" } else { "COLLATIONS" };
        let query = format!(
            "SELECT CHARACTER_SET_NAME, MAXLEN FROM information_schema.{view} JOIN information_schema.CHARACTER_SETS \
             USING (CHARACTER_SET_NAME) WHERE ID = {collation}"
        );
        let found = session.rows::<(String, u32)>(&query).await?.pop().filter(|(name, _)| is_supported(name));
        let (name, longest) = found.ok_or_else(|| {
            Error::new(Code::UnsupportedTable, format!("the character set of collation {collation} is not supported"))
        })?;
        let charset = match self.by_name.get(&name) {
            Some(charset) => charset.clone(),
            None => Arc::new(load(session, &name, longest).await?),
        };
        self.by_name.insert(name, charset.clone());
        self.by_collation.insert(collation, charset.clone());
        Ok(charset)
    }
}

async fn load(session: &mut Session, name: &str, longest: u32) -> Result<Charset> {
    match name {
        "utf8" | "utf8mb3" | "utf8mb4" | "binary" => return Ok(Charset::Utf8),
        "ucs2" | "utf16" | "utf16le" => return Ok(Charset::Ucs2OrUtf16 { is_little_endian: name == "utf16le" }),
        "utf32" => return Ok(Charset::Utf32),
        _ => {}
    }
    // Single bytes, pairs that start above ASCII, and Japanese EUC's triples, which start with 0x8F.
    let bytes = (0..256).map(|byte| format!("SELECT {byte} n")).collect::<Vec<_>>().join(" UNION ALL ");
    let codes = [
        "SELECT n FROM bytes",
        "SELECT a.n * 256 + b.n FROM bytes a, bytes b WHERE a.n > 127",
        "SELECT 0x8F0000 + a.n * 256 + b.n FROM bytes a, bytes b WHERE a.n > 160 AND b.n > 160",
    ];
    let query = format!(
        "WITH bytes AS ({bytes}), codes AS ({}) SELECT n, CONVERT(CONVERT(CHAR(n) USING {name}) USING utf8mb4) FROM codes",
        codes[..(longest as usize).clamp(1, 3)].join(" UNION ALL ")
    );
    let mut characters = AHashMap::new();
    for (code, text) in session.rows::<(u32, Option<String>)>(&query).await? {
        // The server answers `?` for what is no whole character, and for a character that Unicode lacks.
        if let [character] = text.unwrap_or_default().chars().collect::<Vec<_>>()[..]
            && (character != '?' || code == u32::from(b'?'))
        {
            characters.insert(code, character);
        }
    }
    let keeps_ascii = (0..128u8).all(|byte| characters.get(&byte.into()) == Some(&byte.into()));
    Ok(Charset::Table { characters, keeps_ascii })
}
