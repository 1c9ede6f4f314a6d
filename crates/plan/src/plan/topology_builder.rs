//! Builds a [`Topology`], and reports the rules that match nothing and the tables that go nowhere.

use std::collections::{BTreeMap, BTreeSet};

use pipeline_api::{Pattern, Place, Problem, Selector, TableId, Warning, did_you_mean};

use super::topology::{BranchNode, Knowledge, OperatorNode, Origin, Step, Stream, StreamReader, Topology};
use crate::config::Pipeline;

impl Topology {
    /// The topology of this instance. A shard that has only some of the tables leaves out the operators that read
    /// others, and cannot tell whether a rule matches nothing.
    pub fn new(pipeline: &Pipeline, tables: &[TableId], knowledge: Knowledge, problems: &mut Vec<Problem>) -> Self {
        if pipeline.is_sharded_by_table() || knowledge == Knowledge::Partial {
            Self::partial(pipeline, tables, problems)
        } else {
            Self::whole(pipeline, tables, knowledge, problems)
        }
    }

    /// The topology of only some of the tables that the file names.
    pub fn partial(pipeline: &Pipeline, tables: &[TableId], problems: &mut Vec<Problem>) -> Self {
        let mut builder = Builder::start(pipeline, tables, Knowledge::Doubtful, problems);
        builder.drop_steps_without_inputs();
        builder.finish()
    }

    /// The topology of all shards together.
    pub fn whole(pipeline: &Pipeline, tables: &[TableId], knowledge: Knowledge, problems: &mut Vec<Problem>) -> Self {
        Builder::start(pipeline, tables, knowledge, problems).finish()
    }
}

struct Builder<'a> {
    pipeline: &'a Pipeline,
    /// The source's tables.
    tables: &'a [TableId],
    knowledge: Knowledge,
    problems: &'a mut Vec<Problem>,
    topology: Topology,
}

/// What must be known of the source's tables to be sure that something is missing.
#[derive(Clone, Copy, PartialEq)]
enum Needs {
    LiteralTables,
    AllTables,
}

impl Needs {
    fn for_patterns(patterns: &[Pattern]) -> Self {
        if patterns.iter().all(Pattern::is_literal) { Self::LiteralTables } else { Self::AllTables }
    }
}

impl<'a> Builder<'a> {
    fn start(
        pipeline: &'a Pipeline,
        tables: &'a [TableId],
        knowledge: Knowledge,
        problems: &'a mut Vec<Problem>,
    ) -> Self {
        let mut builder = Self { pipeline, tables, knowledge, problems, topology: Topology::default() };
        builder.add_source_streams();
        builder.add_derived_streams();
        builder.connect_steps();
        builder
    }

    fn finish(mut self) -> Topology {
        self.check_transforms();
        self.check_watermarks();
        self.check_united_times();
        self.apply_routes();
        self.assign_sinks();
        self.check_sink_patterns();
        self.check_unused_tables();
        self.topology
    }

    /// Reports that something is missing, if enough is known to say so.
    fn report_missing(&mut self, needs: Needs, problem: Problem) {
        match self.knowledge {
            Knowledge::Complete => self.problems.push(problem),
            Knowledge::Running => self.problems.push(problem.softened(Warning::UnmatchedPattern)),
            Knowledge::Literals if needs == Needs::LiteralTables => self.problems.push(problem),
            Knowledge::Literals | Knowledge::Partial | Knowledge::Doubtful => {}
        }
    }

    fn add_source_streams(&mut self) {
        for id in self.tables {
            let transform = self.pipeline.transforms.iter().position(|rule| rule.tables.matches(id));
            let watermark = self.pipeline.watermarks.iter().position(|rule| rule.tables.matches(id));
            self.topology.streams.insert(id.clone(), new_stream(Origin::Source { transform, watermark }));
        }
    }

    /// Adds the tables that the pipeline itself makes.
    fn add_derived_streams(&mut self) {
        let pipeline = self.pipeline;
        if let Some(table) = &pipeline.dead_letters {
            self.add_derived_stream(&table.id, table.place, Origin::DeadLetters);
        }
        for (branch, rule) in pipeline.branches.iter().enumerate() {
            let watermark = pipeline.watermarks.iter().position(|watermark| watermark.tables.matches(&rule.name));
            self.add_derived_stream(&rule.name, rule.name_place, Origin::Branch { branch, watermark });
        }
        for (operator, rule) in pipeline.operators.iter().enumerate() {
            self.add_derived_stream(&rule.name, rule.place, Origin::Results { operator });
            for (input, input_rule) in rule.inputs.iter().enumerate() {
                if let Some(id) = &input_rule.late_table {
                    self.add_derived_stream(id, input_rule.place, Origin::Late { operator, input });
                }
            }
        }
    }

    fn add_derived_stream(&mut self, id: &TableId, place: Place, origin: Origin) {
        if self.topology.streams.contains_key(id) {
            let problem = Problem::error(format!("there are two tables named {id}")).at(place).about(id.to_string());
            self.problems.push(problem.fix("give this one another name; a `route` can merge the two"));
        } else {
            self.topology.streams.insert(id.clone(), new_stream(origin));
        }
    }

    /// Finds each step's inputs, and orders the steps so that each comes after those that it reads.
    fn connect_steps(&mut self) {
        let pipeline = self.pipeline;
        let mut waiting: Vec<(Step, Vec<TableId>)> = Vec::new();
        for index in 0..pipeline.operators.len() {
            waiting.extend(self.find_inputs(index).map(|inputs| (Step::Operator(index), inputs)));
        }
        for index in 0..pipeline.branches.len() {
            waiting.extend(self.find_branch_inputs(index).map(|inputs| (Step::Branch(index), inputs)));
        }
        if waiting.len() < pipeline.operators.len() + pipeline.branches.len() {
            self.knowledge = Knowledge::Doubtful;
        }

        while let Some(ready) = waiting.iter().position(|(_, inputs)| !self.reads_any_of(inputs, &waiting)) {
            let (step, inputs) = waiting.remove(ready);
            match step {
                Step::Operator(index) => self.add_operator(OperatorNode { index, inputs }),
                Step::Branch(index) => self.add_branch(index, inputs),
            }
            self.topology.steps.push(step);
        }

        for (step, _) in waiting {
            let problem = Problem::error(format!("{} reads a table that is made in a circle", step.title(pipeline)));
            self.problems.push(problem.at(step.place(pipeline)).fix("let one of them read a table of the source"));
        }
    }

    /// Whether one of `others` makes one of these tables.
    fn reads_any_of(&self, inputs: &[TableId], others: &[(Step, Vec<TableId>)]) -> bool {
        let mut makers = inputs.iter().filter_map(|id| self.topology.streams[id].origin.step());
        makers.any(|maker| others.iter().any(|(other, _)| *other == maker))
    }

    fn add_operator(&mut self, node: OperatorNode) {
        for (input, id) in node.inputs.iter().enumerate() {
            let reader = StreamReader { operator: node.index, input };
            self.check_event_time(reader, id);
            if let Some(stream) = self.topology.streams.get_mut(id) {
                stream.readers.push(reader);
            }
        }
        self.topology.operators.push(node);
    }

    fn add_branch(&mut self, index: usize, inputs: Vec<TableId>) {
        let rule = &self.pipeline.branches[index];
        let streams = &mut self.topology.streams;
        let watermarks = BTreeSet::from_iter(inputs.iter().map(|id| streams[id].origin.watermark()));
        if let Some(Stream { origin: Origin::Branch { watermark: watermark @ None, .. }, .. }) =
            streams.get_mut(&rule.name)
            && let [shared] = Vec::from_iter(watermarks)[..]
        {
            *watermark = shared;
        }
        for (_, stream) in streams.iter_mut().filter(|(id, _)| inputs.contains(id)) {
            stream.branches.push(index);
        }
        self.topology.branches.push(BranchNode { index, name: rule.name.clone(), inputs, is_union: rule.is_union() });
    }

    /// Returns `None` unless a named transform's patterns match some table.
    fn find_branch_inputs(&mut self, index: usize) -> Option<Vec<TableId>> {
        let rule = &self.pipeline.branches[index];
        let is_readable = |origin: Origin| origin != Origin::DeadLetters && origin.step() != Some(Step::Branch(index));
        let streams = self.topology.streams.iter();
        let readable: Vec<TableId> =
            streams.filter(|(_, stream)| is_readable(stream.origin)).map(|(id, _)| id.clone()).collect();
        let inputs: Vec<TableId> = readable.iter().filter(|id| rule.tables.matches(id)).cloned().collect();

        for pattern in rule.tables.patterns().iter().filter(|pattern| !inputs.iter().any(|id| pattern.matches(id))) {
            let problem = unmatched(pattern, rule.place, readable.iter());
            // With no input at all, the tables that it should read might go to the sinks as they are.
            if inputs.is_empty() && self.knowledge == Knowledge::Running {
                self.problems.push(problem);
            } else {
                self.report_missing(Needs::for_patterns(std::slice::from_ref(pattern)), problem);
            }
        }
        if let ([first, second, ..], false) = (&inputs[..], rule.is_union()) {
            let problem = Problem::error(format!("`source-table` names one table, and matches {first} and {second}"));
            self.problems.push(problem.at(rule.place).fix("list both to unite them"));
        }
        let has_own_name = self.topology.streams[&rule.name].origin.step() == Some(Step::Branch(index));
        (has_own_name && !inputs.is_empty()).then_some(inputs)
    }

    /// Returns `None` unless each of the operator's inputs names exactly one table.
    fn find_inputs(&mut self, index: usize) -> Option<Vec<TableId>> {
        let operator = &self.pipeline.operators[index];
        let is_readable = |origin: Origin| origin != Origin::DeadLetters && origin.operator() != Some(index);
        let streams = self.topology.streams.iter();
        let readable: Vec<&TableId> =
            streams.filter(|(_, stream)| is_readable(stream.origin)).map(|(id, _)| id).collect();

        let mut inputs = Vec::new();
        for input in &operator.inputs {
            let pattern = input.tables.patterns().first()?;
            let may_be_unknown = match self.knowledge {
                Knowledge::Partial | Knowledge::Doubtful => true,
                Knowledge::Literals => !pattern.is_literal(),
                Knowledge::Complete | Knowledge::Running => false,
            };
            let found: Vec<&TableId> = readable.iter().copied().filter(|id| input.tables.matches(id)).collect();
            let problem = match found[..] {
                [id] if inputs.contains(id) && input.alias == operator.inputs[0].alias => {
                    Problem::error(format!("{} reads {id} on both sides", operator.title()))
                        .fix(format!("give each side a name of its own, as in `{id} AS a`"))
                }
                [id] => {
                    inputs.push(id.clone());
                    continue;
                }
                [] if may_be_unknown => continue,
                [] => unmatched(pattern, input.place, readable.iter().copied()),
                [first, second, ..] => {
                    Problem::error(format!("`{}` must name one table, and matches {first} and {second}", input.key))
                        .fix("name one of them")
                }
            };
            self.problems.push(problem.at(input.place));
        }

        let has_all_inputs = inputs.len() == operator.inputs.len();
        let has_own_name = self.topology.streams[&operator.name].origin == Origin::Results { operator: index };
        (has_all_inputs && has_own_name).then_some(inputs)
    }

    /// Reports an operator that goes by event time and reads a table which has none.
    fn check_event_time(&mut self, reader: StreamReader, id: &TableId) {
        let operator = &self.pipeline.operators[reader.operator];
        if !operator.needs_event_time() {
            return;
        }
        let fix = match self.topology.streams[id].origin {
            origin if origin.watermark().is_some() => return,
            _ if self.topology.may_have_result_time(self.pipeline, id) => return,
            Origin::Source { .. } | Origin::Branch { .. } if self.knowledge == Knowledge::Doubtful => return,
            Origin::Source { .. } | Origin::Branch { .. } => {
                format!("add a `watermark` block with `source-table: {id}` and its `column`")
            }
            Origin::Results { .. } => format!("pass {id} through a named transform, and give that a `watermark`"),
            _ => "read another table".to_owned(),
        };
        let alternative = if operator.type_key == "window" { ", or set `time: processing`" } else { "" };
        let problem = Problem::error(format!("{} goes by event time, and {id} has none", operator.title()));
        self.problems.push(problem.at(operator.inputs[reader.input].place).fix(fix + alternative));
    }

    /// Drops the steps whose inputs are in other shards, with the tables that they make and the steps that read those.
    fn drop_steps_without_inputs(&mut self) {
        let Topology { streams, operators, branches, steps, .. } = &mut self.topology;
        loop {
            let count = streams.len();
            operators.retain(|node| node.inputs.iter().all(|id| streams.contains_key(id)));
            branches.retain(|node| node.inputs.iter().all(|id| streams.contains_key(id)));
            steps.retain(|step| match *step {
                Step::Operator(index) => operators.iter().any(|node| node.index == index),
                Step::Branch(index) => branches.iter().any(|node| node.index == index),
            });
            streams.retain(|_, stream| stream.origin.step().is_none_or(|maker| steps.contains(&maker)));
            if streams.len() == count {
                break;
            }
        }
        for stream in streams.values_mut() {
            stream.readers.retain(|reader| steps.contains(&Step::Operator(reader.operator)));
            stream.branches.retain(|branch| steps.contains(&Step::Branch(*branch)));
        }
    }

    /// Reports each pattern that matches none of `tables`, and returns whether all of them match.
    fn check_selector(&mut self, selector: &Selector, place: Place, tables: &[TableId]) -> bool {
        let mut all_match = true;
        for pattern in selector.patterns() {
            if !tables.iter().any(|id| pattern.matches(id)) {
                all_match = false;
                let needs = Needs::for_patterns(std::slice::from_ref(pattern));
                self.report_missing(needs, unmatched(pattern, place, tables.iter()));
            }
        }
        all_match
    }

    fn check_transforms(&mut self) {
        for (index, rule) in self.pipeline.transforms.iter().enumerate() {
            let all_match = self.check_selector(&rule.tables, rule.place, self.tables);
            let is_used = self.topology.streams.values().any(|stream| stream.origin.transform() == Some(index));
            if all_match && !is_used {
                let problem =
                    Problem::error("this transform never applies, since only the first that matches a table does")
                        .at(rule.place)
                        .fix("move it up, or make one rule of the two with CASE");
                self.report_missing(Needs::for_patterns(rule.tables.patterns()), problem);
            }
        }
    }

    fn check_watermarks(&mut self) {
        let pipeline = self.pipeline;
        let tables = Vec::from_iter(self.tables.iter().chain(pipeline.branches.iter().map(|rule| &rule.name)).cloned());
        for (index, rule) in pipeline.watermarks.iter().enumerate() {
            let all_match = self.check_selector(&rule.tables, rule.place, &tables);
            let streams = self.topology.streams.values().filter(|stream| stream.origin.watermark() == Some(index));
            let mut readers = streams.flat_map(|stream| &stream.readers);
            let is_used = readers.any(|reader| pipeline.operators[reader.operator].takes_event_time());
            if all_match && !is_used {
                let problem = Problem::error("this watermark never applies: no window or join goes by it")
                    .at(rule.place)
                    .fix("remove it; a table has the first watermark that matches it");
                self.report_missing(Needs::LiteralTables, problem);
            }
        }
    }

    /// A watermark tells partitions apart, and not whole logs. The rows of the slower source would all be late.
    fn check_united_times(&mut self) {
        let Self { pipeline, topology, .. } = self;
        let mut problems = Vec::new();
        for node in &topology.branches {
            let stream = &topology.streams[&node.name];
            let Some(rule) = stream.origin.watermark().filter(|_| !stream.readers.is_empty()) else { continue };
            let roots = topology.roots(&node.name);
            let read = roots.iter().filter(|id| topology.streams[id].origin.is_source());
            let sources = BTreeMap::from_iter(read.map(|id| pipeline.sources.of(id)).map(|block| (&block.name, block)));
            if sources.len() > 1 && !sources.values().all(|block| block.properties.has_partitions) {
                let message = format!("{} unites tables of several sources, which have no one watermark", node.name);
                let fix = "give each source's tables a window of their own, and unite the results";
                problems.push(Problem::error(message).at(pipeline.watermarks[rule].place).fix(fix));
            }
        }
        self.problems.extend(problems);
    }

    fn apply_routes(&mut self) {
        let pipeline = self.pipeline;
        let mut used_routes = BTreeSet::new();
        let Topology { streams, targets, .. } = &mut self.topology;
        for (id, stream) in streams {
            // Dead letters must be found under the name that the file gives.
            let limit = if stream.origin == Origin::DeadLetters { 0 } else { pipeline.route_limit() };
            let routes = pipeline.routes.iter().enumerate();
            let matches = routes.filter_map(|(index, route)| Some((index, route.apply(id)?)));
            for (index, routed) in matches.take(limit) {
                let route = &pipeline.routes[index];
                used_routes.insert(index);
                match routed {
                    Ok(target_id) if stream.targets.contains(&target_id) => {}
                    Ok(target_id) => {
                        let target = targets.entry(target_id.clone()).or_default();
                        if !route.has_disjoint_keys {
                            target.overlapping_route.get_or_insert(route.place);
                        }
                        stream.targets.push(target_id);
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
            for target_id in &stream.targets {
                targets.entry(target_id.clone()).or_default().origins.push(id.clone());
            }
        }
        self.check_unused_routes(&used_routes);
    }

    fn check_unused_routes(&mut self, used_routes: &BTreeSet<usize>) {
        for (index, route) in self.pipeline.routes.iter().enumerate() {
            if used_routes.contains(&index) {
                continue;
            }
            let guess = did_you_mean(&route.text, self.topology.streams.keys().map(TableId::to_string));
            let problem = Problem::error(format!("the route of `{}` applies to no table", route.text))
                .at(route.place)
                .fix(format!("{guess} A route matches a whole id, in its letter case"));
            self.report_missing(Needs::AllTables, problem);
        }
    }

    /// A sink with no `tables` takes every table but those that steps read.
    fn assign_sinks(&mut self) {
        let Topology { streams, targets, .. } = &mut self.topology;
        for (id, target) in targets {
            let is_read = target.origins.iter().all(|origin| streams[origin].is_read());
            for (index, sink) in self.pipeline.sinks.iter().enumerate() {
                if sink.tables.as_ref().map_or(!is_read, |selector| selector.matches(id)) {
                    target.sinks.push(index);
                }
            }
        }
    }

    fn check_sink_patterns(&mut self) {
        let ids: Vec<TableId> = self.topology.targets.keys().cloned().collect();
        for sink in &self.pipeline.sinks {
            for pattern in sink.tables.iter().flat_map(Selector::patterns) {
                if !ids.iter().any(|id| pattern.matches(id)) {
                    self.report_missing(Needs::AllTables, unmatched(pattern, sink.place, ids.iter()));
                }
            }
        }
    }

    /// Reports the tables that neither an operator reads nor a sink takes.
    fn check_unused_tables(&mut self) {
        let Some(first_sink) = self.pipeline.sinks.first() else { return };
        if self.knowledge == Knowledge::Doubtful {
            return;
        }

        let has_sink = |id: &TableId| !self.topology.targets[id].sinks.is_empty();
        let is_unused = |stream: &&Stream| !stream.is_read() && !stream.targets.iter().any(has_sink);
        let unused: Vec<Stream> = self.topology.streams.values().filter(is_unused).cloned().collect();
        for stream in unused {
            let problem = Problem::error(format!("no sink takes table {}", stream.targets[0])).at(first_sink.place);
            if stream.origin.is_source() {
                let fix = "add it to a sink's `tables`, or to the source's `tables.exclude`";
                self.report_missing(Needs::LiteralTables, problem.fix(fix));
            } else {
                self.problems.push(problem.fix("add it to a sink's `tables`"));
            }
        }
    }
}

fn new_stream(origin: Origin) -> Stream {
    Stream { origin, targets: Vec::new(), readers: Vec::new(), branches: Vec::new() }
}

fn unmatched<'t>(pattern: &Pattern, place: Place, tables: impl Iterator<Item = &'t TableId>) -> Problem {
    Problem::error(format!("`{}` matches none of the source's tables", pattern.text))
        .at(place)
        .about(&pattern.text)
        .fix(did_you_mean(&pattern.text, tables.map(TableId::to_string)))
}
