use fastrand::Rng;

use super::{DELAY, Input, Row, inputs, nullable, pipeline, rows, run, sorted};

const BEFORE: i64 = 2;
const AFTER: i64 = 6;

fn rules(kind: &str, delay: i64) -> String {
    format!(
        "watermark: {{source-table: 'a, b', column: t, delay: {delay}s}}\n\
         join: {{name: j, type: {kind}, left: a, right: b, key: k, before: {BEFORE}s, after: {AFTER}s, projection: 'a.id AS x, a.v AS y, b.id AS z, b.v AS w'}}"
    )
}

/// A left row's pairs are those with the right rows that are there when the watermark passes its interval.
fn model(inputs: &[Input], delay: i64, is_left: bool) -> Vec<String> {
    let mut held = [Vec::<Row>::new(), Vec::new()];
    let mut latest = [0; 2];
    let mut pairs = Vec::new();
    for input in inputs.iter().map(Some).chain([None]) {
        if let Some(Input { table, old, new }) = input {
            held[*table].retain(|row| Some(row) != old.as_ref());
            held[*table].extend(new.filter(|row| *table == 1 || row.time + AFTER >= latest[0].min(latest[1]) - delay));
            latest[*table] = new.map_or(0, |row| row.time).max(latest[*table]);
        }
        let (watermark, [lefts, rights]) = (input.map_or(i64::MAX, |_| latest[0].min(latest[1]) - delay), &mut held);
        for left in lefts.extract_if(.., |left| left.time + AFTER < watermark) {
            let matches = rights.iter().filter(|right| {
                left.key.is_some()
                    && left.key == right.key
                    && (left.time - BEFORE..=left.time + AFTER).contains(&right.time)
            });
            let mut found: Vec<String> =
                matches.map(|right| format!("{} {}", right.id, nullable(right.value))).collect();
            found.extend((is_left && found.is_empty()).then(|| "NULL NULL".to_owned()));
            pairs.extend(found.iter().map(|right| format!("{} {} {right}", left.id, nullable(left.value))));
        }
    }
    sorted(pairs)
}

#[test]
fn every_join_equals_the_model_whatever_the_batches_and_crashes() {
    let mut random = Rng::with_seed(9);
    for (kind, delay, has_updates) in
        ["inner", "left"].iter().flat_map(|kind| [(*kind, DELAY, false), (*kind, DELAY, true), (*kind, 1000, true)])
    {
        let inputs = inputs(&mut random, 500, 2, has_updates);
        let pipeline = pipeline(&rules(kind, delay), has_updates);
        for limits in [(1, 1 << 20), (70, 60_000)] {
            assert_eq!(
                rows(&run(&pipeline, &inputs, &mut random, limits), "j"),
                model(&inputs, delay, kind == "left"),
                "{kind} {delay} {has_updates}"
            );
        }
    }
}

#[test]
fn a_row_with_more_matches_than_one_piece_of_work_holds_makes_each_pair_once() {
    let row = |table, id| Input { table, old: None, new: Some(Row { id, key: Some(1), value: None, time: 1000 }) };
    let inputs: Vec<Input> = (0..150).map(|id| row(0, id)).chain((0..150).map(|id| row(1, id))).collect();
    let outputs = run(&pipeline(&rules("left", DELAY), false), &inputs, &mut Rng::with_seed(10), (150, 1 << 20));
    assert_eq!(rows(&outputs, "j"), model(&inputs, DELAY, true));
}
