//! Trailing windows and patterns, which take each group's rows in the order of their times.

use fastrand::Rng;

use super::{Input, LIMITS, PATIENT, Row, Tables, final_rows, inputs, nullable, pipeline_of, rows, run, sorted};

fn groups_in_order(inputs: &[Input]) -> Vec<Vec<Row>> {
    let mut rows = final_rows(inputs, 0);
    rows.sort_by_key(|row| (row.key, row.time));
    rows.chunk_by(|a, b| a.key == b.key).map(<[Row]>::to_vec).collect()
}

fn assert_gives(rules: &str, inputs: &[Input], random: &mut Rng, expected: Vec<String>) {
    assert!(!expected.is_empty(), "{rules}");
    let (pipeline, expected) = (pipeline_of(&format!("{PATIENT}{rules}"), Tables::Inserted), sorted(expected));
    for limits in LIMITS {
        assert_eq!(rows(&run(&pipeline, inputs, random, limits), "j"), expected, "{rules}");
    }
}

#[test]
fn a_trailing_window_equals_a_recount_for_each_row() {
    let mut random = Rng::with_seed(27);
    let mut inputs = inputs(&mut random, 500, 1, false);
    // These have one time, and are more than one timer takes.
    let crowd = (500..1100).map(|id| Row { id, key: Some(id % 2), value: Some(id % 5), time: 1500 });
    inputs.extend(crowd.map(|row| Input { table: 0, old: None, new: Some(row) }));

    for (frame, alerts) in ["size: 9s", "rows: 4"].iter().flat_map(|frame| [(*frame, false), (*frame, true)]) {
        let having = if alerts { "emit: first-match, having: s > 8," } else { "" };
        let rules = format!(
            "window: {{name: j, source-table: a, type: trailing, {frame}, group-by: k, {having} projection: 'id, n, s, m, d', \
             aggregate: 'COUNT(*) AS n, SUM(v) AS s, MAX(v) AS m, COUNT(DISTINCT v) AS d'}}"
        );
        let mut expected = Vec::new();
        for group in groups_in_order(&inputs) {
            let mut has_matched = false;
            for (index, row) in group.iter().enumerate() {
                let is_in_frame = |(at, other): &(usize, &Row)| match frame {
                    "rows: 4" => (index.saturating_sub(3)..=index).contains(at),
                    _ => (row.time - 9..=row.time).contains(&other.time),
                };
                let members =
                    Vec::from_iter(group.iter().enumerate().filter(is_in_frame).map(|(_, other)| other.value));
                let values = Vec::from_iter(members.iter().flatten().copied());
                let (sum, most) = (values.iter().copied().reduce(|a, b| a + b), values.iter().copied().max());
                let distinct = std::collections::BTreeSet::from_iter(&values).len();

                has_matched &=
                    frame == "rows: 4" || group[..index].last().is_some_and(|last| last.time >= row.time - 9);
                if !alerts || (sum > Some(8) && !has_matched) {
                    expected.push(format!(
                        "{} {} {} {} {distinct}",
                        row.id,
                        members.len(),
                        nullable(sum),
                        nullable(most)
                    ));
                }
                has_matched = sum > Some(8);
            }
        }
        assert_gives(&rules, &inputs, &mut random, expected);
    }
}

/// A variable: the least and the most rows, whether it is greedy, and whether it takes the last of a match's rows so far.
type Variable = (usize, usize, bool, fn(&[Row]) -> bool);

fn value(rows: &[Row]) -> Option<i64> {
    rows.last()?.value
}

/// The end of the match that starts with the first row, if there is one. `taken` rows have been matched, and the first of the
/// variables has `count` of those.
fn match_end(rows: &[Row], variables: &[Variable], taken: usize, count: usize) -> Option<usize> {
    let (least, most, is_greedy, takes) = variables[0];
    if variables.len() == 1 && count == least {
        return Some(taken);
    }
    let can_take = count < most && takes(rows.get(..=taken)?);
    let longer = can_take.then(|| match_end(rows, variables, taken + 1, count + 1)).flatten();
    let leaves = count >= least && !(is_greedy && can_take);
    longer.into_iter().chain(leaves.then(|| match_end(rows, &variables[1..], taken, 0)).flatten()).min()
}

#[test]
fn a_pattern_equals_a_search_from_each_row() {
    const MANY: usize = usize::MAX;
    let is_low: fn(&[Row]) -> bool = |rows| value(rows).is_some_and(|value| value < 4);
    let is_high: fn(&[Row]) -> bool = |rows| value(rows) >= Some(3);
    let rises: fn(&[Row]) -> bool = |rows| value(&rows[..rows.len() - 1]).is_some_and(|last| value(rows) > Some(last));
    let patterns: [(&str, &[Variable]); 5] = [
        ("match: 'A{2,} B', define: {A: v < 4, B: B.v >= 3}", &[(2, MANY, true, is_low), (1, 1, true, is_high)]),
        ("match: 'A* B{2}', define: {A: v < 4, B: v >= 3}", &[(0, MANY, true, is_low), (2, 2, true, is_high)]),
        ("match: 'A+? B', define: {A: v < 4, B: v >= 3}", &[(1, MANY, false, is_low), (1, 1, true, is_high)]),
        (
            "match: 'X A{1,3} B', define: {A: v < 4, B: v >= 3}",
            &[(1, 1, true, |_| true), (1, 3, true, is_low), (1, 1, true, is_high)],
        ),
        (
            "match: 'X A+ B', define: {A: 'A.v > LAST(v, 1)', B: v < 4}",
            &[(1, 1, true, |_| true), (1, MANY, true, rises), (1, 1, true, is_low)],
        ),
    ];

    let mut random = Rng::with_seed(28);
    for (pattern, variables) in patterns {
        for (after, within) in [("past-last-row", None), ("past-last-row", Some(9)), ("to-next-row", Some(12))] {
            let limit = within.map(|seconds| format!("within: {seconds}s,")).unwrap_or_default();
            let rules = format!(
                "pattern: {{name: j, source-table: a, group-by: k, {pattern}, after-match: {after}, {limit} \
                 measures: 'FIRST(id) AS first, B.id AS last, COUNT(*) AS n, SUM(v) AS s', projection: 'first, last, n, s'}}"
            );
            let inputs = inputs(&mut random, 300, 1, false);
            let mut expected = Vec::new();
            for group in groups_in_order(&inputs) {
                let mut start = 0;
                while let Some(first) = group.get(start) {
                    let is_in_time = |row: &&Row| within.is_none_or(|within| row.time - first.time < within);
                    let rows = Vec::from_iter(group[start..].iter().take_while(is_in_time).copied());
                    let end = match_end(&rows, variables, 0, 0);
                    if let Some(end) = end {
                        let sum: i64 = rows[..end].iter().filter_map(|row| row.value).sum();
                        expected.push(format!("{} {} {end} {sum}", first.id, rows[end - 1].id));
                    }
                    start += end.filter(|_| after == "past-last-row").unwrap_or(1);
                }
            }
            assert_gives(&rules, &inputs, &mut random, expected);
        }
    }
}

#[test]
fn a_long_run_of_a_patterns_first_variable_is_one_attempt() {
    let row = |id| Row { id, key: Some(1), value: Some(i64::from(id == 12_000)), time: 1000 + id / 100 };
    let inputs = Vec::from_iter((0..=12_000).map(|id| Input { table: 0, old: None, new: Some(row(id)) }));
    let rules = format!(
        "{PATIENT}pattern: {{name: j, source-table: a, match: 'F{{3,}} S', within: 110s, define: {{F: v = 0, S: v = 1}}, \
         measures: COUNT(F.*) AS n}}"
    );
    let outputs = run(&pipeline_of(&rules, Tables::Inserted), &inputs, &mut Rng::with_seed(1), (150, 16 << 20));
    assert_eq!(rows(&outputs, "j"), ["10900"]);
}
