//! Chooses the files to rewrite: small ones, and those that have lost many rows.

use std::collections::HashMap;

use iceberg::spec::{DataFile, DataFileFormat};
use roaring::RoaringTreemap;

use super::target::Target;
use crate::format::{Partition, is_own_file, origin_label};
use crate::snapshot::listing::ListedFile;
use crate::snapshot::{Positions, worth_merging};
use crate::table::{Table, properties};

/// Up to this much of a partition is rewritten for any reason.
const CHEAP_BYTES: u64 = 8 << 20;
/// One commit rewrites at most this much.
const MOST_INPUTS: usize = 2000;
const MOST_BYTES: u64 = 2 << 30;

#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    /// The table has had enough commits for a round of upkeep.
    Round,
    /// The table has had no commit for a while, so any two files or any delete are reason enough.
    Quiet,
}

/// One partition of one origin. Files of different groups are never merged.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Group {
    pub partition: Partition,
    /// The origin's label in the names of files.
    pub label: Option<String>,
}

impl Group {
    /// Returns `None` for a file that must be left alone. In a merged table, another engine's file may hold rows of any
    /// origin.
    pub fn of(file: &ListedFile, target: &Target) -> Option<Self> {
        if file.format != DataFileFormat::Parquet || (target.is_merged && !is_own_file(&file.path)) {
            return None;
        }
        Some(Self { partition: file.partition.clone(), label: origin_label(&file.path).map(str::to_owned) })
    }
}

#[derive(Default)]
pub struct Plan {
    /// The groups that are due. Their delete files are merged too, even if no data file is rewritten.
    pub groups: Vec<Group>,
    pub rewrites: Vec<Rewrite>,
}

/// Data files that become one.
pub struct Rewrite {
    pub group: Group,
    pub inputs: Vec<Input>,
    /// The new file, once it is written. There is none if no row is left.
    pub output: Option<DataFile>,
}

pub struct Input {
    pub file: ListedFile,
    /// The rows that the file had lost when the plan was made.
    pub deleted: RoaringTreemap,
}

impl Input {
    pub fn new(file: ListedFile, deleted: &Positions) -> Self {
        Self { deleted: deleted.get(&file.path).cloned().unwrap_or_default(), file }
    }

    pub fn kept_rows(&self) -> RoaringTreemap {
        let mut rows = RoaringTreemap::new();
        rows.insert_range(0..self.file.rows);
        rows - &self.deleted
    }
}

/// About how much memory it takes to copy these files into one.
pub fn memory_to_copy<'a>(inputs: impl IntoIterator<Item = &'a Input>) -> u64 {
    (2 << 20) + 4 * inputs.into_iter().map(|input| input.file.bytes).sum::<u64>()
}

/// What the choice depends on.
pub struct Planner<'a> {
    pub table: &'a Table,
    pub deleted: &'a Positions,
    /// This many small files make a group due.
    pub enough_files: usize,
    pub occasion: Occasion,
}

/// How much one commit has taken on so far.
#[derive(Default)]
struct Workload {
    files: usize,
    bytes: u64,
}

/// Files that fit in one file of the target size.
struct Bin<'a> {
    files: Vec<&'a ListedFile>,
    bytes: u64,
}

impl Planner<'_> {
    pub fn plan(&self, target: &Target, live: &[ListedFile]) -> Plan {
        let mut groups = HashMap::<Group, Vec<&ListedFile>>::new();
        for file in live {
            if let Some(group) = Group::of(file, target) {
                groups.entry(group).or_default().push(file);
            }
        }

        let target_bytes = self.table.file_factory().target_bytes;
        let mut plan = Plan::default();
        let mut workload = Workload::default();
        for (group, files) in groups {
            let Some(inputs) = self.inputs_if_due(&group, &files, target_bytes) else {
                continue;
            };
            for bin in self.pack(inputs, target_bytes, &mut workload) {
                if self.is_worth_rewriting(&bin.files) {
                    let inputs = bin.files.into_iter().map(|file| self.input(file)).collect();
                    plan.rewrites.push(Rewrite { group: group.clone(), inputs, output: None });
                }
            }
            plan.groups.push(group);
        }
        plan
    }

    /// The data files to rewrite among those of one group. Returns `None` if the group is not due.
    fn inputs_if_due<'f>(
        &self,
        group: &Group,
        files: &[&'f ListedFile],
        target_bytes: u64,
    ) -> Option<Vec<&'f ListedFile>> {
        // During a re-snapshot, the origin's older files are about to go, and must not be mixed with the new ones.
        let resnapshot_after = self.table.number(&properties::resnapshot_after(group.label.as_deref()));
        let may_be_old = |file: &ListedFile| {
            resnapshot_after.is_some_and(|after| file.sequence <= after as i64 || !is_own_file(&file.path))
        };

        let mut small = Vec::new();
        // These have lost a quarter of their rows or more.
        let mut sparse = Vec::new();
        for &file in files.iter().filter(|file| file.is_data() && !may_be_old(file)) {
            if 4 * self.lost_rows(file) >= file.rows.max(1) {
                sparse.push(file);
            } else if file.bytes < target_bytes / 2 {
                small.push(file);
            }
        }
        let is_wasteful = sparse.iter().map(|file| file.bytes).sum::<u64>() > CHEAP_BYTES;

        let mut inputs = worth_merging(small, |file| self.live_bytes(file), CHEAP_BYTES);
        inputs.extend(sparse);

        let delete_files = files.iter().filter(|file| !file.is_data()).count();
        let is_due = is_wasteful
            || inputs.len().max(delete_files) >= self.enough_files
            || (self.occasion == Occasion::Quiet && self.is_worth_rewriting(&inputs));
        is_due.then_some(inputs)
    }

    /// Fills bins in the order of the files' keys, until the commit has taken on as much as it may.
    fn pack<'f>(&self, mut inputs: Vec<&'f ListedFile>, target_bytes: u64, workload: &mut Workload) -> Vec<Bin<'f>> {
        inputs.sort_by_key(|file| (file.orders, file.sequence));

        let mut bins = Vec::<Bin>::new();
        for file in inputs {
            let bytes = self.live_bytes(file);
            workload.files += 1;
            workload.bytes += bytes;
            if workload.files > MOST_INPUTS || workload.bytes > MOST_BYTES.max(target_bytes.saturating_mul(2)) {
                break;
            }

            match bins.last_mut() {
                Some(bin) if bin.bytes + bytes <= target_bytes => {
                    bin.files.push(file);
                    bin.bytes += bytes;
                }
                _ => bins.push(Bin { files: vec![file], bytes }),
            }
        }
        bins
    }

    /// A single file that has all its rows would only be written again as it is.
    fn is_worth_rewriting(&self, files: &[&ListedFile]) -> bool {
        files.len() > 1 || files.iter().any(|file| self.lost_rows(file) > 0)
    }

    fn lost_rows(&self, file: &ListedFile) -> u64 {
        self.deleted.get(&file.path).map_or(0, RoaringTreemap::len).min(file.rows)
    }

    /// An estimate of the size that a file's remaining rows have.
    fn live_bytes(&self, file: &ListedFile) -> u64 {
        let lost_part = self.lost_rows(file) as f64 / file.rows.max(1) as f64;
        (file.bytes as f64 * (1.0 - lost_part)) as u64
    }

    fn input(&self, file: &ListedFile) -> Input {
        Input::new(file.clone(), self.deleted)
    }
}
