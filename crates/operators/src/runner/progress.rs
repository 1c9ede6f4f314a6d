//! What a checkpoint holds of an operator beside its store. The field names are part of the stored format.

use std::collections::BTreeMap;

use pipeline_state::StoredState;
use serde::{Deserialize, Serialize};

use crate::operator::{Context, Standing};
use crate::time::BEGINNING;

/// An operator as a checkpoint holds it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredOperator {
    #[serde(flatten)]
    pub state: StoredState,
    #[serde(flatten)]
    pub(super) progress: Progress,
    /// Every timer up to this time has fired.
    #[serde(rename = "settled")]
    pub(super) fired_until: i64,
    /// See [`crate::operator::Context::resume_at`].
    #[serde(rename = "resume", default, skip_serializing_if = "Vec::is_empty")]
    pub(super) resume_at: Vec<u8>,
    #[serde(default, skip_serializing_if = "Standing::is_empty")]
    pub(super) standing: Standing,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    #[serde(rename = "sides")]
    pub inputs: Vec<InputProgress>,
    /// How many of the rows that `max-ahead` has set aside may yet be taken out.
    #[serde(rename = "ahead")]
    pub rows_ahead: u64,
    /// See [`crate::operator::StateHistory`] for these two.
    pub has_missed_rows: bool,
    #[serde(default)]
    pub has_wide_sums: bool,
    /// The operator's watermark while an input is being recounted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held_watermark: Option<i64>,
    /// Where [`crate::operator::Operator::restate`] goes on. No item is worked on until that is done.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restates_from: Option<Vec<u8>>,
    /// The input whose first item has been left unfinished. No other item is worked on until that is done.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unfinished_input: Option<usize>,
    /// What each part of the state is stored as. A new program is compared with this.
    #[serde(rename = "parts")]
    pub encodings: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct InputProgress {
    /// The input's watermark after the last item that has been worked on.
    pub watermark: i64,
    /// The input's watermark after the last item that has been queued.
    #[serde(rename = "reached")]
    pub queued_watermark: i64,
    pub has_rows: bool,
    pub late_rows: u64,
    /// The state has rows of this input that lack a column which is now stored.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_gained_column: bool,
    /// The last item that has been worked on is part of a [recount](super::recount).
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_recounted: bool,
    /// So is the last item that has been queued.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub queues_recount: bool,
    /// The end of the input's load has yet to be queued.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub queues_load: bool,
    /// The input has no time, while another has. Once it is loaded, it does not hold that one's watermark back.
    #[serde(skip)]
    pub is_timeless: bool,
}

impl Progress {
    pub fn new(input_count: usize) -> Self {
        let input = InputProgress {
            watermark: BEGINNING,
            queued_watermark: BEGINNING,
            has_rows: false,
            late_rows: 0,
            has_gained_column: false,
            is_recounted: false,
            queues_recount: false,
            queues_load: false,
            is_timeless: false,
        };
        Self {
            inputs: vec![input; input_count],
            rows_ahead: 0,
            has_missed_rows: false,
            has_wide_sums: true,
            held_watermark: None,
            restates_from: None,
            unfinished_input: None,
            encodings: BTreeMap::new(),
        }
    }

    /// The least watermark of the inputs, unless a recount holds it.
    #[inline]
    pub fn watermark(&self, context: &Context) -> i64 {
        let holds_back = |(index, input): &(usize, &InputProgress)| !input.is_timeless || context.is_loading(*index);
        let least = || self.inputs.iter().enumerate().filter(holds_back).map(|(_, input)| input.watermark).min();
        self.held_watermark.or_else(least).unwrap_or(BEGINNING)
    }
}

impl InputProgress {
    pub fn reset_watermark(&mut self, watermark: i64) {
        self.watermark = watermark;
        self.queued_watermark = watermark;
    }
}
