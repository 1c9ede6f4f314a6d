//! The file that says how many shards a state folder or a savepoint has.
//!
//! **Invariant.** Only the shards of that count run. Two counts at once would each deliver every row.
//!
//! **Crashes.** A change of the count is written before any new shard has a state, and can be repeated.

use pipeline_api::{Error, Result, Shard};
use serde::{Deserialize, Serialize};

use crate::checkpoint::{self, Savepoint, sealed};
use pipeline_plan::config::Pipeline;
use pipeline_storage::Location;

const KIND: &str = "shards";

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct ShardCount {
    pub count: u32,
}

/// Of one shard, within a state folder or a savepoint.
pub fn folder(root: &Location, shard: Option<Shard>) -> Location {
    shard.map_or_else(|| root.clone(), |shard| root.join(&format!("shard-{}", shard.label())))
}

/// One shard's part of a savepoint, or an unsplit pipeline's whole, with the folder that it is in.
pub fn open_savepoint(root: &Location, shard: Option<Shard>) -> Result<(Savepoint, Location)> {
    let location = folder(root, shard);
    if let Some(ShardCount { count }) = ShardCount::read(root)?
        && !Savepoint::is_at(&location)?
    {
        return Err(Error::fatal(match shard.filter(|shard| shard.count == count) {
            Some(shard) => format!("savepoint {root} lacks shard {shard}\n  fix: save that shard to the same place"),
            None => format!("savepoint {root} is of {count} shards\n  fix: name one with `--shard I/{count}`"),
        }));
    }
    Ok((Savepoint::open(&location)?, location))
}

impl ShardCount {
    pub fn read(root: &Location) -> Result<Option<Self>> {
        let file = root.join(KIND);
        let decode = |bytes: Vec<u8>| sealed::decode(KIND, &bytes, "Restore it from a backup");
        file.read()?.map(decode).transpose().map_err(|error| error.within(file))
    }

    /// Returns the one that counts, which is another if that came first.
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

    /// The shards that it stands for. With no census there is one pipeline that is not split.
    pub fn members(census: Option<Self>) -> Vec<Option<Shard>> {
        census.map_or(vec![None], |census| Shard::all(census.count).map(Some).collect())
    }

    /// Fails if the state belongs to another number of shards. If it `enrols`, an unused one becomes this pipeline's.
    pub fn check(pipeline: &Pipeline, enrols: bool) -> Result<()> {
        let root = pipeline.state_root();
        let own = pipeline.shard().map(|shard| Self { count: shard.count });
        let found = Self::read(root)?;
        if found == own {
            return Ok(());
        }
        // Without a state of its own, a count that has replaced this one's has yet to start.
        let mut states =
            Self::members(found).into_iter().map(|shard| folder(root, shard)).chain([pipeline.state.clone()]);
        if states.try_fold(false, |is_used, state| Ok::<_, Error>(is_used || checkpoint::newest(&state)?.is_some()))? {
            let (was, flag) = found
                .map_or(("is not split".to_owned(), "without `--shard`".to_owned()), |Self { count }| {
                    (format!("is split into {count}"), format!("with `--shard I/{count}`"))
                });
            return Err(Error::fatal(format!(
                "the pipeline in {root} {was}\n  fix: run it {flag}; or take a savepoint of all of it with `--stop`, and start each new shard with `--from-savepoint`"
            )));
        }
        match own {
            _ if !enrols => Ok(()),
            Some(own) => own.replace(root),
            None => root.join(KIND).remove(),
        }
    }

    /// After a teardown. The file goes with the last of its shards.
    pub fn tidy(root: &Location) -> Result<()> {
        for shard in Self::members(Self::read(root)?) {
            if checkpoint::newest(&folder(root, shard))?.is_some() {
                return Ok(());
            }
        }
        root.join(KIND).remove()?;
        let _ = root.local().map(std::fs::remove_dir);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_1_file_opens() {
        let root = Location::Local(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/v1").into());
        assert_eq!(ShardCount::read(&root).unwrap(), Some(ShardCount { count: 3 }));
    }
}
