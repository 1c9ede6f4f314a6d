//! What the source and one sink hold for each key of one table, as hashes, in bounded memory.
//!
//! The ledger keeps a key only while the two differ. A further round looks at those keys alone.

use pipeline_api::{Result, RowEffect, SinkRow};

use pipeline_state::{KeyRange, StateConfig, StateStore};
use xxhash_rust::xxh3::xxh3_64;

/// The hash of a column that a row is older than.
const UNKNOWN: u64 = 0;
const SHOWN_KEY_CHARACTERS: usize = 200;

/// The rows that one side has with a key.
#[derive(Debug, Clone, PartialEq)]
struct Rows {
    count: i64,
    version: u64,
    /// For each column, the sum of its values' hashes over the rows.
    hashes: Vec<u64>,
}

/// What the ledger keeps for a key: both sides in this round, both in the round before, and how many rounds have found
/// them just so. It is stored as 64-bit words in the order of its fields.
#[derive(Debug)]
struct Entry {
    now: [Rows; 2],
    before: [Rows; 2],
    sightings: u64,
    may_be_kept: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Side {
    Source,
    Sink,
}

#[derive(Debug, Clone, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase", tag = "kind", content = "columns")]
pub enum Fault {
    Missing,
    Extra,
    Altered(Vec<String>),
}

/// Whether the pipeline may write while it is being verified.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Activity {
    Running,
    Stopped,
}

/// Which columns of a table are compared.
pub struct Columns {
    pub names: Vec<String>,
    /// The key's columns, or all compared ones if the table has no key.
    pub key: Vec<usize>,
    pub compared: Vec<usize>,
}

pub struct Ledger {
    store: StateStore,
    is_first_round: bool,
}

/// What the end of a round has made of a key.
pub enum Finding {
    Differs {
        key: String,
        fault: Fault,
    },
    /// The source has lost the row, and the sink keeps it on purpose.
    Kept,
    /// The key was written while it was compared, so nothing can be said.
    Changed,
    /// The two sides differ, and a further round must tell why.
    Suspect,
}

impl Rows {
    fn none(width: usize) -> Self {
        Self { count: 0, version: 0, hashes: vec![0; width] }
    }

    fn apply(&mut self, row: &SinkRow, compared: &[usize]) {
        if matches!(row.effect, RowEffect::Replace | RowEffect::Remove) {
            if row.version < self.version {
                return;
            }
            *self = Self::none(compared.len());
        }
        let sign: i64 = match row.effect {
            RowEffect::Add | RowEffect::Replace => 1,
            RowEffect::Subtract => -1,
            RowEffect::Remove | RowEffect::Trace => 0,
        };
        self.count += sign;
        self.version = self.version.wrapping_add(row.version);
        for (sum, &column) in self.hashes.iter_mut().zip(compared) {
            let hash = row.cells[column].as_ref().map_or(UNKNOWN, |cell| xxh3_64(cell.as_bytes()) | 1);
            *sum = sum.wrapping_add(hash.wrapping_mul(sign as u64));
        }
    }
}

impl Entry {
    fn decode(bytes: &[u8], width: usize) -> Self {
        let mut words = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        let mut word = || words.next().unwrap_or(0);
        let [source, sink, earlier_source, earlier_sink] = [(); 4].map(|()| Rows {
            count: word() as i64,
            version: word(),
            hashes: (0..width).map(|_| word()).collect(),
        });
        Self {
            now: [source, sink],
            before: [earlier_source, earlier_sink],
            sightings: word(),
            may_be_kept: word() != 0,
        }
    }

    /// The encoding leaves out the zeros at its end, which most entries have for the round before.
    fn encode(&self) -> Vec<u8> {
        let sides = self.now.iter().chain(&self.before);
        let words =
            sides.flat_map(|rows| [rows.count as u64, rows.version].into_iter().chain(rows.hashes.iter().copied()));
        let mut words: Vec<u64> = words.chain([self.sightings, self.may_be_kept.into()]).collect();
        while words.pop_if(|word| *word == 0).is_some() {}
        words.into_iter().flat_map(u64::to_le_bytes).collect()
    }

    /// Whether both sides have the values of the round before. A compaction writes a row anew with the same values.
    fn has_same_values(&self) -> bool {
        self.now.iter().zip(&self.before).all(|(now, before)| now.count == before.count && now.hashes == before.hashes)
    }

    /// A table with no key may have a row any number of times.
    fn has_no_repeated_key(&self, columns: &Columns) -> bool {
        self.now[Side::Sink as usize].count <= 1 || columns.key == columns.compared
    }

    fn fault(&self, columns: &Columns) -> Option<Fault> {
        let [source, sink] = &self.now;
        match source.count.cmp(&sink.count) {
            std::cmp::Ordering::Greater => Some(Fault::Missing),
            std::cmp::Ordering::Less => Some(Fault::Extra),
            std::cmp::Ordering::Equal => {
                let differs =
                    |place: &usize| sink.hashes[*place] != UNKNOWN && sink.hashes[*place] != source.hashes[*place];
                let altered: Vec<String> = (0..sink.hashes.len())
                    .filter(differs)
                    .map(|place| columns.names[columns.compared[place]].clone())
                    .collect();
                (!altered.is_empty()).then_some(Fault::Altered(altered))
            }
        }
    }
}

impl Ledger {
    pub fn new(config: StateConfig) -> Result<Self> {
        Ok(Self { store: StateStore::open(config, None, None)?, is_first_round: true })
    }

    /// Adds a row to one side. `comparison` numbers the table and the sink.
    pub fn enter(&mut self, comparison: usize, columns: &Columns, side: Side, row: &SinkRow) -> Result<()> {
        let cells = || {
            columns.key.iter().map(|&column| (&columns.names[column], row.cells[column].as_deref().unwrap_or_default()))
        };
        let shown: Vec<String> = cells().map(|(name, cell)| format!("{name}={cell:.SHOWN_KEY_CHARACTERS$}")).collect();
        let exact = cells().fold(0, |seed, (_, cell)| xxhash_rust::xxh3::xxh3_64_with_seed(cell.as_bytes(), seed));
        // Short keys stay in their order, so that a table which is read in key ranges is written in them too.
        let key = [
            &(comparison as u32).to_be_bytes()[..],
            format!("{:.SHOWN_KEY_CHARACTERS$}", shown.join(", ")).as_bytes(),
            &exact.to_be_bytes(),
        ]
        .concat();
        let is_first_round = self.is_first_round;
        self.store.update(&key, |value| {
            if is_first_round || !value.is_empty() {
                let mut entry = Entry::decode(value, columns.compared.len());
                entry.now[side as usize].apply(row, &columns.compared);
                entry.may_be_kept |= row.may_be_kept;
                *value = entry.encode().into();
            }
        })
    }

    /// Tells what this round has found of each key of one comparison, and keeps only the suspects.
    ///
    /// While the pipeline runs, a difference counts only once a further round finds both sides as they were. A row that
    /// the sink lacks may leave no trace of having come and gone, so it takes one round more.
    pub fn judge(
        &mut self,
        comparison: usize,
        columns: &Columns,
        activity: Activity,
        mut found: impl FnMut(Finding),
    ) -> Result<()> {
        let is_first_round = self.is_first_round;
        let is_running = activity == Activity::Running;
        let prefix = (comparison as u32).to_be_bytes();
        let width = columns.compared.len();
        self.store.for_each(
            KeyRange::with_prefix(&prefix),
            |_| true,
            |store, key, value| {
                let entry = Entry::decode(value, width);
                let Some(fault) = entry.fault(columns) else {
                    return if is_running { store.remove(key) } else { Ok(()) };
                };
                let sightings = if entry.now == entry.before { entry.sightings + 1 } else { 1 };
                let needed_sightings = if entry.now[Side::Sink as usize].version == 0 { 3 } else { 2 };
                if fault == Fault::Extra && entry.may_be_kept && entry.has_no_repeated_key(columns) {
                    found(Finding::Kept);
                } else if !is_running || sightings >= needed_sightings {
                    let shown = String::from_utf8_lossy(key.get(4..key.len() - 8).unwrap_or_default());
                    found(Finding::Differs { key: shown.into_owned(), fault });
                } else if is_first_round || entry.has_same_values() {
                    found(Finding::Suspect);
                    let now = [Rows::none(width), Rows::none(width)];
                    return store.put(key, &Entry { now, before: entry.now, sightings, may_be_kept: false }.encode());
                } else {
                    found(Finding::Changed);
                }
                store.remove(key)
            },
        )
    }

    /// From now on, only the suspects' rows are entered.
    pub fn next_round(&mut self) {
        self.is_first_round = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The key's value in the source, and its value and version in the sink.
    type Round = (Option<&'static str>, Option<(&'static str, u64)>);

    /// The last finding.
    fn verdict(rounds: &[Round]) -> String {
        let folder = tempfile::tempdir().unwrap();
        let columns = Columns { names: vec!["id".into(), "v".into()], key: vec![0], compared: vec![0, 1] };
        let mut ledger = Ledger::new(StateConfig::within(folder.path(), Default::default())).unwrap();
        let mut last = String::new();
        for (source, sink) in rounds {
            for (side, (value, version)) in [(Side::Source, source.zip(Some(0))), (Side::Sink, *sink)]
                .into_iter()
                .filter_map(|(side, row)| Some((side, row?)))
            {
                let cells = vec![Some("7".into()), Some(value.into())];
                let row = SinkRow { cells, effect: RowEffect::Add, version, may_be_kept: value == "kept" };
                ledger.enter(0, &columns, side, &row).unwrap();
            }
            last = "equal".to_owned();
            let note = |finding| {
                last = match finding {
                    Finding::Differs { key, fault } => format!("{key} {fault:?}"),
                    Finding::Kept => "kept".to_owned(),
                    Finding::Changed => "changed".to_owned(),
                    Finding::Suspect => "suspect".to_owned(),
                }
            };
            ledger.judge(0, &columns, Activity::Running, note).unwrap();
            ledger.next_round();
        }
        last
    }

    #[test]
    fn only_a_difference_that_stays_as_it_is_counts() {
        assert_eq!(verdict(&[(Some("a"), Some(("a", 1)))]), "equal");
        assert_eq!(verdict(&[(Some("a"), Some(("b", 1))); 2]), r#"id=7 Altered(["v"])"#);
        assert_eq!(verdict(&[(None, Some(("b", 1))); 2]), "id=7 Extra");
        assert_eq!(verdict(&[(None, Some(("kept", 1)))]), "kept");
        assert_eq!(verdict(&[(Some("a"), Some(("kept", 1))); 2]), r#"id=7 Altered(["v"])"#);
        assert_eq!(verdict(&[(Some("a"), None); 2]), "suspect");
        assert_eq!(verdict(&[(Some("a"), None); 3]), "id=7 Missing");
        assert_eq!(verdict(&[(Some("a"), Some(("b", 1))), (Some("b"), Some(("b", 1)))]), "equal");
        assert_eq!(verdict(&[(Some("a"), Some(("b", 1))), (Some("b"), Some(("c", 2)))]), "changed");
        assert_eq!(verdict(&[(Some("a"), Some(("b", 1))), (Some("a"), Some(("b", 2)))]), "suspect");
    }
}
