//! The trait of a running operator.

use std::fmt::Debug;

use pipeline_api::Result;
use pipeline_state::Timer;

use super::context::Context;
use super::input::InputRow;

/// The logic of an operator: it takes rows and timers, keeps state, and gives results.
///
/// **Order.** The runner merges the inputs in the source's order. For each change it calls [`Self::apply`] with the old
/// row and then with the new one, and then [`Self::end_change`]. The watermark moves only after that, and every timer up
/// to the watermark fires before the next change. Results must depend on this order alone, and not on where the runner
/// calls [`Self::flush`].
///
/// **State.** Whatever must outlast a flush belongs in the [`Context`], whose store the operator reads and writes through
/// [`pipeline_state::StateMap`]s. The store is the operator's own, but the tags 6, 7, 8, 11 and 12 are the runner's. The
/// operator's fields hold its settings and caches only: after a restart, and whenever the columns of an input change, it
/// is replaced by a fresh clone of the value that its rule compiled to.
///
/// **Crashes.** A checkpoint is taken only after a flush, and covers the context together with the results so far. An
/// operator never sees a row twice, and does nothing for recovery. An error stops the run, which goes back to the last
/// checkpoint.
///
/// **Cost.** The runner's loop is compiled for each operator, so these calls are static. No call should do an unbounded
/// amount of work, since a checkpoint must wait for it: see [`Outcome::Unfinished`].
pub trait Operator: Clone + Debug + Send + Sync + 'static {
    fn properties(&self) -> OperatorProperties;

    /// This is called on each fresh clone, before it is given any work.
    fn start(&mut self, _history: StateHistory) {}

    /// Adds a row, or takes one out. Rows are taken out only if their input [`super::InputSpec::retracts`].
    ///
    /// The operator decides whether the row is late. A row that is too far ahead of the clock never gets here.
    fn apply(&mut self, context: &mut Context, row: &InputRow) -> Result<Outcome>;

    /// This is called after the rows of each change, and when only an input's watermark has moved. An operator that
    /// turns an old and a new row into one update of a result pushes that here.
    fn end_change(&mut self, _context: &mut Context, _change: ChangeEnd) -> Result<()> {
        Ok(())
    }

    /// The watermark has reached a timer that the operator set. The timer has been removed already.
    fn on_timer(&mut self, context: &mut Context, timer: Timer) -> Result<()>;

    /// An input that retracts has been truncated, or gets a re-snapshot. The operator takes out some of the rows that it
    /// has from an earlier [generation](Context::generation), and returns [`Outcome::Unfinished`] until none is left.
    ///
    /// Those are all its rows, unless the input [is keyed](super::TablePayload::is_keyed). The rows of a re-snapshot then
    /// come first, so that only those which are gone are taken out.
    fn clear(&mut self, _context: &mut Context, _input: usize) -> Result<Outcome> {
        Ok(Outcome::Done)
    }

    /// An input has given the rows that it had when the state began: those of its snapshot, its topic's backlog or its
    /// file. The operator gives some of the results that have waited for that.
    fn end_load(&mut self, _context: &mut Context, _input: usize) -> Result<Outcome> {
        Ok(Outcome::Done)
    }

    /// The block's projection or filter has been edited. The operator [restates](super::Results::restate) some of the
    /// results that it can still revise, from the stored key `from` on, and returns where to go on if there are more.
    fn restate(&mut self, _context: &mut Context, _from: &[u8]) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }

    /// Pushes every result that the operator has put off. This is called before timers fire.
    fn flush(&mut self, _context: &mut Context) -> Result<()> {
        Ok(())
    }

    /// This is called at the end of each piece of work, after which the operator's fields must hold no result.
    fn end_piece(&mut self, context: &mut Context) -> Result<()> {
        self.flush(context)
    }
}

/// What the runner must know of an operator. It does not change when the inputs' columns do.
#[derive(Debug, Clone, Copy)]
pub struct OperatorProperties {
    /// The tag of a map that the operator looks up by key and never scans. Its entries go in a hash table.
    pub hashed_tag: Option<u8>,
    /// How far the event time of a result may be behind the watermark. The results' own watermark is that far behind.
    pub result_lag: i64,
    pub expiry: Expiry,
    pub recounting: Recounting,
    /// The operator needs [`Operator::end_load`].
    pub awaits_loads: bool,
    /// The rows of the first input take values from the second, and no later row of the second revises them.
    pub looks_up: bool,
    /// Every timer fires when a bounded source ends. Otherwise time goes only past the rows that [`super::InOrder`] holds,
    /// so a later run finds what has not expired by then.
    pub closes_at_end: bool,
}

impl OperatorProperties {
    /// For an operator whose results are not behind the watermark, and that takes a re-snapshot in any order.
    pub fn new(hashed_tag: Option<u8>, expiry: Expiry) -> Self {
        Self {
            hashed_tag,
            result_lag: 0,
            expiry,
            recounting: Recounting::AnyOrder,
            awaits_loads: false,
            looks_up: false,
            closes_at_end: true,
        }
    }
}

/// How the operator takes an input's rows again after [`Operator::clear`], when that input gets a re-snapshot.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Recounting {
    /// Whether a row is late depends on that row alone.
    AnyOrder,
    /// A late row may be on time once a later one is there. The runner offers such rows again, the latest first.
    LatestFirst,
    /// It would give a result twice.
    Impossible,
}

/// What the watermark removes from the state. The runner goes by this when it finds a stored watermark far ahead of the
/// clock, and sets it back.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Expiry {
    /// Nothing expires and no row is late, so the watermark can stay where it is.
    Never,
    /// Rows or keys expire one by one.
    Entries,
    /// Spans of time expire. Once the watermark is set back they can open again, without the rows that they had, so the
    /// operator is then started with [`StateHistory::has_missed_rows`].
    Windows,
}

/// How the operator's state came about.
#[derive(Debug, Clone, Copy)]
pub struct StateHistory {
    /// The inputs have rows that the state lacks, so a row may be taken out that was never added.
    pub has_missed_rows: bool,
    /// The state was begun by a release that keeps exact sums of doubles. Older state keeps its narrower sums.
    pub has_wide_sums: bool,
}

/// What has become of a row, or of a call of [`Operator::clear`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Outcome {
    Done,
    /// The row has changed nothing, because its time has passed or because it is not there to take out. The runner
    /// counts it, and sends it to the input's late table.
    Late,
    /// There is more to do, as when [`super::Results::is_full`]. The runner makes the same call again, perhaps after a
    /// checkpoint or a restart, so the operator keeps its place in [`Context::resume_at`].
    ///
    /// A row may be left unfinished only if its input has a [`super::Payload::Row`] or a [`super::Payload::Table`].
    Unfinished,
}

#[derive(Debug, Clone, Copy)]
pub struct ChangeEnd {
    /// The change is a row of a snapshot, so it is not an event that needs a result of its own.
    pub is_snapshot_row: bool,
    /// The input's watermark is about to move.
    pub moves_watermark: bool,
}
