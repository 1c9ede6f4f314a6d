//! Which rule, operator and sink each table meets. It goes by names alone, so it needs no server.

use std::collections::{BTreeMap, BTreeSet};

use pipeline_api::{Pattern, Place, Problem, Selector, TableId, Warning, did_you_mean};

use crate::config::Pipeline;

/// How much is known of the source's tables.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Knowledge {
    /// All of them, and a rule that meets none is a mistake.
    Complete,
    /// All of them, of a pipeline that has run. Tables come and go with no edit of the file, and that must not stop it.
    Running,
    /// Only those that the file spells out.
    Literals,
    /// The file has errors, which may be why something is missing.
    Doubtful,
}

/// Numbers are indexes of the file's rules.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Origin {
    Source { transform: Option<usize>, watermark: Option<usize> },
    Results(usize),
    Late(usize, usize),
    DeadLetters,
}

/// A table before its routes.
#[derive(Debug, Clone)]
pub struct Stream {
    pub origin: Origin,
    pub targets: Vec<TableId>,
    /// Each operator that reads it, and as which input.
    pub readers: Vec<(usize, usize)>,
}

/// A table after the routes.
#[derive(Debug, Clone, Default)]
pub struct Target {
    pub origins: Vec<TableId>,
    pub sinks: Vec<usize>,
    /// A route to it that does not say `keys-disjoint`.
    pub unvouched_route: Option<Place>,
}

#[derive(Debug, Clone, Default)]
pub struct Topology {
    pub streams: BTreeMap<TableId, Stream>,
    /// Each operator with its inputs, after those that it reads.
    pub operators: Vec<(usize, Vec<TableId>)>,
    pub targets: BTreeMap<TableId, Target>,
}

struct Builder<'a> {
    pipeline: &'a Pipeline,
    knowledge: Knowledge,
    problems: &'a mut Vec<Problem>,
    topology: Topology,
}

impl Topology {
    /// A shard with some of the tables leaves out the rules that are for others, and cannot tell what the file lacks.
    pub fn new(pipeline: &Pipeline, tables: &[TableId], knowledge: Knowledge, problems: &mut Vec<Problem>) -> Self {
        let is_part = pipeline.has_some_tables();
        Self::build(pipeline, tables, if is_part { Knowledge::Doubtful } else { knowledge }, is_part, problems)
    }

    /// For the tables of all shards.
    pub fn whole(pipeline: &Pipeline, tables: &[TableId], knowledge: Knowledge, problems: &mut Vec<Problem>) -> Self {
        Self::build(pipeline, tables, knowledge, false, problems)
    }

    fn build(
        pipeline: &Pipeline,
        tables: &[TableId],
        knowledge: Knowledge,
        is_part: bool,
        problems: &mut Vec<Problem>,
    ) -> Self {
        let mut builder = Builder { pipeline, knowledge, problems, topology: Self::default() };
        builder.add_streams(tables);
        builder.connect_operators();
        if is_part {
            builder.topology.drop_unfed_operators();
        }
        builder.check_source_rules(tables);
        builder.route();
        builder.assign_sinks();
        builder.topology
    }

    fn drop_unfed_operators(&mut self) {
        loop {
            let (count, Self { streams, operators, .. }) = (self.streams.len(), &mut *self);
            operators.retain(|(_, inputs)| inputs.iter().all(|id| streams.contains_key(id)));
            let is_fed = |index: usize| operators.iter().any(|(fed, _)| *fed == index);
            streams.retain(
                |_, stream| !matches!(stream.origin, Origin::Results(maker) | Origin::Late(maker, _) if !is_fed(maker)),
            );
            if streams.len() == count {
                return streams.values_mut().for_each(|stream| stream.readers.retain(|(reader, _)| is_fed(*reader)));
            }
        }
    }

    /// The operator's inputs, if it has found them.
    pub fn inputs(&self, operator: usize) -> &[TableId] {
        self.operators.iter().find(|(index, _)| *index == operator).map_or(&[], |(_, inputs)| inputs)
    }
}

impl Builder<'_> {
    /// Reports that something is not there, if that can be known.
    fn lacks(&mut self, is_certain_of_literals: bool, problem: Problem) {
        match self.knowledge {
            Knowledge::Complete => self.problems.push(problem),
            Knowledge::Running => self.problems.push(problem.softened(Warning::UnmatchedPattern)),
            Knowledge::Literals if is_certain_of_literals => self.problems.push(problem),
            Knowledge::Literals | Knowledge::Doubtful => {}
        }
    }

    fn unmatched<'t>(pattern: &Pattern, place: Place, tables: impl Iterator<Item = &'t TableId>) -> Problem {
        let problem = Problem::error(format!("`{}` matches none of the source's tables", pattern.text))
            .at(place)
            .about(&pattern.text);
        problem.fix(did_you_mean(&pattern.text, tables.map(TableId::to_string)))
    }

    fn add_streams(&mut self, tables: &[TableId]) {
        let pipeline = self.pipeline;
        let stream = |origin| Stream { origin, targets: Vec::new(), readers: Vec::new() };
        for id in tables {
            let transform = pipeline.transforms.iter().position(|rule| rule.tables.matches(id));
            let watermark = pipeline.watermarks.iter().position(|rule| rule.tables.matches(id));
            self.topology.streams.insert(id.clone(), stream(Origin::Source { transform, watermark }));
        }
        let mut made: Vec<_> =
            pipeline.dead_letters.iter().map(|(id, place)| (id, *place, Origin::DeadLetters)).collect();
        for (index, operator) in pipeline.operators.iter().enumerate() {
            made.push((&operator.name, operator.place, Origin::Results(index)));
            let late =
                operator.inputs.iter().enumerate().filter_map(|(side, input)| {
                    Some((input.late_table.as_ref()?, input.place, Origin::Late(index, side)))
                });
            made.extend(late);
        }
        for (id, place, origin) in made {
            if self.topology.streams.contains_key(id) {
                let problem =
                    Problem::error(format!("there are two tables named {id}")).at(place).about(id.to_string());
                self.problems.push(problem.fix("give this one another name; a `route` can merge the two"));
            } else {
                self.topology.streams.insert(id.clone(), stream(origin));
            }
        }
    }

    fn find_inputs(&mut self, index: usize) -> Option<Vec<TableId>> {
        let operator = &self.pipeline.operators[index];
        let mut inputs = Vec::new();
        for input in &operator.inputs {
            let others = || {
                self.topology.streams.iter().filter(
                    |(_, stream)| !matches!(stream.origin, Origin::Results(own) | Origin::Late(own, _) if own == index),
                )
            };
            let others = || others().filter(|(_, stream)| stream.origin != Origin::DeadLetters).map(|(id, _)| id);
            let found = others().filter(|id| input.tables.matches(id)).collect::<Vec<_>>();
            let pattern = input.tables.patterns().first()?;
            let problem = match found[..] {
                [id] if inputs.contains(id) => {
                    Problem::error(format!("{} reads {id} on both sides", operator.title())).fix("join two tables")
                }
                [id] => {
                    inputs.push(id.clone());
                    continue;
                }
                [] if self.knowledge == Knowledge::Doubtful
                    || (self.knowledge == Knowledge::Literals && !pattern.is_literal()) =>
                {
                    continue;
                }
                [] => Self::unmatched(pattern, input.place, others()),
                [a, b, ..] => Problem::error(format!("`{}` must name one table, and matches {a} and {b}", input.key))
                    .fix("name one of them"),
            };
            self.problems.push(problem.at(input.place));
        }
        Some(inputs).filter(|inputs| {
            inputs.len() == operator.inputs.len()
                && self.topology.streams[&operator.name].origin == Origin::Results(index)
        })
    }

    fn connect_operators(&mut self) {
        let mut waiting: Vec<_> =
            (0..self.pipeline.operators.len()).filter_map(|index| Some((index, self.find_inputs(index)?))).collect();
        if waiting.len() < self.pipeline.operators.len() {
            self.knowledge = Knowledge::Doubtful;
        }
        loop {
            let is_waiting = |id: &TableId| matches!(self.topology.streams[id].origin, Origin::Results(maker) | Origin::Late(maker, _) if waiting.iter().any(|(index, _)| *index == maker));
            let Some(ready) = waiting.iter().position(|(_, inputs)| !inputs.iter().any(is_waiting)) else { break };
            let (index, inputs) = waiting.remove(ready);
            for (side, id) in inputs.iter().enumerate() {
                self.check_event_time(index, side, id);
                self.topology.streams.entry(id.clone()).and_modify(|stream| stream.readers.push((index, side)));
            }
            self.topology.operators.push((index, inputs));
        }
        for operator in waiting.iter().map(|(index, _)| &self.pipeline.operators[*index]) {
            let problem = Problem::error(format!("{} reads a table that is made in a circle", operator.title()));
            self.problems.push(problem.at(operator.place).fix("let one of them read a table of the source"));
        }
    }

    fn check_event_time(&mut self, index: usize, side: usize, id: &TableId) {
        let operator = &self.pipeline.operators[index];
        let fix = match self.topology.streams[id].origin {
            _ if !operator.needs_event_time() => return,
            Origin::Source { watermark, .. } if watermark.is_some() || self.knowledge == Knowledge::Doubtful => return,
            Origin::Results(maker) if self.pipeline.operators[maker].gives_event_time() => return,
            Origin::Source { .. } => format!("add a `watermark` block with `source-table: {id}` and its `column`"),
            _ => "read another table".to_owned(),
        };
        let other_way = if operator.inputs.len() == 1 { ", or set `time: processing`" } else { "" };
        let problem = Problem::error(format!("{} goes by event time, and {id} has none", operator.title()));
        self.problems.push(problem.at(operator.inputs[side].place).fix(fix + other_way));
    }

    /// Returns whether every pattern matches.
    fn check_selector(&mut self, selector: &Selector, place: Place, tables: &[TableId]) -> bool {
        let unmatched: Vec<_> =
            selector.patterns().iter().filter(|pattern| !tables.iter().any(|id| pattern.matches(id))).collect();
        for pattern in &unmatched {
            self.lacks(pattern.is_literal(), Self::unmatched(pattern, place, tables.iter()));
        }
        unmatched.is_empty()
    }

    fn check_source_rules(&mut self, tables: &[TableId]) {
        let pipeline = self.pipeline;
        for (index, rule) in pipeline.transforms.iter().enumerate() {
            let is_used =
                self.topology.streams.values().any(
                    |stream| matches!(stream.origin, Origin::Source { transform, .. } if transform == Some(index)),
                );
            if self.check_selector(&rule.tables, rule.place, tables) && !is_used {
                let problem =
                    Problem::error("this transform never applies, since only the first that matches a table does");
                let is_literal = rule.tables.patterns().iter().all(Pattern::is_literal);
                self.lacks(is_literal, problem.at(rule.place).fix("move it up, or make one rule of the two with CASE"));
            }
        }
        for (index, rule) in pipeline.watermarks.iter().enumerate() {
            let mut streams =
                self.topology.streams.values().filter(
                    |stream| matches!(stream.origin, Origin::Source { watermark, .. } if watermark == Some(index)),
                );
            let is_used = streams
                .any(|stream| stream.readers.iter().any(|(reader, _)| pipeline.operators[*reader].takes_event_time()));
            if self.check_selector(&rule.tables, rule.place, tables) && !is_used {
                let problem = Problem::error("this watermark never applies: no window or join goes by it");
                self.lacks(
                    true,
                    problem.at(rule.place).fix("remove it; a table has the first watermark that matches it"),
                );
            }
        }
    }

    fn route(&mut self) {
        let pipeline = self.pipeline;
        let mut used = BTreeSet::new();
        for (id, stream) in &mut self.topology.streams {
            // Dead letters must be found under the name that the file gives.
            let routes = pipeline.routes.iter().enumerate().filter(|_| stream.origin != Origin::DeadLetters);
            let matches = routes.filter_map(|(index, route)| Some((index, route, route.apply(id)?)));
            for (index, route, target) in matches.take(if pipeline.takes_first_route { 1 } else { usize::MAX }) {
                used.insert(index);
                match target {
                    Ok(target) if stream.targets.contains(&target) => {}
                    Ok(target) => {
                        let unvouched = &mut self.topology.targets.entry(target.clone()).or_default().unvouched_route;
                        *unvouched = unvouched.or((!route.has_disjoint_keys).then_some(route.place));
                        stream.targets.push(target);
                    }
                    Err(text) => {
                        let problem = Problem::error(format!("this route would name {id} `{text}`")).at(route.place);
                        self.problems.push(problem.fix("make it one to three names with dots between them"));
                    }
                }
            }
            if stream.targets.is_empty() {
                stream.targets.push(id.clone());
            }
            stream
                .targets
                .iter()
                .for_each(|target| self.topology.targets.entry(target.clone()).or_default().origins.push(id.clone()));
        }
        for (_, route) in pipeline.routes.iter().enumerate().filter(|(index, _)| !used.contains(index)) {
            let guess = did_you_mean(&route.text, self.topology.streams.keys().map(TableId::to_string));
            let problem = Problem::error(format!("the route of `{}` applies to no table", route.text)).at(route.place);
            self.lacks(false, problem.fix(format!("{guess} A route matches a whole id, in its letter case")));
        }
    }

    fn assign_sinks(&mut self) {
        let (pipeline, Topology { streams, targets, .. }) = (self.pipeline, &mut self.topology);
        for (id, target) in targets.iter_mut() {
            let is_read = target.origins.iter().all(|origin| !streams[origin].readers.is_empty());
            let takes = |index: &usize| {
                pipeline.sinks[*index].tables.as_ref().map_or(!is_read, |selector| selector.matches(id))
            };
            target.sinks = (0..pipeline.sinks.len()).filter(takes).collect();
        }
        let ids: Vec<TableId> = targets.keys().cloned().collect();
        let is_taken = |stream: &Stream| {
            !stream.readers.is_empty() || stream.targets.iter().any(|target| !targets[target].sinks.is_empty())
        };
        let untaken: Vec<_> = streams
            .values()
            .filter(|stream| !is_taken(stream))
            .map(|stream| (stream.targets[0].clone(), stream.origin))
            .collect();
        for sink in &pipeline.sinks {
            for pattern in sink
                .tables
                .iter()
                .flat_map(Selector::patterns)
                .filter(|pattern| !ids.iter().any(|id| pattern.matches(id)))
            {
                self.lacks(false, Self::unmatched(pattern, sink.place, ids.iter()));
            }
        }
        let Some(sink) = pipeline.sinks.first().filter(|_| self.knowledge != Knowledge::Doubtful) else { return };
        for (id, origin) in untaken {
            let problem = Problem::error(format!("no sink takes table {id}")).at(sink.place);
            match origin {
                Origin::Source { .. } => {
                    self.lacks(true, problem.fix("add it to a sink's `tables`, or to the source's `tables.exclude`"))
                }
                _ => self.problems.push(problem.fix("add it to a sink's `tables`")),
            }
        }
    }
}
