//! Which source of a list takes the next step, and for how long.

use std::time::Duration;

use pipeline_api::TableId;

use super::member::Member;

/// The longest that one source may wait for its server while another may have something.
const SLICE: Duration = Duration::from_millis(10);
/// A source that is further behind than this has enough to fill a slice.
const BACKLOG_LAG: Duration = Duration::from_millis(20);

/// A table whose rows look up those of another source's table, and are never revised.
pub struct Dependency {
    pub table: TableId,
    /// The indexes of the table's source, and of the one that it looks into.
    pub member: usize,
    pub needed: usize,
}

#[derive(Default)]
pub struct Turns {
    last: usize,
    pub dependencies: Vec<Dependency>,
}

pub struct Turn {
    pub member: usize,
    /// How long its step may wait. With `None`, it is the only one that can take a step.
    pub patience: Option<Duration>,
}

impl Turns {
    /// The dependencies whose tables must wait now, since they would look up stale rows.
    pub fn unmet<'a>(&'a self, members: &'a [Member]) -> impl Iterator<Item = &'a Dependency> {
        self.dependencies.iter().filter(|dependency| {
            let needed = &members[dependency.needed];
            // Sources that wait for each other would never catch up.
            needed.absence.is_some() || (!needed.is_ready() && !self.leads(dependency.needed, dependency.member))
        })
    }

    /// Whether one source depends on another, through any number of others.
    fn leads(&self, from: usize, to: usize) -> bool {
        let mut reached = vec![from];
        while let Some(next) =
            self.dependencies.iter().find(|next| reached.contains(&next.member) && !reached.contains(&next.needed))
        {
            reached.push(next.needed);
        }
        reached.contains(&to)
    }

    /// Whether a source takes no step for now. One that has partitions only pauses those that must wait.
    pub fn is_held(&self, members: &[Member], index: usize) -> bool {
        let member = &members[index];
        member.absence.is_some()
            || (!member.block.properties.has_partitions && self.unmet(members).any(|unmet| unmet.member == index))
    }

    /// Returns `None` if no source can take a step.
    pub fn next(&mut self, members: &[Member]) -> Option<Turn> {
        // A checkpoint would rather not split a transaction, so no other source opens one meanwhile.
        if members[self.last].last_step.is_some_and(|step| step.inside_transaction) {
            return Some(Turn { member: self.last, patience: None });
        }

        let order = (1..=members.len()).map(|distance| (self.last + distance) % members.len());
        let able =
            Vec::from_iter(order.filter(|&index| !members[index].has_finished() && !self.is_held(members, index)));
        let (&member, others) = able.split_first()?;
        self.last = member;

        let has_backlog =
            members[member].is_active && members[member].last_step.is_some_and(|step| step.lag > BACKLOG_LAG);
        let must_hurry = !has_backlog && others.iter().any(|&other| members[other].is_active);
        let patience = if must_hurry { Duration::ZERO } else { SLICE };
        Some(Turn { member, patience: (!others.is_empty()).then_some(patience) })
    }
}
