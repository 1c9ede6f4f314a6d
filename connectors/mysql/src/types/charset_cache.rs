//! Asks the server how it converts each character set, so that the log gives exactly the text that a query does.

use std::collections::HashMap;
use std::sync::Arc;

use ahash::AHashMap;
use pipeline_api::{Code, Error, Result};

use super::charset::{Charset, MAX_MAPPED_BYTES};
use crate::client::Session;

/// From this id on, MariaDB's collations serve several character sets, and have an id for each.
const FIRST_SHARED_COLLATION: usize = 2048;

/// Queries for the codes that may be characters: single bytes, pairs that start above ASCII, and Japanese EUC's triples,
/// which start with 0x8F.
const CANDIDATE_CODES: [&str; MAX_MAPPED_BYTES] = [
    "SELECT n FROM bytes",
    "SELECT a.n * 256 + b.n FROM bytes a, bytes b WHERE a.n > 127",
    "SELECT 0x8F0000 + a.n * 256 + b.n FROM bytes a, bytes b WHERE a.n > 160 AND b.n > 160",
];

/// The character sets that the log has needed so far.
#[derive(Default)]
pub struct CharsetCache {
    by_collation: HashMap<usize, CollationFacts>,
    by_name: HashMap<String, Arc<Charset>>,
}

#[derive(Clone)]
pub struct CollationFacts {
    pub name: String,
    /// The most bytes that one character takes.
    pub max_bytes: usize,
    pub charset: Arc<Charset>,
}

/// A character set as the catalog lists it.
struct CharsetFacts {
    /// The collation that it was looked up by.
    collation: String,
    name: String,
    /// The most bytes that one character takes.
    max_bytes: usize,
}

impl CharsetCache {
    /// The collation with this id. The server is asked only the first time.
    pub async fn of_collation(&mut self, session: &mut Session, collation: usize) -> Result<CollationFacts> {
        if let Some(known) = self.by_collation.get(&collation) {
            return Ok(known.clone());
        }

        let facts = find_charset(session, collation).await?;
        let charset = match self.by_name.get(&facts.name) {
            Some(charset) => charset.clone(),
            None => Arc::new(load(session, &facts).await?),
        };
        self.by_name.insert(facts.name, charset.clone());
        let found = CollationFacts { name: facts.collation, max_bytes: facts.max_bytes.max(1), charset };
        self.by_collation.insert(collation, found.clone());
        Ok(found)
    }
}

async fn find_charset(session: &mut Session, collation: usize) -> Result<CharsetFacts> {
    let is_shared = session.is_mariadb() && collation >= FIRST_SHARED_COLLATION;
    let view = if is_shared { "COLLATION_CHARACTER_SET_APPLICABILITY" } else { "COLLATIONS" };
    let name = if is_shared { "FULL_COLLATION_NAME" } else { "COLLATION_NAME" };
    let query = format!(
        "SELECT {name}, CHARACTER_SET_NAME, MAXLEN FROM information_schema.{view} \
         JOIN information_schema.CHARACTER_SETS USING (CHARACTER_SET_NAME) WHERE ID = {collation}"
    );
    match session.rows::<(String, String, usize)>(query).await?.pop() {
        Some((collation, name, max_bytes)) if Charset::is_supported(&name) => {
            Ok(CharsetFacts { collation, name, max_bytes })
        }
        _ => {
            let message = format!("the character set of collation {collation} is not supported");
            Err(Error::new(Code::UnsupportedTable, message))
        }
    }
}

async fn load(session: &mut Session, facts: &CharsetFacts) -> Result<Charset> {
    match facts.name.as_str() {
        "utf8" | "utf8mb3" | "utf8mb4" | "binary" => Ok(Charset::Utf8),
        "ucs2" | "utf16" => Ok(Charset::Utf16 { is_little_endian: false }),
        "utf16le" => Ok(Charset::Utf16 { is_little_endian: true }),
        "utf32" => Ok(Charset::Utf32),
        _ => load_mapped(session, facts).await,
    }
}

/// Has the server convert every code that may be a character.
async fn load_mapped(session: &mut Session, facts: &CharsetFacts) -> Result<Charset> {
    let name = &facts.name;
    let bytes = (0..256).map(|byte| format!("SELECT {byte} n")).collect::<Vec<_>>().join(" UNION ALL ");
    let codes = CANDIDATE_CODES[..facts.max_bytes.clamp(1, MAX_MAPPED_BYTES)].join(" UNION ALL ");
    let query = format!(
        "WITH bytes AS ({bytes}), codes AS ({codes}) \
         SELECT n, CONVERT(CONVERT(CHAR(n) USING {name}) USING utf8mb4) FROM codes"
    );

    let mut characters = AHashMap::new();
    for (code, text) in session.rows::<(u32, Option<String>)>(query).await? {
        // Only a text of exactly one character parses.
        let Ok(character) = text.unwrap_or_default().parse::<char>() else { continue };
        // The server answers `?` for what is no whole character, and for a character that Unicode lacks.
        if character != '?' || code == u32::from(b'?') {
            characters.insert(code, character);
        }
    }
    let keeps_ascii = (0..128u8).all(|byte| characters.get(&u32::from(byte)) == Some(&char::from(byte)));
    Ok(Charset::Mapped { characters, keeps_ascii })
}
