//! What the sources of a list keep on their servers.

use std::collections::BTreeMap;

use async_trait::async_trait;
use pipeline_api::{Code, Error, LogRetention, Problem, Result, SourceState};

use super::Sources;
use crate::SourceBlock;
use crate::state::ListState;

impl Sources {
    fn retaining(&self) -> Vec<(&SourceBlock, &dyn LogRetention)> {
        self.blocks.iter().filter_map(|block| Some((block, block.config.as_log_retention()?))).collect()
    }

    /// The sources that the state has, each with its part of it.
    fn with_own_states(&self, saved: &SourceState) -> Result<Vec<(&SourceBlock, SourceState)>> {
        let state = ListState::load(saved, &self.blocks)?;
        Ok(self.blocks.iter().filter_map(|block| Some((block, state.state_of(block, saved)?))).collect())
    }

    /// Reads what [`LogRetention::keep_log`] has returned: `SOURCE=NAME`, with commas between them. A name alone is from a
    /// savepoint of a single source.
    fn kept_logs<'a>(&'a self, names: Option<&'a str>) -> BTreeMap<&'a str, &'a str> {
        let names = names.into_iter().flat_map(|names| names.split(','));
        names.map(|name| name.split_once('=').unwrap_or((&self.first().name, name))).collect()
    }
}

#[async_trait]
impl LogRetention for Sources {
    fn holder(&self) -> String {
        Vec::from_iter(self.retaining().into_iter().map(|(_, retention)| retention.holder())).join(", ")
    }

    fn kept_objects(&self) -> String {
        let each = self.retaining().into_iter().map(|(block, retention)| block.within(&retention.kept_objects()));
        Vec::from_iter(each).join("\n")
    }

    fn left_behind(&self) -> String {
        let each = self.retaining().into_iter().map(|(block, retention)| block.within(&retention.left_behind()));
        Vec::from_iter(each).join("\n")
    }

    async fn keep_log(&self) -> Result<String> {
        let mut names = Vec::new();
        for (block, retention) in self.retaining() {
            match retention.keep_log().await {
                Ok(name) => names.push(format!("{}={name}", block.name)),
                Err(error) => {
                    if !names.is_empty() {
                        self.release_log(&names.join(",")).await?;
                    }
                    return Err(block.outer_error(error));
                }
            }
        }
        Ok(names.join(","))
    }

    fn describe_kept_log(&self, names: &str) -> String {
        let kept = self.kept_logs(Some(names));
        let describe = |(block, retention): (&SourceBlock, &dyn LogRetention)| {
            Some(block.within(&retention.describe_kept_log(kept.get(block.name.as_str())?)))
        };
        Vec::from_iter(self.retaining().into_iter().filter_map(describe)).join("\n")
    }

    async fn release_log(&self, names: &str) -> Result<()> {
        let kept = self.kept_logs(Some(names));
        for (block, retention) in self.retaining() {
            if let Some(name) = kept.get(block.name.as_str()) {
                retention.release_log(name).await.map_err(|error| block.outer_error(error))?;
            }
        }
        Ok(())
    }

    async fn check_rewind(&self, saved: &SourceState, kept_log: Option<&str>) -> Result<()> {
        let kept = self.kept_logs(kept_log);
        let states = self.with_own_states(saved)?;
        if states.len() < self.blocks.len() {
            let message =
                "the file has a source that the savepoint lacks, and that source cannot go back with the others";
            return Err(Error::new(Code::InvalidRequest, message)
                .with_fix("go back with the sources that the savepoint has, and add the others then"));
        }
        for (block, own) in states {
            let outcome = match block.config.as_log_retention() {
                Some(retention) => retention.check_rewind(&own, kept.get(block.name.as_str()).copied()).await,
                None => {
                    let problems = block.config.inspect(Some(&own)).await.problems;
                    problems.into_iter().find(Problem::is_error).map_or(Ok(()), |problem| Err(problem.into()))
                }
            };
            outcome.map_err(|error| block.outer_error(error))?;
        }
        Ok(())
    }

    async fn rewind(&self, saved: &SourceState, kept_log: Option<&str>) -> Result<()> {
        let kept = self.kept_logs(kept_log);
        for (block, own) in self.with_own_states(saved)? {
            if let Some(retention) = block.config.as_log_retention() {
                let kept_log = kept.get(block.name.as_str()).copied();
                retention.rewind(&own, kept_log).await.map_err(|error| block.outer_error(error))?;
            }
        }
        Ok(())
    }

    async fn owned_objects(&self, saved: &SourceState) -> Result<Vec<String>> {
        let mut objects = Vec::new();
        for (block, own) in self.with_own_states(saved)? {
            if let Some(retention) = block.config.as_log_retention() {
                let owned = retention.owned_objects(&own).await.map_err(|error| block.outer_error(error))?;
                objects.extend(owned.iter().map(|object| format!("{object} of source {}", block.name)));
            }
        }
        Ok(objects)
    }

    async fn tear_down(&self, saved: &SourceState) -> Result<()> {
        for (block, own) in self.with_own_states(saved)? {
            if let Some(retention) = block.config.as_log_retention() {
                retention.tear_down(&own).await.map_err(|error| block.outer_error(error))?;
            }
        }
        Ok(())
    }
}
