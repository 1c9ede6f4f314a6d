//! Compares the records that pass during a repair with the topic, and keeps the index in step with them.

use pipeline_api::{Code, Error, Result};
use pipeline_state::bytes::digest;

use super::baseline::{Baseline, fields_of, keyless_claims, note_row};
use super::index::{Claim, Entry};
use super::job::{Goal, Job};
use super::record::{Composer, RecordParser, Value};
use crate::sink::buffer::{BufferedRecord, KeyValue, RecordBuffer};

/// How a row that the source has read stands to the topic.
enum Finding {
    Equal,
    Missing,
    /// This has the topic's row, if that can be the `before` of an update.
    Altered(Option<Vec<u8>>),
}

pub struct Comparer<'a> {
    pub job: &'a Job,
    pub parser: &'a mut RecordParser,
    /// The claims of the records so far, for the journal.
    pub claims: Vec<Claim>,
}

impl Comparer<'_> {
    /// Takes records that are sent whatever the topic has. Without a baseline, the next one finds them in the topic.
    pub fn note(&mut self, records: &RecordBuffer, mut baseline: Option<&mut Baseline>) -> Result<()> {
        for BufferedRecord { data, .. } in records.records() {
            let value = data.value.map(|bytes| self.parse(bytes)).transpose()?;
            let index = baseline.as_mut().map(|baseline| &mut baseline.index);
            if let Some(key) = data.key.filter(|_| self.job.has_key()).map(digest) {
                self.claims.push(Claim { key, change: 1 });
                if let Some(index) = index {
                    index.update(&key, |entry| self.replace(entry, value.as_ref()))?;
                }
            } else if let Some(value) = &value {
                let claims: Vec<Claim> = keyless_claims(self.job, value).collect();
                if let Some(index) = index {
                    for &Claim { key, change } in &claims {
                        index.update(&key, |entry| {
                            entry.rows += i64::from(change);
                            entry.claimed += i64::from(change);
                        })?;
                    }
                }
                self.claims.extend(claims);
            }
        }
        Ok(())
    }

    /// Takes the records of rows that the source has read, and returns those that the topic needs.
    pub fn sift(&mut self, reads: &RecordBuffer, baseline: &mut Baseline, composer: &Composer) -> Result<RecordBuffer> {
        let mut needed = RecordBuffer::default();
        for BufferedRecord { data, extras } in reads.records() {
            let read = self.parse(data.value.unwrap_or_default())?;
            let finding = match data.key.filter(|_| self.job.has_key()) {
                Some(key) => self.find_by_key(key, &read, baseline)?,
                None => self.find_by_row(&read, baseline)?,
            };

            // A read may replace a row or add one, so it stands in wherever the kind of change is in doubt.
            let is_news = self.job.goal == Goal::Differences && !baseline.has_expired;
            let change = match finding {
                Finding::Equal if self.job.goal == Goal::Differences || !self.job.has_key() => continue,
                Finding::Missing if is_news => Some(composer.insert(&read)),
                Finding::Altered(Some(old_row)) => Some(composer.update(&old_row, &read)),
                _ => None,
            };
            needed.push(KeyValue { key: data.key, value: change.as_deref().or(data.value) }, extras.cloned());
        }
        Ok(needed)
    }

    fn find_by_key(&mut self, key: &[u8], read: &Value, baseline: &mut Baseline) -> Result<Finding> {
        let key = digest(key);
        self.claims.push(Claim { key, change: 1 });
        baseline.index.update(&key, |entry| {
            let old = std::mem::take(entry);
            self.replace(entry, Some(read));
            if old.rows == 0 {
                Finding::Missing
            } else if entry.rows == 1 && entry.row_digest == old.row_digest {
                // The topic's record stays the key's last.
                *entry = Entry { claimed: 1, ..old };
                Finding::Equal
            } else {
                let fits = old.head == entry.head && !old.encoded_row.is_empty();
                Finding::Altered(fits.then_some(old.encoded_row))
            }
        })
    }

    fn find_by_row(&mut self, read: &Value, baseline: &mut Baseline) -> Result<Finding> {
        let Some(claim) = keyless_claims(self.job, read).next() else { return Ok(Finding::Missing) };
        self.claims.push(claim);
        baseline.index.update(&claim.key, |entry| {
            entry.claimed += 1;
            if entry.claimed <= entry.rows {
                return Finding::Equal;
            }
            entry.rows += 1;
            Finding::Missing
        })
    }

    fn replace(&self, entry: &mut Entry, value: Option<&Value>) {
        *entry = Entry { claimed: 1, ..Entry::default() };
        if let Some(value) = value
            && let Some(row) = value.new_row.as_deref().and_then(fields_of)
        {
            note_row(self.job, entry, value, &row);
        }
    }

    fn parse<'a>(&mut self, bytes: &'a [u8]) -> Result<Value<'a>> {
        self.parser.value(bytes)?.ok_or_else(|| {
            let message =
                format!("a record of {} that waits for a repair is not in the sink's format", self.job.schema.id);
            Error::new(Code::FileEdited, message).with_fix("put `value.format` back until the run has caught up")
        })
    }
}
