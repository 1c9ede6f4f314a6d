//! The sink's part of a checkpoint.

use pipeline_api::{Marker, TableId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::keys::Identity;
use crate::removals::RemovalsFile;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TableState {
    pub table: TableId,
    pub uuid: Uuid,
    /// The marker that the table has before the pending commit.
    pub checkpoint: u64,
    /// The earliest marker with the same rows, if later commits have only moved the marker.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unchanged_since: Option<u64>,
    /// It owns every file that has no tag of one of the others.
    #[serde(flatten)]
    pub first: Share,
    /// Of the further tables that have been merged into it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub others: Vec<Share>,
}

/// The rows that came from one source table. They have files of their own, so its changes touch no other's.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Share {
    /// `None` where it has the table's own id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<TableId>,
    /// A copy of all its rows is under way, so reads and inserts replace the row with their key.
    pub is_recopied: bool,
    /// Inserts may bring a key that it holds, and replace that row: it has kept rows through a TRUNCATE, or taken upserts.
    pub has_truncated_rows: bool,
    /// Its source table has been dropped, and its rows with it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_dropped: bool,
    /// The removals of every commit since the copy began, which name each key that it has written. They tell new rows from
    /// old ones in the files that another engine rewrites meanwhile. A merged table has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recopied_keys: Option<Vec<RemovalsFile>>,
    pub pending: Option<Pending>,
}

/// A commit, in a form that can be finished by any later run.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Pending {
    pub marker: Marker,
    pub effects: Effects,
    /// Iceberg's JSON for each data file, in the order of their rows.
    pub files: Vec<String>,
    /// In place of `files`, as Avro in base64. JSON cannot hold every partition value, such as bytes and NaN.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partitioned_files: Option<String>,
    /// The id of their partition spec.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub spec: i32,
    pub removals: Option<RemovalsFile>,
    pub identity: Identity,
}

fn is_zero(number: &i32) -> bool {
    *number == 0
}

/// What a commit does beside adding and removing rows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Effects {
    /// Every earlier row goes.
    pub truncates: bool,
    /// Every earlier row is to go when the copy that starts here ends.
    pub starts_recopy: bool,
    pub ends_recopy: bool,
    pub drops: bool,
    /// Every earlier row of every share goes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub empties: bool,
}

impl TableState {
    pub fn new(table: &TableId, uuid: Uuid, checkpoint: u64, first_origin: &TableId) -> Self {
        let first = Share { origin: Some(first_origin.clone()).filter(|origin| origin != table), ..Share::default() };
        Self { table: table.clone(), uuid, checkpoint, unchanged_since: None, first, others: Vec::new() }
    }

    pub fn shares(&self) -> impl Iterator<Item = &Share> {
        [&self.first].into_iter().chain(&self.others)
    }

    pub fn share_mut(&mut self, index: usize) -> &mut Share {
        index.checked_sub(1).map_or(&mut self.first, |other| &mut self.others[other])
    }

    /// The index of the origin's share, which is added if it has none.
    pub fn claim(&mut self, origin: &TableId) -> usize {
        let found = self.shares().position(|share| share.origin.as_ref().unwrap_or(&self.table) == origin);
        found.unwrap_or_else(|| {
            self.others.push(Share { origin: Some(origin.clone()), ..Share::default() });
            self.others.len()
        })
    }

    /// What stands in the names of a share's files. Stored files and properties have it, so it never changes.
    pub fn tag(&self, share: usize) -> Option<String> {
        let origin = self.others.get(share.checked_sub(1)?)?.origin.as_ref()?;
        Some(format!("{:016x}", xxhash_rust::xxh3::xxh3_64(origin.parts().join("\0").as_bytes())))
    }

    pub fn pending(&self) -> impl Iterator<Item = (usize, &Pending)> {
        self.shares().enumerate().filter_map(|(index, share)| Some((index, share.pending.as_ref()?)))
    }

    pub fn next_marker(&self) -> Option<&Marker> {
        self.pending().next().map(|(_, pending)| &pending.marker)
    }

    /// Whether a table with this marker is as it must be before the pending commit.
    pub fn has_rows_of(&self, marker: u64) -> bool {
        (self.unchanged_since.unwrap_or(self.checkpoint)..=self.checkpoint).contains(&marker)
    }

    /// The removals that are of no more use once the pending commit is done.
    pub fn spent_removals(&self) -> Vec<&RemovalsFile> {
        let mut spent = Vec::new();
        for share in self.shares() {
            match &share.recopied_keys {
                Some(_) if share.is_recopied => {}
                Some(all) => spent.extend(all),
                None => spent.extend(share.pending.iter().filter_map(|pending| pending.removals.as_ref())),
            }
        }
        spent
    }

    pub fn drops(&self) -> bool {
        self.pending().any(|(_, pending)| pending.effects.drops)
    }

    /// Moves on to how the table is after its pending commit. Returns whether it still exists then.
    pub fn settle(&mut self) -> bool {
        let drops = self.drops();
        let is_idle = |(_, pending): (usize, &Pending)| {
            pending.files.is_empty()
                && pending.partitioned_files.is_none()
                && pending.removals.is_none()
                && pending.effects == Effects::default()
        };
        if self.next_marker().is_some() {
            let is_unchanged = self.pending().all(is_idle);
            self.unchanged_since = is_unchanged.then_some(self.unchanged_since.unwrap_or(self.checkpoint));
        }
        self.checkpoint = self.next_marker().map_or(self.checkpoint, |marker| marker.checkpoint);
        for index in 0..=self.others.len() {
            let share = self.share_mut(index);
            share.pending = None;
            share.recopied_keys.take_if(|_| !share.is_recopied);
        }
        !drops
    }
}
