//! Gives texts their weights, which are equal if the server finds the texts equal.
//!
//! Only the server knows its collations. Where it shows that one weighs printable ASCII character by character, such
//! texts are weighed here. Any other text takes a query.

use std::collections::HashMap;

use pipeline_api::Result;

use crate::catalog::Collation;
use crate::client::{Session, Statement, sql};
use crate::snapshot::TableReader;

const PRINTABLE: std::ops::RangeInclusive<u8> = b' '..=b'~';
/// The weights that queries have given are forgotten once they take this much memory.
const MAX_REMEMBERED_BYTES: usize = 4 << 20;
const ENTRY_OVERHEAD_BYTES: usize = 96;

#[derive(Default)]
pub struct Weights {
    by_collation: HashMap<String, Rules>,
    remembered: HashMap<(String, Vec<u8>), Vec<u8>>,
    remembered_bytes: usize,
}

struct Rules {
    ignores_trailing_spaces: bool,
    /// The weight of each printable character. `None` if a character's neighbours can change its weight.
    printable: Option<Vec<Vec<u8>>>,
}

impl Weights {
    /// `text` is in UTF-8.
    pub async fn of(&mut self, text: &[u8], collation: &Collation, reads: &TableReader) -> Result<Vec<u8>> {
        if !self.by_collation.contains_key(&collation.name) {
            let mut session = reads.pool.session().await?;
            self.by_collation.insert(collation.name.clone(), Rules::read(&mut session, collation).await?);
            reads.pool.release(session);
        }
        let rules = &self.by_collation[&collation.name];

        let mut text = text;
        while rules.ignores_trailing_spaces && text.last() == Some(&b' ') {
            text = &text[..text.len() - 1];
        }
        match &rules.printable {
            Some(weights) if text.iter().all(|byte| PRINTABLE.contains(byte)) => {
                Ok(text.iter().flat_map(|byte| &weights[usize::from(byte - b' ')]).copied().collect())
            }
            _ => self.ask(text, collation, reads).await,
        }
    }

    async fn ask(&mut self, text: &[u8], collation: &Collation, reads: &TableReader) -> Result<Vec<u8>> {
        let key = (collation.name.clone(), text.to_vec());
        if let Some(weight) = self.remembered.get(&key) {
            return Ok(weight.clone());
        }

        let query = format!("SELECT {}", weight_of(&sql::literal(&String::from_utf8_lossy(text)), collation));
        let mut session = reads.pool.session().await?;
        let weight: Vec<u8> = session.value(Statement::redacted(query, "SELECT <a key's weight>".to_owned())).await?;
        reads.pool.release(session);

        if self.remembered_bytes > MAX_REMEMBERED_BYTES {
            self.remembered.clear();
            self.remembered_bytes = 0;
        }
        self.remembered_bytes += text.len() + weight.len() + ENTRY_OVERHEAD_BYTES;
        self.remembered.insert(key, weight.clone());
        Ok(weight)
    }
}

impl Rules {
    async fn read(session: &mut Session, collation: &Collation) -> Result<Self> {
        let padding_query = format!("SELECT {} = {}", collated("'a'", collation), collated("'a '", collation));
        let ignores_trailing_spaces = session.value(padding_query).await?;

        let codes: Vec<String> = PRINTABLE.map(|code| format!("SELECT {code} n")).collect();
        let with_codes = format!("WITH codes AS ({})", codes.join(" UNION ALL "));
        let weight = |codes: &str| weight_of(&format!("CHAR({codes} USING utf8mb4)"), collation);
        let exceptions_query = format!(
            "{with_codes} SELECT COUNT(*) FROM codes a, codes b WHERE {} <> CONCAT({}, {})",
            weight("a.n, b.n"),
            weight("a.n"),
            weight("b.n")
        );
        if session.value::<u64>(exceptions_query).await? > 0 {
            tracing::debug!("each key in collation {} takes a query", collation.name);
            return Ok(Self { ignores_trailing_spaces, printable: None });
        }
        let printable = session.rows(format!("{with_codes} SELECT {} FROM codes ORDER BY n", weight("n"))).await?;
        Ok(Self { ignores_trailing_spaces, printable: Some(printable) })
    }
}

fn weight_of(expression: &str, collation: &Collation) -> String {
    format!("WEIGHT_STRING({})", collated(expression, collation))
}

fn collated(expression: &str, collation: &Collation) -> String {
    format!(
        "CONVERT({expression} USING {}) COLLATE {}",
        sql::identifier(&collation.charset),
        sql::identifier(&collation.name)
    )
}
