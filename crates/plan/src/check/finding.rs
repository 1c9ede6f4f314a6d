//! What `validate --against` says about one edit.

use pipeline_api::{Place, Problem, TableId, Warning};
use serde::Serialize;

use crate::plan::{Renewal, Topology};

/// Scripts read this as JSON, so the fields keep their names.
#[derive(Serialize)]
pub struct Finding {
    pub edit: String,
    pub safe: bool,
    /// The source's tables that need a re-snapshot.
    pub copies: Vec<String>,
    /// The windows and joins that lose their state.
    pub resets: Vec<String>,
    #[serde(flatten)]
    place: Option<Place>,
    #[serde(skip)]
    fix: Option<String>,
}

impl Finding {
    pub(super) fn safe(edit: String, place: Place) -> Self {
        Self { edit, safe: true, copies: Vec::new(), resets: Vec::new(), place: Some(place), fix: None }
    }

    /// An edit after which `renewal` must start afresh.
    pub(super) fn costly(
        edit: String,
        place: Option<Place>,
        renewal: &Renewal,
        topology: &Topology,
        fix: &str,
    ) -> Self {
        let copies = renewal.resnapshots(topology).map(TableId::to_string).collect();
        let resets = renewal.states.iter().map(TableId::to_string).collect();
        Self { edit, safe: false, copies, resets, place, fix: Some(fix.to_owned()) }
    }

    pub fn problem(&self) -> Problem {
        let mut message = self.edit.clone();
        if !self.copies.is_empty() {
            message += &format!(". It needs a new copy of {}", self.copies.join(", "));
        }
        if !self.resets.is_empty() {
            message += &format!(". It resets the state of {}", self.resets.join(", "));
        }
        let problem = if self.safe {
            Problem::note(format!("safe: {message}"))
        } else {
            Problem::warning(Warning::NeedsCopy, message)
        };
        Problem { place: self.place, fix: self.fix.clone(), ..problem }
    }
}
