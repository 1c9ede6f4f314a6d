use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::{DELAY, Input, Row, inputs, nullable, pipeline, rows, run, sorted, timestamp};

const AGGREGATES: &str = "COUNT(*) AS n, COUNT(v) AS c, COUNT(DISTINCT v) AS d, SUM(v) FILTER (WHERE v > 1) AS s, \
    MIN(v) AS lo, MAX(CAST(v AS STRING)) AS hi, FIRST_VALUE(t) AS f, LAST_VALUE(t) AS l";
const GAP: i64 = 3;
const FOREVER: i64 = 1 << 40;

/// Start, end and key.
type Window = (i64, i64, Option<i64>);

/// Every window keeps all its rows.
struct Model {
    form: &'static str,
    lateness: i64,
    watermark: i64,
    windows: BTreeMap<Window, Vec<Row>>,
    /// Sessions that have expired.
    done: Vec<(Window, Vec<Row>)>,
    late: usize,
    matched: BTreeSet<Window>,
}

impl Model {
    fn spans(&self, time: i64) -> Vec<(i64, i64)> {
        let all = (time - 30..time + 30).flat_map(|start| match self.form {
            "tumble, size: 10s" if start % 10 == 0 => vec![(start, start + 10)],
            "hop, size: 10s, slide: 4s" if start % 4 == 0 => vec![(start, start + 10)],
            "hop, size: 7s, slide: 1s" => vec![(start, start + 7)],
            "cumulate, size: 12s, step: 4s" if start % 12 == 0 => {
                vec![(start, start + 4), (start, start + 8), (start, start + 12)]
            }
            _ => Vec::new(),
        });
        all.filter(|(start, end)| (*start..*end).contains(&time) && end + self.lateness > self.watermark).collect()
    }

    fn take(&mut self, row: Row, is_new: bool) -> bool {
        if self.form.starts_with("session") {
            return self.take_into_sessions(row, is_new);
        }
        let spans = self.spans(row.time);
        for (start, end) in &spans {
            let rows = self.windows.entry((*start, *end, row.key)).or_default();
            if is_new { rows.push(row) } else { rows.retain(|other| *other != row) }
        }
        !spans.is_empty()
    }

    fn take_into_sessions(&mut self, row: Row, is_new: bool) -> bool {
        let own = self.windows.iter().filter(|((.., key), _)| *key == row.key);
        let mut rows: Vec<Row> = own.flat_map(|(_, rows)| rows.clone()).collect();
        let look_alike = rows.iter().position(|other| Row { id: row.id, ..*other } == row);
        match look_alike {
            _ if is_new => rows.push(row),
            Some(index) => _ = rows.remove(index),
            None => return false,
        }
        rows.sort_by_key(|row| row.time);
        let sessions: Vec<&[Row]> = rows.chunk_by(|a, b| b.time <= a.time + GAP).collect();
        if is_new
            && sessions
                .iter()
                .any(|rows| rows.contains(&row) && rows[rows.len() - 1].time + GAP + self.lateness <= self.watermark)
        {
            return false;
        }
        self.windows.retain(|(.., key), _| *key != row.key);
        self.windows.extend(
            sessions.iter().map(|rows| ((rows[0].time, rows[rows.len() - 1].time + GAP, row.key), rows.to_vec())),
        );
        true
    }

    fn apply(&mut self, input: &Input) {
        for (row, is_new) in [(input.old, false), (input.new, true)] {
            self.late += usize::from(row.is_some_and(|row| !self.take(row, is_new)));
        }
        self.matched.extend(self.windows.iter().filter(|(_, rows)| rows.len() > 2).map(|(window, _)| *window));
        self.watermark = input.new.map_or(self.watermark, |row| self.watermark.max(row.time - DELAY));
        self.done.extend(self.windows.extract_if(.., |(_, end, _), _| end + self.lateness <= self.watermark));
    }

    fn results(&self) -> Vec<String> {
        let all = self
            .windows
            .iter()
            .chain(self.done.iter().map(|(window, rows)| (window, rows)))
            .filter(|(_, rows)| !rows.is_empty());
        let result = |((start, end, key), rows): (&Window, &Vec<Row>)| {
            let values = rows.iter().filter_map(|row| row.value);
            let times = rows.iter().map(|row| row.time);
            let counts = [rows.len(), values.clone().count(), values.clone().collect::<BTreeSet<_>>().len()]
                .map(|count| count.to_string());
            let numbers =
                [values.clone().filter(|value| *value > 1).reduce(|a, b| a + b), values.clone().min(), values.max()]
                    .map(nullable);
            let [start, end, first, last] =
                [*start, *end, times.clone().min().unwrap(), times.max().unwrap()].map(timestamp);
            format!("{start} {end} {} {} {} {first} {last}", nullable(*key), counts.join(" "), numbers.join(" "))
        };
        sorted(all.map(result).collect())
    }
}

fn model(form: &'static str, lateness: i64, inputs: &[Input]) -> Model {
    let mut model = Model {
        form,
        lateness,
        watermark: 0,
        windows: BTreeMap::new(),
        done: Vec::new(),
        late: 0,
        matched: BTreeSet::new(),
    };
    inputs.iter().for_each(|input| model.apply(input));
    model
}

fn rules(form: &str, lateness: i64, rest: &str) -> String {
    let lateness = if lateness == FOREVER { "forever".to_owned() } else { format!("{lateness}s") };
    format!(
        "watermark: {{source-table: a, column: t, delay: {DELAY}s}}\n\
         window: [{{name: w, source-table: a, type: {form}, group-by: k, aggregate: '{AGGREGATES}', allowed-lateness: {lateness}, late-table: late, {rest}]"
    )
}

const FORMS: [&str; 5] = [
    "tumble, size: 10s",
    "hop, size: 7s, slide: 1s",
    "hop, size: 10s, slide: 4s",
    "cumulate, size: 12s, step: 4s",
    "session, gap: 3s",
];

#[test]
fn every_window_equals_the_model_whatever_the_batches_and_crashes() {
    let mut random = Rng::with_seed(6);
    for (form, lateness, emit) in FORMS
        .iter()
        .flat_map(|form| [0, 15, FOREVER].map(|lateness| ["on-close", "on-change"].map(|emit| (*form, lateness, emit))))
        .flatten()
    {
        for has_updates in [false, true] {
            let inputs = inputs(&mut random, 250, 1, has_updates);
            let case = format!("{form} {lateness} {emit} {has_updates}");
            let pipeline = pipeline(&rules(form, lateness, &format!("emit: {emit}}}")), has_updates);
            let model = model(form, lateness, &inputs);
            let memory = if lateness == FOREVER && has_updates { 40_000 } else { 1 << 20 };
            let [single, batched] =
                [(1, 1 << 20), (60, memory)].map(|limits| run(&pipeline, &inputs, &mut random, limits));
            assert_eq!(rows(&single, "w"), model.results(), "{case}");
            assert_eq!(rows(&single, "late").len(), model.late, "{case}");
            assert!(
                single.iter().filter(|(id, ..)| id == "w").eq(batched.iter().filter(|(id, ..)| id == "w")),
                "{case}"
            );
            assert!(lateness > 0 || emit == "on-change" || single.iter().all(|(_, old, _)| old.is_none()), "{case}");
        }
    }
}

#[test]
fn having_gives_the_same_changes_whether_it_is_asked_for_each_window_or_for_each_run_of_them() {
    let mut random = Rng::with_seed(9);
    let forms = ["hop, size: 20s, slide: 1s", "hop, size: 10s, slide: 4s", "cumulate, size: 30s, step: 2s"];
    for (form, emit) in forms.iter().flat_map(|form| ["on-change", "first-match", "on-close"].map(|emit| (form, emit)))
    {
        let inputs = inputs(&mut random, 120, 1, true);
        let [by_run, by_window] = ["d > 1", "d > 1 AND window_start < window_end"].map(|having| {
            let pipeline = pipeline(&rules(form, 15, &format!("emit: {emit}, having: {having}}}")), true);
            let mut changes = run(&pipeline, &inputs, &mut random, (40, 1 << 20));
            changes.retain(|(id, ..)| id == "w");
            changes
        });
        assert!(by_run == by_window && by_run.len() > 5, "{form} {emit}");
    }
}

#[test]
fn a_first_match_comes_once_for_each_window_that_ever_matched() {
    let mut random = Rng::with_seed(7);
    for (form, lateness) in FORMS.iter().flat_map(|form| [(*form, 0), (*form, 15)]) {
        let inputs = inputs(&mut random, 300, 1, true);
        let pipeline = pipeline(
            &rules(form, lateness, "emit: first-match, having: n > 2, projection: 'window_start, window_end, k'}"),
            true,
        );
        let [single, batched] =
            [1, 80].map(|longest| rows(&run(&pipeline, &inputs, &mut random, (longest, 1 << 20)), "w"));
        assert!(single == batched && single.len() > 5, "{form}");
        if !form.starts_with("session") {
            let name =
                |(start, end, key): &Window| format!("{} {} {}", timestamp(*start), timestamp(*end), nullable(*key));
            assert_eq!(single, sorted(model(form, lateness, &inputs).matched.iter().map(name).collect()), "{form}");
        }
    }
}

#[test]
fn a_window_of_windows_sums_them_and_a_global_one_follows_their_revisions() {
    let mut random = Rng::with_seed(8);
    let form = FORMS[0];
    let further = "emit: on-change}, {name: sums, source-table: w, type: tumble, size: 1m, aggregate: SUM(n) AS n, allowed-lateness: forever}, \
                   {name: total, source-table: sums, type: global, aggregate: SUM(n) AS n}";
    let inputs = inputs(&mut random, 400, 1, true);
    let outputs = run(&pipeline(&rules(form, FOREVER, further), true), &inputs, &mut random, (40, 1 << 20));
    let left = inputs.iter().map(|input| i64::from(input.new.is_some()) - i64::from(input.old.is_some())).sum::<i64>();
    assert_eq!(rows(&outputs, "total"), [left.to_string()]);
}
