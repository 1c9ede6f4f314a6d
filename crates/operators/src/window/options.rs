//! The `watermark`, `window` and `join` blocks.

use pipeline_api::calendar::MICROS_PER_DAY;
use pipeline_api::{KeyKind, Options, Place, Problem, Selector, TableId, TableSchema, parse_duration};
use pipeline_expressions::{Item, Scope, Sql, Syntax, Zone, parse_list, parse_projection};

use super::compile::read_aggregate;
use crate::transform::{Rule, canonical_items};

pub const FOREVER: i64 = i64::MAX;
const LONGEST: i64 = 36_500 * MICROS_PER_DAY;
/// How many windows one row may belong to.
const MOST_WINDOWS: i64 = 10_000;
const LENGTH_FIX: &str = "write a whole number and a unit, such as 30s, 10m or 1d, from 1ms to 36500d";

/// Lengths of time are in microseconds.
pub struct WatermarkRule {
    pub tables: Selector,
    pub place: Place,
    pub column: String,
    pub column_place: Place,
    pub delay: i64,
    pub idle_timeout: Option<i64>,
    pub max_ahead: Option<i64>,
}

pub struct OperatorRule {
    /// Of the table that it produces, and of its state.
    pub name: TableId,
    pub place: Place,
    pub inputs: Vec<InputRule>,
    /// For its results.
    pub rule: Rule,
    /// `None` if the block has been reported.
    pub kind: Option<Kind>,
}

pub struct InputRule {
    pub key: &'static str,
    pub place: Place,
    pub tables: Selector,
    pub late_table: Option<TableId>,
}

pub enum Kind {
    Window(WindowRule),
    Join(JoinRule),
}

pub struct WindowRule {
    pub form: Form,
    pub time: Option<Time>,
    pub zone: Option<(Zone, Place)>,
    pub group_by: Option<Sql<Vec<Item>>>,
    pub aggregates: Option<Sql<Vec<Item>>>,
    pub emit: Emit,
    pub lateness: i64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Form {
    /// Tumble, hop and cumulate.
    Grid {
        size: i64,
        step: i64,
        cumulates: bool,
    },
    Session {
        gap: i64,
    },
    Global {
        ttl: Option<i64>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Time {
    Event,
    Processing,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Emit {
    OnClose,
    OnChange,
    FirstMatch,
}

pub struct JoinRule {
    pub is_left: bool,
    pub key: Sql<Vec<Syntax>>,
    pub before: i64,
    pub after: i64,
}

fn parse_length(text: &str, least: i64) -> Result<i64, String> {
    // A bare number is milliseconds in Flink's options, and nobody means that here.
    let has_unit = text.trim() == "0" || !text.trim().ends_with(|character: char| character.is_ascii_digit());
    let micros = parse_duration(text).and_then(|duration| i64::try_from(duration.as_micros()).ok());
    micros.filter(|micros| has_unit && (least..=LONGEST).contains(micros)).ok_or_else(|| LENGTH_FIX.to_owned())
}

fn length(options: &mut Options, key: &'static str) -> Option<i64> {
    options.parsed(key, KeyKind::Duration, |text| parse_length(text, 1000))
}

fn length_or_zero(options: &mut Options, key: &'static str) -> Option<i64> {
    options.parsed(key, KeyKind::Duration, |text| parse_length(text, 0))
}

impl WatermarkRule {
    pub fn read(options: &mut Options) -> Option<Self> {
        let tables = options.require("source-table", "orders").selector("source-table");
        let column = options.require("column", "placed_at").text("column");
        options.node("description");
        Some(Self {
            delay: length_or_zero(options, "delay").unwrap_or(0),
            idle_timeout: length(options, "idle-timeout"),
            max_ahead: length(options, "max-ahead"),
            tables: tables?,
            place: options.place("source-table"),
            column: column?.trim().trim_matches('`').to_owned(),
            column_place: options.place("column"),
        })
    }
}

impl InputRule {
    fn read(options: &mut Options, key: &'static str, late_key: &'static str) -> Option<Self> {
        let tables = options.require(key, "orders").selector(key);
        let late_table = options.table_id(late_key);
        Some(Self { key, place: options.place(key), tables: tables?, late_table })
    }
}

impl OperatorRule {
    pub fn read_window(options: &mut Options, zone: Zone) -> Option<Self> {
        let input = InputRule::read(options, "source-table", "late-table");
        let window = WindowRule::read(options, zone);
        Self::read(options, vec![input], "having", zone, window.map(Kind::Window))
    }

    pub fn read_join(options: &mut Options, zone: Zone) -> Option<Self> {
        let inputs = vec![
            InputRule::read(options, "left", "left-late-table"),
            InputRule::read(options, "right", "right-late-table"),
        ];
        let is_left = options.choice("type", &[("inner", false), ("left", true)]).unwrap_or(false);
        let key = Sql::read(options.require("key", "id = order_id"), "key", parse_list);
        if !options.has("before") {
            options.require("after", "15m");
        }
        let [before, after] = ["before", "after"].map(|key| length_or_zero(options, key).unwrap_or(0));
        Self::read(options, inputs, "filter", zone, key.map(|key| Kind::Join(JoinRule { is_left, key, before, after })))
    }

    fn read(
        options: &mut Options,
        inputs: Vec<Option<InputRule>>,
        filter_key: &'static str,
        zone: Zone,
        kind: Option<Kind>,
    ) -> Option<Self> {
        let name = options.require("name", "per_card").table_id("name");
        let rule = Rule::read(options, filter_key, zone);
        options.node("description");
        Some(Self {
            name: name?,
            place: options.place("name"),
            inputs: inputs.into_iter().collect::<Option<_>>()?,
            rule,
            kind,
        })
    }

    /// `window per_card`, for messages.
    pub fn title(&self) -> String {
        format!("{} {}", if self.inputs.len() == 1 { "window" } else { "join" }, self.name)
    }

    /// A window's `group-by`.
    pub fn groups(&self) -> &[Item] {
        if let Some(Kind::Window(WindowRule { group_by: Some(groups), .. })) = &self.kind { &groups.value } else { &[] }
    }

    /// Whether it cannot do without its inputs' watermarks.
    pub fn needs_event_time(&self) -> bool {
        match &self.kind {
            Some(Kind::Window(WindowRule { form: Form::Global { .. }, time, .. })) => *time == Some(Time::Event),
            Some(Kind::Window(window)) => window.time != Some(Time::Processing),
            Some(Kind::Join(_)) => true,
            None => false,
        }
    }

    /// Whether it goes by its inputs' watermarks, if they have any.
    pub fn takes_event_time(&self) -> bool {
        let Some(Kind::Window(window)) = &self.kind else { return true };
        self.needs_event_time() || (window.time.is_none() && window.reads_time())
    }

    /// Whether its results have an event time, so that another operator can go by it.
    pub fn gives_event_time(&self) -> bool {
        !matches!(
            &self.kind,
            Some(Kind::Window(
                WindowRule { form: Form::Global { .. }, .. } | WindowRule { time: Some(Time::Processing), .. }
            ))
        )
    }

    /// All that its state depends on, as text. Stored digests are made of it, so its form never changes.
    pub fn state_recipe(&self) -> String {
        match &self.kind {
            Some(Kind::Window(window)) => {
                let form = match window.form {
                    Form::Grid { size, step, cumulates } => format!("grid {size} {step} {cumulates}"),
                    Form::Session { gap } => format!("session {gap}"),
                    Form::Global { ttl } => format!("global {}", ttl.unwrap_or(0)),
                };
                let [groups, aggregates] = [&window.group_by, &window.aggregates].map(|sql| {
                    let items = sql.iter().flat_map(|sql| &sql.value);
                    canonical_items(items, false)
                });
                // Results that have gone out are revised by what these made of them.
                let results = if window.revises() { self.rule.recipe() } else { String::new() };
                let zone = window.zone.map_or(Zone::UTC, |(zone, _)| zone);
                let is_processing = window.time == Some(Time::Processing);
                format!(
                    "{form};{zone};{is_processing};{groups};{aggregates};{};{};{results}",
                    window.emit as u8, window.lateness
                )
            }
            Some(Kind::Join(JoinRule { is_left, key, before, after })) => {
                let key: Vec<String> = key.value.iter().map(Syntax::canonical).collect();
                format!("join {is_left} {before} {after};{};{}", key.join(","), self.rule.recipe())
            }
            None => String::new(),
        }
    }

    /// What else its results depend on.
    pub fn results_recipe(&self) -> String {
        let Some(Kind::Window(window)) = &self.kind else { return String::new() };
        let items = [&window.group_by, &window.aggregates].into_iter().flatten().flat_map(|sql| &sql.value);
        format!("{};{}", canonical_items(items, true), self.rule.recipe())
    }
}

impl JoinRule {
    /// Those of its key, for the left table and the right one.
    pub fn scopes(zone: Zone, tables: [&TableSchema; 2]) -> [Scope; 2] {
        tables.map(|table| {
            let mut scope = Scope::new(zone, &[]);
            table.columns.iter().for_each(|column| scope.add(Some(table.id.name()), column));
            scope
        })
    }

    /// For each part of its key, the left table's side and the right one's.
    pub fn key_sides(&self, tables: [&TableSchema; 2]) -> impl Iterator<Item = [Syntax; 2]> {
        let [left, right] = tables.map(|table| table.id.name());
        self.key.value.iter().flat_map(Syntax::equalities).map(move |(a, b)| {
            if left != right && (a.qualifier() == Some(right) || b.qualifier() == Some(left)) { [b, a] } else { [a, b] }
        })
    }
}

impl WindowRule {
    fn read(options: &mut Options, zone: Zone) -> Option<Self> {
        let form = Form::read(options);
        let time = options.choice("time", &[("event", Time::Event), ("processing", Time::Processing)]);
        let emits = [("on-close", Emit::OnClose), ("on-change", Emit::OnChange), ("first-match", Emit::FirstMatch)];
        let is_global = matches!(form, Some(Form::Global { .. }));
        let emit = options.choice("emit", &emits).unwrap_or(if is_global { Emit::OnChange } else { Emit::OnClose });
        if emit == Emit::FirstMatch {
            options.require("having", "orders > 5");
        }
        let lateness = options.parsed("allowed-lateness", KeyKind::Duration, |text| {
            match text.trim().eq_ignore_ascii_case("forever") {
                true => Ok(FOREVER),
                false => parse_length(text, 0).map_err(|fix| format!("{fix}; or forever")),
            }
        });
        let never_late = is_global || time == Some(Time::Processing);
        if never_late && lateness.is_some() {
            options.report(
                "allowed-lateness",
                Problem::note("`allowed-lateness` has no effect here, where no row is late"),
            );
        }
        if matches!(form, Some(Form::Global { ttl: Some(_) })) && !options.has("group-by") {
            options.report(
                "ttl",
                Problem::error("`ttl` frees the state of keys, and there is no `group-by`").fix("remove it"),
            );
        }
        let calendar = options
            .parsed("time-zone", KeyKind::Text, |text| Zone::parse(text).ok_or_else(|| Zone::FORMAT_HINT.to_owned()));
        options.require("aggregate", "COUNT(*) AS orders");
        let [group_by, aggregates] = [("group-by", false), ("aggregate", true)]
            .map(|(key, is_aggregate)| read_items(options, key, is_aggregate, zone));
        let is_whole = aggregates.is_some() && group_by.is_some() == options.has("group-by");
        let zone = calendar.map(|zone| (zone, options.place("time-zone")));
        let lateness = lateness.filter(|_| !never_late).unwrap_or(0);
        is_whole.then_some(Self { form: form?, time, zone, group_by, aggregates, emit, lateness })
    }

    fn reads_time(&self) -> bool {
        let items = self.aggregates.iter().flat_map(|sql| &sql.value);
        let mut calls =
            items.filter_map(|item| if let Item::Named(_, syntax) = item { syntax.as_aggregate() } else { None });
        self.form != (Form::Global { ttl: None }) || calls.any(|call| call.function.ends_with("_VALUE"))
    }

    /// Whether a result can change after it has gone out.
    pub fn revises(&self) -> bool {
        self.emit == Emit::OnChange || (self.emit == Emit::OnClose && self.lateness > 0)
    }
}

/// Whatever can be told of them without a table is reported here.
fn read_items(options: &mut Options, key: &'static str, is_aggregate: bool, zone: Zone) -> Option<Sql<Vec<Item>>> {
    let sql = Sql::read(options, key, parse_projection)?;
    let mut problems = Vec::new();
    for item in &sql.value {
        let Item::Named(_, syntax) = item else {
            problems.push(
                Problem::error(format!("`{key}` cannot hold a plain `*`")).at(options.place(key)).fix("name each item"),
            );
            continue;
        };
        let argument = if is_aggregate {
            read_aggregate(syntax).map(|(_, argument)| argument)
        } else {
            Ok(Some((**syntax).clone()))
        };
        if let Some(argument) = argument.transpose() {
            sql.report(argument.and_then(|argument| Scope::open(zone).compile(&argument)), &mut problems);
        }
    }
    let is_sound = !problems.iter().any(Problem::is_error);
    problems.into_iter().for_each(|problem| options.push(problem));
    is_sound.then_some(sql)
}

impl Form {
    fn read(options: &mut Options) -> Option<Self> {
        const LENGTHS: [&str; 5] = ["size", "slide", "step", "gap", "ttl"];
        let types: [(&str, &[&str]); 5] = [
            ("tumble", &["size"]),
            ("hop", &["size", "slide"]),
            ("cumulate", &["size", "step"]),
            ("session", &["gap"]),
            ("global", &["ttl"]),
        ];
        let chosen = options.require("type", "tumble").choice("type", &types.map(|entry| (entry.0, entry)));
        let [size, slide, step, gap, ttl] = LENGTHS.map(|key| length(options, key));
        let (name, keys) = chosen?;
        for key in LENGTHS {
            if keys.contains(&key) && key != "ttl" {
                options.require(key, if key == "size" { "10m" } else { "1m" });
            } else if !keys.contains(&key) && options.has(key) {
                let problem = Problem::error(format!("a {name} window has no `{key}`")).about(key);
                options.report(key, problem.fix(format!("remove it; this type takes `{}`", keys.join("` and `"))));
            }
        }
        let (size, step, cumulates) = match name {
            "session" => return Some(Self::Session { gap: gap? }),
            "global" => return Some(Self::Global { ttl }),
            "tumble" => (size?, size?, false),
            "hop" => (size?, slide?, false),
            _ => (size?, step?, true),
        };
        let key = keys[keys.len() - 1];
        let problem = match size / step {
            0 => Problem::error(format!("`{key}` is longer than `size`, so some rows would be in no window"))
                .fix("shorten it"),
            _ if cumulates && size % step != 0 => {
                Problem::error("`size` is not a whole number of steps").fix("choose a `step` that divides it")
            }
            ..=MOST_WINDOWS => return Some(Self::Grid { size, step, cumulates }),
            _ => Problem::error(format!("a row would be in more than {MOST_WINDOWS} windows"))
                .fix(format!("lengthen `{key}`")),
        };
        options.report(key, problem);
        None
    }
}
