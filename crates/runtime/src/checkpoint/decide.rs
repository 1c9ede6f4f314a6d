//! Which checkpoint a run continues from: a pure function of the stored checkpoints and the deciding sink's marker.

use pipeline_api::{Code, Error, Marker, Problem, Result};

use super::Checkpoint;

/// A sink in the file whose commit can decide, with the last marker that it committed.
pub struct Decider<'a> {
    pub key: &'a str,
    pub marker: Option<Marker>,
}

impl Decider<'_> {
    /// The one of several that knows about the newest of these checkpoints.
    pub fn of<'a>(deciders: &'a [Self], stored: &[Checkpoint]) -> Option<&'a Self> {
        let key = stored.iter().rev().find_map(|checkpoint| checkpoint.decided_by.as_deref());
        deciders.iter().find(|decider| Some(decider.key) == key).or(deciders.first())
    }
}

/// The problem of a state whose deciding sink has no marker, although it has committed some.
pub fn lost_markers(holder: &str) -> Problem {
    Problem::error(format!("{holder} holds no marker, and the state says that it was given some")).with_code(Code::StateMismatch).fix(
        "check the sink's address. If the markers are lost, run once with `--on-edit copy`: it goes on from the state, and \
         repeats in Kafka whatever was delivered after that",
    )
}

/// `stored` is in order of id. Returns `None` for a first start.
pub fn decide<'a>(stored: &'a [Checkpoint], decider: Option<&Decider>) -> Result<Option<&'a Checkpoint>> {
    let marker = decider.and_then(|decider| decider.marker.as_ref());
    let lineage = stored.last().map(|newest| newest.lineage);
    if let Some(marker) = marker.filter(|marker| Some(marker.lineage) != lineage) {
        return Err(marker.foreign("the sink", lineage).fix("restore the state that belongs to it").into());
    }
    let Some(newest) = stored.last() else { return Ok(None) };
    let counts = |checkpoint: &&Checkpoint| {
        // A copy of the state that was run elsewhere may have used the same id.
        let id = checkpoint.amends.unwrap_or(checkpoint.id);
        let names_it = |marker: &Marker| marker.checkpoint == id && marker.position == checkpoint.source.position;
        let Some(key) = &checkpoint.decided_by else { return true };
        // An edit may have let another sink decide, whose first checkpoint was built on this one.
        let is_handed_over = |next: &Checkpoint| {
            next.follows == Some(checkpoint.id) && next.decided_by.as_ref().is_some_and(|other| other != key)
        };
        marker.is_some_and(names_it) || stored.iter().any(is_handed_over)
    };
    let Some(decider) = decider else {
        // Older checkpoints are removed only after a commit, so one that is alone was committed.
        return match &newest.decided_by {
            Some(key) if stored.len() > 1 && newest.amends.is_none() => Err(Error::new(
                Code::StateMismatch,
                format!(
                    "only the {key} sink knows whether checkpoint {} was committed. Run once more with that sink as it was",
                    newest.id
                ),
            )),
            _ => Ok(Some(newest)),
        };
    };
    match stored.iter().rev().find(counts) {
        Some(chosen) if marker.is_none_or(|marker| marker.checkpoint <= chosen.id) => Ok(Some(chosen)),
        _ => {
            let Some(marker) = marker else { return Err(lost_markers(&format!("the {} sink", decider.key)).into()) };
            let marked = format!("checkpoint {} at {}", marker.checkpoint, marker.position);
            Err(Error::new(
                Code::StateMismatch,
                format!(
                    "the {} sink holds {marked}, and the state holds checkpoint {} at {}. Going on could lose or repeat changes. \
                 Check the sink's address; or, if the state is old, run with `--from-savepoint`",
                    decider.key, newest.id, newest.source.position
                ),
            ))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `ids` are stored, those in `transactional` with a deciding sink. `marker` is `None` if the file has no such sink.
    fn chosen(ids: &[u64], transactional: &[u64], marker: Option<Option<u64>>) -> Result<Option<u64>, String> {
        let base = Checkpoint::first(0, "p");
        let checkpoint = |id: u64| Checkpoint {
            id,
            decided_by: transactional.contains(&id).then(|| "kafka".to_owned()),
            ..base.clone()
        };
        let stored: Vec<_> = ids.iter().copied().map(checkpoint).collect();
        let decider = marker.map(|id| Decider { key: "kafka", marker: id.map(|id| checkpoint(id).marker()) });
        decide(&stored, decider.as_ref())
            .map(|found| found.map(|checkpoint| checkpoint.id))
            .map_err(|error| error.to_string())
    }

    #[test]
    fn a_checkpoint_counts_only_if_its_transaction_committed() {
        assert_eq!(chosen(&[4, 5], &[4, 5], Some(Some(4))), Ok(Some(4)));
        assert_eq!(chosen(&[4, 5], &[4, 5], Some(Some(5))), Ok(Some(5)));
        assert_eq!(chosen(&[4, 5, 6], &[4, 5, 6], Some(Some(4))), Ok(Some(4)));
        assert_eq!(chosen(&[1, 2], &[2], Some(None)), Ok(Some(1)));
    }

    #[test]
    fn without_a_transaction_storing_decides() {
        assert_eq!(chosen(&[], &[], None), Ok(None));
        assert_eq!(chosen(&[4, 5], &[], None), Ok(Some(5)));
        assert_eq!(chosen(&[8, 9], &[9], Some(Some(3))), Ok(Some(8)));
    }

    #[test]
    fn a_deciding_sink_may_be_removed_only_after_a_finished_commit() {
        assert_eq!(chosen(&[5], &[5], None), Ok(Some(5)));
        assert!(chosen(&[4, 5], &[4, 5], None).unwrap_err().contains("only the kafka sink knows"));
    }

    #[test]
    fn state_and_marker_that_disagree_stop_the_run() {
        assert!(chosen(&[], &[], Some(Some(3))).unwrap_err().contains("is missing"));
        assert!(chosen(&[5], &[5], Some(None)).unwrap_err().contains("holds no marker"));
        assert!(chosen(&[5], &[5], Some(Some(4))).unwrap_err().contains("holds checkpoint 4"));
        assert!(chosen(&[5], &[5], Some(Some(9))).unwrap_err().contains("holds checkpoint 9"));
        assert!(chosen(&[1], &[], Some(Some(9))).unwrap_err().contains("holds checkpoint 9"));
    }
}
