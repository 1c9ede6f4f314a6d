//! The file that says how many shards a state folder or a savepoint has.
//!
//! **Invariant.** Only the shards of that count run. Two counts at once would each deliver every row.
//!
//! **Crashes.** A change of the count is written before any new shard has a state, and can be repeated.

use pipeline_api::{Code, Error, Result, Shard, counted};
use pipeline_plan::config::Pipeline;
use pipeline_plan::shard::folder;
use pipeline_storage::Location;
use serde::{Deserialize, Serialize};

use super::savepoint::Savepoint;
use super::{sealed, store};

const KIND: &str = "shards";

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct ShardCount {
    pub count: u32,
}

/// One shard's part of a savepoint, or an unsplit pipeline's whole, with the folder that it is in.
pub fn open_savepoint(root: &Location, shard: Option<Shard>) -> Result<(Savepoint, Location)> {
    let location = folder(root, shard);
    if let Some(ShardCount { count }) = ShardCount::read(root)?
        && !Savepoint::is_at(&location)?
    {
        let error = match shard.filter(|shard| shard.count == count) {
            Some(shard) => Error::new(Code::NotFound, format!("savepoint {root} lacks shard {shard}"))
                .with_fix("save that shard to the same place"),
            None => Error::new(Code::InvalidRequest, format!("savepoint {root} is of {}", counted(count, "shard")))
                .with_fix(format!("name one with `--shard I/{count}`")),
        };
        return Err(error);
    }
    Ok((Savepoint::open(&location)?, location))
}

impl ShardCount {
    pub fn read(root: &Location) -> Result<Option<Self>> {
        let file = root.join(KIND);
        let decode = |bytes: Vec<u8>| sealed::decode(KIND, &bytes, "Restore it from a backup");
        file.read()?.map(decode).transpose().map_err(|error| error.within(file))
    }

    /// Stores this count unless there is one already, and returns the one that is stored.
    pub fn create(self, root: &Location) -> Result<Self> {
        if root.join(KIND).create(&sealed::encode(KIND, &self)?)? {
            Ok(self)
        } else {
            Ok(Self::read(root)?.unwrap_or(self))
        }
    }

    pub fn replace(self, root: &Location) -> Result<()> {
        if Self::read(root)?.is_some_and(|found| found != self) {
            root.join(KIND).remove()?;
        }
        self.create(root).map(drop)
    }

    /// The shards that a count stands for. With no count there is one pipeline that is not split.
    pub fn members(count: Option<Self>) -> Vec<Option<Shard>> {
        count.map_or(vec![None], |Self { count }| Shard::all(count).map(Some).collect())
    }

    fn of(pipeline: &Pipeline) -> Option<Self> {
        pipeline.shard().map(|shard| Self { count: shard.count })
    }

    /// Fails if the state belongs to another number of shards. It changes nothing.
    pub fn check(pipeline: &Pipeline) -> Result<()> {
        Self::check_found(pipeline, Self::read(pipeline.state_root())?)
    }

    /// Makes an unused state folder belong to this pipeline's number of shards, or fails as [`Self::check`] does.
    pub fn register(pipeline: &Pipeline) -> Result<()> {
        let root = pipeline.state_root();
        let found = Self::read(root)?;
        Self::check_found(pipeline, found)?;
        match Self::of(pipeline) {
            own if own == found => Ok(()),
            Some(own) => own.replace(root),
            None => root.join(KIND).remove(),
        }
    }

    fn check_found(pipeline: &Pipeline, found: Option<Self>) -> Result<()> {
        if found == Self::of(pipeline) {
            return Ok(());
        }

        // This pipeline's own state counts too: a count that has replaced its count may have yet to start.
        let root = pipeline.state_root();
        let states = Self::members(found).into_iter().map(|shard| folder(root, shard));
        for state in states.chain([pipeline.state.clone()]) {
            if store::newest(&state)?.is_some() {
                return Err(split_otherwise(root, found));
            }
        }
        Ok(())
    }

    /// Removes the file once the last of its shards has been torn down.
    pub fn tidy(root: &Location) -> Result<()> {
        for shard in Self::members(Self::read(root)?) {
            if store::newest(&folder(root, shard))?.is_some() {
                return Ok(());
            }
        }
        root.join(KIND).remove()?;
        let _ = root.local().map(std::fs::remove_dir);
        Ok(())
    }
}

fn split_otherwise(root: &Location, found: Option<ShardCount>) -> Error {
    let (split, flag) = match found {
        Some(ShardCount { count }) => (format!("is split into {count}"), format!("with `--shard I/{count}`")),
        None => ("is not split".to_owned(), "without `--shard`".to_owned()),
    };
    Error::new(Code::StateMismatch, format!("the pipeline in {root} {split}")).with_fix(format!(
        "run it {flag}; or take a savepoint of all of it with `--stop`, and start each new shard with `--from-savepoint`"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_1_file_opens() {
        let root = Location::Local(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/v1").into());
        assert_eq!(ShardCount::read(&root).unwrap(), Some(ShardCount { count: 3 }));
    }
}
