use std::cmp::Reverse;
use std::collections::BTreeMap;

use fastrand::Rng;

use super::{LIMITS, PATIENT, Row, Tables, final_rows, inputs, nullable, pipeline_of, rows, run, sorted};

const ALL_TABLES: [Tables; 3] = [Tables::Inserted, Tables::Keyless, Tables::Keyed];

fn by_key(rows: Vec<Row>) -> BTreeMap<Option<i64>, Vec<Row>> {
    let mut groups = BTreeMap::<_, Vec<Row>>::new();
    rows.into_iter().for_each(|row| groups.entry(row.key).or_default().push(row));
    groups
}

#[test]
fn a_top_has_the_first_of_the_final_rows_also_when_rows_leave() {
    let mut random = Rng::with_seed(24);
    for (tables, keys) in ALL_TABLES.iter().flat_map(|tables| [(*tables, ""), (*tables, "primary-keys: id,")]) {
        let rules = format!(
            "top: {{name: j, source-table: a, group-by: k, order-by: 'v DESC NULLS FIRST, id DESC', limit: 4, {keys} \
             projection: 'id, k, rank'}}"
        );
        let inputs = inputs(&mut random, 400, 1, tables != Tables::Inserted);
        let mut expected = Vec::new();
        for (key, mut group) in by_key(final_rows(&inputs, 0)) {
            group.sort_by_key(|row| (row.value.map(Reverse), Reverse(row.id)));
            expected.extend(group.iter().zip(1..=4).map(|(row, rank)| format!("{} {} {rank}", row.id, nullable(key))));
        }
        for limits in LIMITS {
            let outputs = run(&pipeline_of(&rules, tables), &inputs, &mut random, limits);
            assert_eq!(rows(&outputs, "j"), sorted(expected.clone()), "{tables:?}");

            // A sink that goes by the id alone must end with the same rows.
            let mut by_id = BTreeMap::new();
            for (_, old, new) in outputs.iter().filter(|_| !keys.is_empty()) {
                let id = |row: &String| row.split(' ').next().map(str::to_owned);
                old.iter().for_each(|old| drop(by_id.remove(&id(old))));
                by_id.extend(new.iter().map(|new| (id(new), new.clone())));
            }
            assert!(keys.is_empty() || sorted(by_id.into_values().collect()) == sorted(expected.clone()));
        }
    }
}

#[test]
fn a_top_of_windows_gives_each_result_once() {
    let rules = format!(
        "{PATIENT}window: {{name: w, source-table: a, type: tumble, size: 50s, group-by: v, aggregate: COUNT(*) AS n}}\n\
         top: {{name: j, source-table: w, group-by: window_start, order-by: 'n DESC, v', limit: 2, projection: 'v, n, rank, window_start'}}"
    );
    let mut random = Rng::with_seed(25);
    let inputs = inputs(&mut random, 500, 1, false);
    let mut counts = BTreeMap::<i64, BTreeMap<Option<i64>, i64>>::new();
    final_rows(&inputs, 0)
        .iter()
        .for_each(|row| *counts.entry(row.time / 50).or_default().entry(row.value).or_default() += 1);
    let mut expected = Vec::new();
    for (start, counts) in counts {
        let mut counts = Vec::from_iter(counts);
        counts.sort_by_key(|(value, count)| (-count, *value));
        let line =
            |((value, count), rank)| format!("{} {count} {rank} {}", nullable(value), super::timestamp(start * 50));
        expected.extend(counts.into_iter().zip(1..=2).map(line));
    }
    for limits in LIMITS {
        let outputs = run(&pipeline_of(&rules, Tables::Inserted), &inputs, &mut random, limits);
        assert_eq!(Vec::from_iter(outputs.into_iter().filter_map(|(_, _, new)| new)), expected);
    }
}

#[test]
fn deduplicate_keeps_the_row_with_the_first_or_last_time_and_passes_that_on() {
    let mut random = Rng::with_seed(26);
    for (tables, keep) in ALL_TABLES.iter().flat_map(|tables| [(*tables, "first"), (*tables, "last")]) {
        let rules = format!(
            "{PATIENT}deduplicate: {{name: d, source-table: a, key: 'k, id / 40 AS part', keep: {keep}, projection: 'k, part'}}\n\
             window: {{name: j, source-table: d, type: tumble, size: 1s, emit: on-change, allowed-lateness: forever, \
                       group-by: 'k, part', aggregate: COUNT(*) AS n, projection: 'k, part, n, window_start, window_end'}}"
        );
        let inputs = inputs(&mut random, 400, 1, tables != Tables::Inserted);
        let mut times = BTreeMap::<_, Vec<i64>>::new();
        final_rows(&inputs, 0).iter().for_each(|row| times.entry((row.key, row.id / 40)).or_default().push(row.time));
        let expected = times.into_iter().map(|((key, part), times)| {
            let time = if keep == "first" { times.into_iter().min() } else { times.into_iter().max() }.unwrap();
            format!("{} {part} 1 {} {}", nullable(key), super::timestamp(time), super::timestamp(time + 1))
        });
        let expected = sorted(expected.collect());
        for limits in LIMITS {
            assert_eq!(
                rows(&run(&pipeline_of(&rules, tables), &inputs, &mut random, limits), "j"),
                expected,
                "{tables:?} {keep}"
            );
        }
    }
}
