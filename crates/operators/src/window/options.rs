//! The options of a `window` block, as they are read from the file.

use pipeline_api::calendar::MICROS_PER_DAY;
use pipeline_api::{KeyKind, Options, Place, Problem};
use pipeline_expressions::{Dialect, Item, Scope, Sql, Zone, parse_projection};

use super::aggregate::AggregateCall;
use super::grid::GridShape;
use super::length::{Length, Unit, read_offset};
use super::spec::{Emit, FOREVER};
use super::trailing::Frame;
use crate::rule::Groups;
use crate::time::{TimeDomain, parse_length, read_length};

/// How many windows one row may belong to.
const MAX_WINDOWS_PER_ROW: i64 = 10_000;
const MAX_TRAILING_ROWS: u64 = 1_000_000_000;
const LENGTH_KEYS: [&str; 6] = ["size", "slide", "step", "gap", "rows", "ttl"];

/// Lengths of time are in microseconds.
pub struct WindowRule {
    pub window_type: WindowType,
    /// This is `None` if the file does not say.
    pub time: Option<TimeDomain>,
    pub zone: Option<CalendarZone>,
    pub group_by: Groups,
    /// Without any, a window gives each of its groups once.
    pub aggregates: Option<Sql<Vec<Item>>>,
    pub emit: Emit,
    pub lateness: i64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum WindowType {
    /// Tumble, hop and cumulate.
    Grid(GridShape),
    Session {
        gap: i64,
    },
    Global {
        ttl: Option<i64>,
    },
    Trailing(Frame),
}

/// The block's `time-zone`, whose calendar windows of whole days follow.
#[derive(Debug, Clone, Copy)]
pub struct CalendarZone {
    pub zone: Zone,
    pub place: Place,
}

impl WindowRule {
    pub(super) fn read(options: &mut Options, dialect: &Dialect) -> Option<Self> {
        let window_type = WindowType::read(options);
        let is_global = matches!(window_type, Some(WindowType::Global { .. }));
        let time = options.choice("time", &[("event", TimeDomain::Event), ("processing", TimeDomain::Processing)]);
        let emits = [("on-close", Emit::OnClose), ("on-change", Emit::OnChange), ("first-match", Emit::FirstMatch)];
        let emit = options.choice("emit", &emits).unwrap_or(if is_global { Emit::OnChange } else { Emit::OnClose });
        if emit == Emit::FirstMatch {
            options.require("having", "orders > 5");
        } else if options.has("emit") && matches!(window_type, Some(WindowType::Trailing(_))) {
            let problem =
                Problem::error("a trailing window gives each result once, and its only `emit` is `first-match`");
            options.report("emit", problem.fix("remove it"));
        }

        let mut lateness = options.parsed("allowed-lateness", KeyKind::Duration, parse_lateness);
        if lateness.is_some() && (is_global || time == Some(TimeDomain::Processing)) {
            let problem = Problem::note("`allowed-lateness` has no effect here, where no row is late");
            options.report("allowed-lateness", problem);
            lateness = None;
        }
        if matches!(window_type, Some(WindowType::Global { ttl: Some(_) })) && !options.has("group-by") {
            let problem = Problem::error("`ttl` frees the state of keys, and there is no `group-by`");
            options.report("ttl", problem.fix("remove it"));
        }
        let parse_zone = |text: &str| Zone::parse(text).ok_or_else(|| Zone::FORMAT_HINT.to_owned());
        let calendar_zone = options.parsed("time-zone", KeyKind::Text, parse_zone);

        let is_trailing = matches!(window_type, Some(WindowType::Trailing(_)));
        let needs_aggregate = options.has("aggregate") || is_trailing || !options.has("group-by");
        if needs_aggregate && !options.has("aggregate") {
            let problem = Problem::error("window needs `aggregate`");
            options.report("aggregate", problem.fix("add `aggregate: COUNT(*) AS orders`"));
        }
        let group_by = Groups::read(options, "group-by", dialect);
        let aggregates = read_aggregates(options, dialect);
        Some(Self {
            window_type: window_type?,
            time,
            zone: calendar_zone.map(|zone| CalendarZone { zone, place: options.place("time-zone") }),
            group_by: group_by?,
            aggregates: if needs_aggregate { Some(aggregates?) } else { None },
            emit,
            lateness: lateness.unwrap_or(0),
        })
    }

    pub fn aggregate_items(&self) -> &[Item] {
        self.aggregates.as_ref().map_or(&[], |sql| &sql.value)
    }

    pub fn is_global(&self) -> bool {
        matches!(self.window_type, WindowType::Global { .. })
    }

    /// Whether a result can change after it has gone out.
    pub fn revises(&self) -> bool {
        self.emit == Emit::OnChange || (self.emit == Emit::OnClose && self.lateness > 0)
    }

    /// Whether the results depend on the rows' times at all.
    pub(super) fn reads_time(&self) -> bool {
        let is_by_time = |item: &Item| match item {
            Item::Named(_, syntax) => AggregateCall::read(syntax).is_ok_and(|call| call.is_by_time()),
            Item::All { .. } => false,
        };
        self.window_type != (WindowType::Global { ttl: None }) || self.aggregate_items().iter().any(is_by_time)
    }
}

fn parse_lateness(text: &str) -> Result<i64, String> {
    if text.trim().eq_ignore_ascii_case("forever") {
        return Ok(FOREVER);
    }
    parse_length(text, 0).map_err(|fix| format!("{fix}; or forever"))
}

/// Reports whatever can be told of the items without a table.
fn read_aggregates(options: &mut Options, dialect: &Dialect) -> Option<Sql<Vec<Item>>> {
    let key = "aggregate";
    let sql = dialect.read(options, key, parse_projection)?;
    let scope = Scope::open(dialect.zone);
    let mut problems = Vec::new();
    for item in &sql.value {
        let Item::Named(_, syntax) = item else {
            let problem = Problem::error(format!("`{key}` cannot hold a plain `*`"));
            problems.push(problem.at(options.place(key)).fix("name each item"));
            continue;
        };
        if let Some(expression) = AggregateCall::read(syntax).map(|call| call.argument).transpose() {
            sql.report(expression.and_then(|expression| scope.compile(&expression)), &mut problems);
        }
    }

    let has_error = problems.iter().any(Problem::is_error);
    for problem in problems {
        options.push(problem);
    }
    (!has_error).then_some(sql)
}

/// A value of `type`, with the options that give its lengths.
#[derive(Clone, Copy)]
struct TypeChoice {
    name: &'static str,
    length_keys: &'static [&'static str],
}

const TYPE_CHOICES: [TypeChoice; 6] = [
    TypeChoice { name: "tumble", length_keys: &["size"] },
    TypeChoice { name: "hop", length_keys: &["size", "slide"] },
    TypeChoice { name: "cumulate", length_keys: &["size", "step"] },
    TypeChoice { name: "session", length_keys: &["gap"] },
    TypeChoice { name: "global", length_keys: &["ttl"] },
    TypeChoice { name: "trailing", length_keys: &["size"] },
];

impl WindowType {
    fn read(options: &mut Options) -> Option<Self> {
        let choice =
            options.require("type", "tumble").choice("type", &TYPE_CHOICES.map(|choice| (choice.name, choice)));
        let [size, slide, step] = ["size", "slide", "step"].map(|key| Length::read(options, key));
        let [gap, ttl] = ["gap", "ttl"].map(|key| read_length(options, key));
        let offset = read_offset(options);
        let rows = options.number("rows", 1..=MAX_TRAILING_ROWS);
        let mut choice = choice?;
        let is_trailing = choice.name == "trailing";
        if is_trailing && options.has("rows") {
            choice.length_keys = &["rows", "ttl"];
        }
        choice.check_length_keys(options);

        if offset.is_some() && (is_trailing || !choice.length_keys.contains(&"size")) {
            options
                .report("offset", Problem::error(format!("a {} window has no `offset`", choice.name)).fix("remove it"));
        }
        let (size, step) = match choice.name {
            "session" => return Some(Self::Session { gap: gap? }),
            "global" => return Some(Self::Global { ttl }),
            "trailing" => return read_frame(options, size, rows, ttl).map(Self::Trailing),
            "tumble" => (size?, size?),
            "hop" => (size?, slide?),
            _ => (size?, step?),
        };
        let shape = GridShape {
            size: size.micros,
            step: step.micros,
            cumulates: choice.name == "cumulate",
            offset: offset.unwrap_or(0) + size.unit.origin(),
            counts_months: size.unit == Unit::Months,
        };
        let step_key = choice.length_keys.last()?;
        if let Some(problem) = check_months(shape, step, step_key).or_else(|| check_step(shape, step_key)) {
            options.report(step_key, problem);
            return None;
        }
        Some(Self::Grid(shape))
    }
}

fn read_frame(options: &mut Options, size: Option<Length>, rows: Option<u64>, ttl: Option<i64>) -> Option<Frame> {
    if size.is_some_and(|size| size.unit == Unit::Months) {
        options.report("size", Problem::error("a trailing window's `size` is not in months").fix("give it in days"));
    }
    for key in ["allowed-lateness", "time-zone"].into_iter().filter(|key| options.has(key)).collect::<Vec<_>>() {
        options.report(key, Problem::error(format!("a trailing window has no `{key}`")).fix("remove it"));
    }
    rows.map(|count| Frame::Rows { count, ttl }).or(size.map(|size| Frame::Time(size.micros)))
}

impl TypeChoice {
    /// Reports each length that this type needs and lacks, or is given and does not take.
    fn check_length_keys(self, options: &mut Options) {
        for key in LENGTH_KEYS {
            let is_own = self.length_keys.contains(&key);
            if is_own && key != "ttl" {
                options.require(key, if key == "size" { "10m" } else { "1m" });
            } else if !is_own && options.has(key) {
                let problem = Problem::error(format!("a {} window has no `{key}`", self.name)).about(key);
                let fix = format!("remove it; this type takes `{}`", self.length_keys.join("` and `"));
                options.report(key, problem.fix(fix));
            }
        }
    }
}

/// Months differ in length, so only a cumulating window can divide them, into days or parts of a day.
fn check_months(shape: GridShape, step: Length, key: &str) -> Option<Problem> {
    let divides_days = shape.counts_months && shape.cumulates && MICROS_PER_DAY % step.micros == 0;
    let fits = divides_days || shape.counts_months == (step.unit == Unit::Months);
    (!fits).then(|| {
        Problem::error(format!("only one of `size` and `{key}` is in months"))
            .fix("give both in months, or both in days")
    })
}

fn check_step(GridShape { size, step, cumulates, .. }: GridShape, key: &str) -> Option<Problem> {
    if step > size {
        let message = format!("`{key}` is longer than `size`, so some rows would be in no window");
        Some(Problem::error(message).fix("shorten it"))
    } else if cumulates && size % step != 0 {
        Some(Problem::error("`size` is not a whole number of steps").fix("choose a `step` that divides it"))
    } else if size / step > MAX_WINDOWS_PER_ROW {
        let message = format!("a row would be in more than {MAX_WINDOWS_PER_ROW} windows");
        Some(Problem::error(message).fix(format!("lengthen `{key}`")))
    } else {
        None
    }
}
