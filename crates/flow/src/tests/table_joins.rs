use std::collections::BTreeSet;

use fastrand::Rng;

use super::{Input, LIMITS, Output, Row, Tables, final_rows, inputs, nullable, pipeline_of, rows, run, sorted};

const COLUMNS: &str = "x.id AS xid, x.v AS xv, y.id AS yid, y.v AS yv";

struct Case {
    keys: &'static str,
    /// The table on the right.
    right: usize,
    is_right_unique: bool,
    matches: fn(&Row, &Row) -> bool,
}

const CASES: [Case; 7] = [
    Case { keys: "key: k", right: 1, is_right_unique: false, matches: |x, y| x.key.is_some() && x.key == y.key },
    Case {
        keys: "key: k, on: x.v < y.v",
        right: 1,
        is_right_unique: false,
        matches: |x, y| x.key.is_some() && x.key == y.key && x.value.is_some() && x.value < y.value,
    },
    Case { keys: "key: k, on: x.v >= y.v AND y.id <> x.id", right: 1, is_right_unique: false, matches: is_not_less },
    // A computed condition is not tested on the stored cells, as the one before is.
    Case { keys: "key: k, on: x.v + 1 > y.v AND y.id <> x.id", right: 1, is_right_unique: false, matches: is_not_less },
    Case { keys: "key: x.id - x.v = y.id", right: 1, is_right_unique: true, matches: is_behind },
    Case { keys: "key: x.id - x.v = y.id", right: 0, is_right_unique: true, matches: is_behind },
    Case {
        keys: "key: 'x.id + 1 = y.id, k'",
        right: 0,
        is_right_unique: true,
        matches: |x, y| x.id + 1 == y.id && x.key.is_some() && x.key == y.key,
    },
];

fn is_not_less(x: &Row, y: &Row) -> bool {
    x.key.is_some() && x.key == y.key && y.value.is_some() && x.value >= y.value && x.id != y.id
}

fn is_behind(x: &Row, y: &Row) -> bool {
    x.value.is_some_and(|value| x.id - value == y.id)
}

fn half(row: Option<&Row>) -> String {
    format!("{} {}", nullable(row.map(|row| row.id)), nullable(row.and_then(|row| row.value)))
}

fn model(case: &Case, kind: &str, inputs: &[Input]) -> Vec<String> {
    let (lefts, rights) = (final_rows(inputs, 0), final_rows(inputs, case.right));
    let mut results = Vec::new();
    for x in &lefts {
        let found = Vec::from_iter(rights.iter().filter(|y| (case.matches)(x, y)).map(Some));
        let found = if found.is_empty() && kind != "inner" { vec![None] } else { found };
        results.extend(found.into_iter().map(|y| format!("{} {}", half(Some(x)), half(y))));
    }
    let unmatched = rights.iter().filter(|y| kind == "full" && !lefts.iter().any(|x| (case.matches)(x, y)));
    results.extend(unmatched.map(|y| format!("{} {}", half(None), half(Some(y)))));
    sorted(results)
}

/// The four columns of each result, without a `_key`.
fn results(outputs: &[Output]) -> Vec<String> {
    sorted(rows(outputs, "j").iter().map(|row| Vec::from_iter(row.split(' ').take(4)).join(" ")).collect())
}

/// `key` has the places of the key's columns.
fn assert_keys_are_unique(outputs: &[Output], key: &[usize]) {
    let key_of = |row: &String| Vec::from_iter(key.iter().map(|&at| row.split(' ').nth(at).unwrap().to_owned()));
    let mut keys = BTreeSet::new();
    for (_, old, new) in outputs.iter().filter(|(id, ..)| id == "j") {
        assert!(old.iter().all(|old| keys.remove(&key_of(old))) && new.iter().all(|new| keys.insert(key_of(new))));
        assert!(old.as_ref().zip(new.as_ref()).is_none_or(|(old, new)| key_of(old) == key_of(new)));
    }
}

#[test]
fn every_table_join_equals_the_join_of_its_final_rows() {
    let mut random = Rng::with_seed(21);
    for tables in [Tables::Inserted, Tables::Keyless, Tables::Keyed] {
        for (case, kind) in CASES.iter().flat_map(|case| ["inner", "left", "full"].map(|kind| (case, kind))) {
            let key: &[usize] = match kind {
                _ if tables != Tables::Keyed => &[],
                "inner" | "left" if case.is_right_unique => &[0],
                "inner" => &[0, 2],
                _ => &[4],
            };
            let (right, made_key) = (["a", "b"][case.right], if key == [4] { ", _key" } else { "" });
            let rules = format!(
                "join: {{name: j, type: {kind}, left: a AS x, right: {right} AS y, {}, projection: '{COLUMNS}{made_key}'}}",
                case.keys
            );
            let inputs = inputs(&mut random, 160, 2, tables != Tables::Inserted);
            let limits = LIMITS[random.usize(..LIMITS.len())];
            let outputs = run(&pipeline_of(&rules, tables), &inputs, &mut random, limits);
            assert_eq!(results(&outputs), model(case, kind, &inputs), "{tables:?} {rules}");
            if !key.is_empty() {
                assert_keys_are_unique(&outputs, key);
            }
        }
    }
}

#[test]
fn a_row_with_many_matches_is_revised_in_pieces_and_once() {
    let row = |id, value| Row { id, key: Some(1), value: Some(value), time: 1000 };
    let right = |old: Option<i64>, new: Option<i64>| Input {
        table: 1,
        old: old.map(|value| row(1, value)),
        new: new.map(|value| row(1, value)),
    };
    let mut inputs = Vec::from_iter((0..9000).map(|id| Input { table: 0, old: None, new: Some(row(id, 0)) }));
    inputs.extend([right(None, Some(1)), right(Some(1), None), right(None, Some(2)), right(Some(2), Some(3))]);
    let rules =
        format!("join: {{name: j, type: left, left: a AS x, right: b AS y, key: x.k = y.id, projection: '{COLUMNS}'}}");
    let outputs = run(&pipeline_of(&rules, Tables::Keyed), &inputs, &mut Rng::with_seed(3), (150, 1 << 20));
    assert_eq!(results(&outputs), model(&CASES[0], "left", &inputs));
    assert_keys_are_unique(&outputs, &[0]);
    assert!(outputs.iter().all(|(_, _, new)| new.is_some()));
}

#[test]
fn an_as_of_join_finds_the_right_row_of_each_left_rows_time() {
    let mut random = Rng::with_seed(22);
    for (kind, tables) in [("inner", Tables::Inserted), ("left", Tables::Inserted), ("left", Tables::Keyed)] {
        // Each row of `b` is a version of its `k`.
        let rules = format!(
            "watermark: {{source-table: 'a, b', column: t, delay: 60s}}\n\
             transform: {{source-table: b, primary-keys: k, filter: k IS NOT NULL}}\n\
             join: {{name: j, type: {kind}, left: a AS x, right: b AS y, key: k, as-of: event, on: y.v IS DISTINCT FROM 3, \
                     projection: '{COLUMNS}'}}"
        );
        let mut inputs = inputs(&mut random, 600, 2, tables == Tables::Keyed);
        inputs.retain(|input| input.table == 0 || input.old.is_none());
        let versions = final_rows(&inputs, 1);
        let expected = final_rows(&inputs, 0).into_iter().filter_map(|x| {
            let earlier = versions.iter().filter(|y| x.key.is_some() && y.key == x.key && y.time <= x.time);
            let found = earlier.max_by_key(|y| y.time).filter(|y| y.value != Some(3));
            (found.is_some() || kind == "left").then(|| format!("{} {}", half(Some(&x)), half(found)))
        });
        let expected = sorted(expected.collect());
        for limits in LIMITS {
            assert_eq!(results(&run(&pipeline_of(&rules, tables), &inputs, &mut random, limits)), expected, "{kind}");
        }
    }
}

#[test]
fn a_join_of_windows_pairs_those_with_equal_bounds_and_passes_their_time_on() {
    let window = |name, table| {
        format!(
            "{{name: {name}, source-table: {table}, type: tumble, size: 20s, group-by: k, aggregate: COUNT(*) AS n}}"
        )
    };
    let rules = format!(
        "watermark: {{source-table: 'a, b', column: t, delay: 60s}}\n\
         window: [{}, {}, {{name: w, source-table: j, type: tumble, size: 100s, aggregate: SUM(n) AS n, projection: 'n, window_start, window_end'}}]\n\
         join: {{name: j, left: x, right: y, key: 'window_start, k', on: x.n > y.n, projection: x.n * y.n AS n}}",
        window("x", "a"),
        window("y", "b")
    );
    let mut random = Rng::with_seed(23);
    let inputs = inputs(&mut random, 500, 2, false);
    let count = |table, start, key| {
        final_rows(&inputs, table).iter().filter(|row| row.time / 20 == start && row.key == Some(key)).count()
    };
    let products = (0..100).flat_map(|start| (0..3).map(move |key| (count(0, start, key), count(1, start, key))));
    let expected: usize = products.filter(|(x, y)| x > y).map(|(x, y)| x * y).sum();
    let outputs = run(&pipeline_of(&rules, Tables::Inserted), &inputs, &mut random, LIMITS[1]);
    let found: usize =
        rows(&outputs, "w").iter().map(|row| row.split(' ').next().unwrap().parse::<usize>().unwrap()).sum();
    assert!(found == expected && found > 0);
}
