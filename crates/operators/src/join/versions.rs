//! The right rows of an as-of join: for each key, the versions that a left row may still ask for.
//!
//! **Invariant.** Only the oldest versions of a key are ever dropped, and the oldest that stays is marked. So a lookup finds
//! the right version, or can tell that it has gone.

use pipeline_api::Result;
use pipeline_state::bytes::{Cursor, Value, successor};
use pipeline_state::{GroupKey, PageEntry, StateMap, StateStore, StateValue, Timer};

use super::RIGHT;
use crate::operator::{Context, InputRow, Outcome, TableRow};
use crate::time::BEGINNING;

/// The group is the join key. The time is negated, so that the latest version comes first. By arrival, it is always 0.
const VERSIONS: StateMap<i64, Version> = StateMap::new(5);
/// The action of the timer that drops the versions which are over. Its payload is their join key.
pub const DROP_OLD: u8 = 1;
const CLEARED_AT_ONCE: usize = 1024;

/// A generation, the two flags, and then the row. It is empty if there is no such version.
struct Version(Value);

#[derive(Clone, Copy)]
struct VersionRef<'a> {
    generation: u32,
    /// Versions before this one have been dropped.
    had_earlier: bool,
    /// The row is `None` from its delete on.
    columns: Option<&'a [u8]>,
}

impl StateValue for Version {
    type Ref<'a> = VersionRef<'a>;

    fn view_of(bytes: &[u8]) -> VersionRef<'_> {
        let mut bytes = Cursor::new(bytes);
        let (generation, had_earlier, has_row) =
            (u32::from_be_bytes(bytes.array()), bytes.byte() != 0, bytes.byte() != 0);
        VersionRef { generation, had_earlier, columns: has_row.then(|| bytes.rest()) }
    }

    fn from_bytes(bytes: Value) -> Self {
        Self(bytes)
    }

    fn into_bytes(self) -> Value {
        self.0
    }
}

impl Version {
    fn new(version: VersionRef) -> Self {
        let mut bytes = Value::from_slice(&version.generation.to_be_bytes());
        bytes.extend_from_slice(&[version.had_earlier.into(), version.columns.is_some().into()]);
        bytes.extend_from_slice(version.columns.unwrap_or_default());
        Self(bytes)
    }

    fn view(&self) -> VersionRef<'_> {
        Self::view_of(&self.0)
    }
}

pub enum Lookup {
    /// The key's row at that time, if it had one.
    Known(Option<Vec<u8>>),
    Dropped,
}

#[derive(Debug, Clone, Copy)]
pub struct Versions {
    /// Otherwise a key has only its present row.
    pub is_by_event: bool,
}

impl Versions {
    pub fn apply(self, context: &mut Context, input: &InputRow) -> Result<()> {
        let columns = (input.sign > 0).then(|| TableRow::read(input.payload).columns);
        let version = VersionRef { generation: context.generation(RIGHT), had_earlier: false, columns };
        if !self.is_by_event {
            let entry = VERSIONS.entry(input.key, 0);
            return match columns {
                Some(_) => entry.put(&mut context.store, Version::new(version)),
                None => entry.remove(&mut context.store),
            };
        }

        let latest = first_from(&context.store, input.key, i64::MAX)?.map(|(time, _)| time);
        // A delete may have no time of its own, and must not come before the version that it ends.
        let time = if columns.is_some() { input.time } else { input.time.max(latest.unwrap_or(BEGINNING)) };
        if time == BEGINNING {
            return Ok(());
        }
        VERSIONS.entry(input.key, -time).update(&mut context.store, |stored| {
            *stored = Version::new(VersionRef { had_earlier: stored.view().had_earlier, ..version });
        })?;
        for start in latest.filter(|latest| *latest != time).into_iter().flat_map(|latest| [latest, time]) {
            let time = (start + 1).max(context.watermark());
            context.set_timer(Timer { time, action: DROP_OLD, payload: input.key })?;
        }
        Ok(())
    }

    pub fn look_up(self, store: &StateStore, key: &[u8], time: i64) -> Result<Lookup> {
        let row_of = |version: Version| Lookup::Known(version.view().columns.map(<[u8]>::to_vec));
        if !self.is_by_event {
            return VERSIONS.entry(key, 0).get(store).map(row_of);
        }
        if let Some((_, version)) = first_from(store, key, time)? {
            return Ok(row_of(version));
        }
        let mut had_earlier = false;
        VERSIONS.scan(store, key, i64::MIN, |_, version| {
            had_earlier = version.had_earlier;
            !had_earlier
        })?;
        Ok(if had_earlier { Lookup::Dropped } else { Lookup::Known(None) })
    }

    /// Drops the versions that were over before the timer's time.
    pub fn drop_old(self, store: &mut StateStore, timer: Timer) -> Result<()> {
        let key = timer.payload;
        let Some((time, version)) = first_from(store, key, timer.time - 1)? else { return Ok(()) };
        if first_from(store, key, time - 1)?.is_none() {
            return Ok(());
        }
        VERSIONS.remove_range(store, key, 1 - time..i64::MAX)?;
        VERSIONS.entry(key, -time).put(store, Version::new(VersionRef { had_earlier: true, ..version.view() }))
    }

    /// Deletes some of the rows whose latest version is of an earlier generation.
    pub fn clear(self, context: &mut Context) -> Result<Outcome> {
        let page = VERSIONS.page(&context.store, &context.resume_at, CLEARED_AT_ONCE)?;
        for PageEntry { entry, value } in page.iter().filter(|found| found.value.view().columns.is_some()) {
            let GroupKey { group, key: negated } = VERSIONS.split(entry.stored_key());
            if value.view().generation == context.generation(RIGHT) {
                continue;
            }
            if !self.is_by_event {
                entry.remove(&mut context.store)?;
            } else if first_from(&context.store, group, i64::MAX)?.is_some_and(|(latest, _)| latest == -negated) {
                entry.put(&mut context.store, Version::new(VersionRef { columns: None, ..value.view() }))?;
            }
        }
        context.resume_at = page.last().map_or_else(Vec::new, |last| successor(last.entry.stored_key()).to_vec());
        Ok(if page.is_empty() { Outcome::Done } else { Outcome::Unfinished })
    }
}

/// The key's latest version that is not after `time`, with its own time.
fn first_from(store: &StateStore, key: &[u8], time: i64) -> Result<Option<(i64, Version)>> {
    let mut found = None;
    VERSIONS.scan(store, key, -time, |negated, version| {
        found = Some((-negated, Version::new(version)));
        false
    })?;
    Ok(found)
}
