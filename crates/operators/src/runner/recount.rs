//! Counts an input's rows again from a re-snapshot, under the watermark that the operator has reached.
//!
//! A recount takes every held row of the input out, and puts the re-snapshot's rows in. Those that are late by then have
//! had their results, which are final, so they are passed over and are not counted as late.
//!
//! **Invariant.** The operator's watermark stands still from the start of a recount to its end, so no window closes and
//! no row expires while some of its rows are missing.
//!
//! **Crashes.** The start and the end are items of the input's queue, and the parked rows are in the store.

use pipeline_api::Result;
use pipeline_state::bytes::{Cursor, digest, put_sized, successor};
use pipeline_state::{Counted, CountedRef, GroupKey, PageEntry, StateMap, TimedId};

use super::queue::QueuedRow;
use crate::operator::{ChangeEnd, Context, InputRow, Operator, Outcome};

/// The rows that were late by themselves, and may yet belong to an open session. The group is the input's index. The
/// time is negated, so that the latest row comes first.
const PARKED: StateMap<TimedId, Counted> = StateMap::new(11);
const REPLAYED_AT_ONCE: usize = 256;

/// Parks a row, or with a `sign` of -1 takes it out again. Returns false if there was none to take out.
pub fn park(context: &mut Context, input: usize, row: &QueuedRow, sign: i64) -> Result<bool> {
    let mut stored = Vec::new();
    put_sized(&mut stored, row.key);
    stored.extend_from_slice(row.payload);
    let entry = PARKED.entry(&[input as u8], TimedId { time: row.time.saturating_neg(), id: &digest(&stored) });
    Ok(entry.update(&mut context.store, |count| count.add(sign, &stored))? >= 0)
}

/// Removes the parked rows of an earlier recount.
pub fn forget_parked(context: &mut Context, input: usize) -> Result<()> {
    PARKED.remove_if(&mut context.store, &[input as u8], |_| true)
}

/// Gives the operator some of the parked rows. The latest come first, so each finds the session that it belongs to.
pub fn replay_parked(operator: &mut impl Operator, context: &mut Context) -> Result<Outcome> {
    let page = PARKED.page(&context.store, &context.resume_at, REPLAYED_AT_ONCE)?;
    for PageEntry { entry, value } in &page {
        let GroupKey { group, key: TimedId { time, .. } } = PARKED.split(entry.stored_key());
        let CountedRef { count, payload } = value.view();
        let mut stored = Cursor::new(payload);
        let key = stored.sized();
        let input = Cursor::new(group).byte().into();
        let row = InputRow { input, key, time: -time, payload: stored.rest(), sign: 1, is_update: false };
        for _ in 0..count {
            operator.apply(context, &row)?;
            operator.end_change(context, ChangeEnd { is_snapshot_row: true, moves_watermark: false })?;
        }
        entry.remove(&mut context.store)?;
    }
    context.resume_at = page.last().map_or_else(Vec::new, |last| successor(last.entry.stored_key()).to_vec());
    Ok(if page.is_empty() { Outcome::Done } else { Outcome::Unfinished })
}
