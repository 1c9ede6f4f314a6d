//! `SEED=N` replays one schedule with its trace and the engine's log, and `CRASH_AT=N` adds a crash point to that seed.
//! `SCHEDULES=N` runs more or fewer schedules.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use pipeline_simulation::{CrashPoint, Defect, Faults, Outcome, Schedule, simulate};

const SCHEDULES: u64 = 1000;
/// These seeds are run with a crash at each of their points. The last test shows what they cover.
const SWEPT_SEEDS: [u64; 1] = [15];

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap())
}

fn random_schedule(seed: u64) -> Schedule {
    Schedule { seed, faults: Faults::Random, defect: None }
}

fn replay_command(schedule: &Schedule) -> String {
    let crash = match schedule.faults {
        Faults::OneCrash(CrashPoint(point)) => format!(" CRASH_AT={point}"),
        _ => String::new(),
    };
    format!("make simulate SEED={}{crash}", schedule.seed)
}

/// Runs the schedules on every core, and fails with those that broke a guarantee.
fn run_all(schedules: &[Schedule]) -> Vec<Outcome> {
    let next = AtomicUsize::new(0);
    let work = || {
        let mut outcomes = Vec::new();
        while let Some(schedule) = schedules.get(next.fetch_add(1, Ordering::Relaxed)) {
            let Ok(mut outcome) = std::panic::catch_unwind(|| simulate(schedule)) else {
                panic!("replay the panic with: {}", replay_command(schedule));
            };
            outcome.verdict =
                outcome.verdict.map_err(|cause| format!("{cause}\n  replay: {}", replay_command(schedule)));
            outcomes.push(outcome);
        }
        outcomes
    };
    let cores = std::thread::available_parallelism().unwrap().get();
    let outcomes: Vec<Outcome> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });

    let failures: Vec<&str> =
        outcomes.iter().filter_map(|outcome| outcome.verdict.as_ref().err()).map(String::as_str).collect();
    let first = failures[..failures.len().min(8)].join("\n");
    assert!(failures.is_empty(), "{} of {} schedules fail. The first are:\n{first}", failures.len(), schedules.len());
    outcomes
}

fn replay(seed: u64) {
    tracing_subscriber::fmt()
        .with_max_level(tracing_subscriber::filter::LevelFilter::TRACE)
        .without_time()
        .with_test_writer()
        .init();
    let faults = variable("CRASH_AT").map_or(Faults::Random, |point| Faults::OneCrash(CrashPoint(point)));
    let outcome = simulate(&Schedule { seed, faults, defect: None });
    for entry in &outcome.trace {
        println!("{entry}");
    }
    assert_eq!(outcome.verdict, Ok(()));
}

fn happenings(outcomes: &[Outcome]) -> BTreeSet<String> {
    let entries: BTreeSet<_> =
        outcomes.iter().flat_map(|outcome| &outcome.trace).map(|entry| (entry.action, entry.result)).collect();
    entries.into_iter().map(|(action, result)| format!("{action} {result}").trim().to_owned()).collect()
}

#[test]
fn every_key_keeps_its_history_through_random_faults() {
    if let Some(seed) = variable("SEED") {
        return replay(seed);
    }
    let schedules: Vec<Schedule> = (0..variable("SCHEDULES").unwrap_or(SCHEDULES)).map(random_schedule).collect();
    let happened = happenings(&run_all(&schedules));

    // A change that keeps the schedules from getting this far would make the test pass for nothing.
    for expected in [
        "store a checkpoint crashes after",
        "store a checkpoint loses its reply",
        "commit to the topic loses its reply",
        "commit to the topic arrives late",
        "commit to the topic is refused late",
        "commit a table crashes before",
        "commit a table arrives late",
        "locate keys",
        "start a second instance",
        "cut off the owner, and start a standby",
        "request a re-snapshot",
        "the savepoint is restored",
        "the savepoint is restored with a sink ahead",
        "take some sinks down",
        "look for the sink fails",
        "edit the intervals",
        "the savepoint is refused",
        "rewind the tables",
        "a table is paused",
    ] {
        assert!(happened.contains(expected), "in no schedule: {expected}");
    }
}

#[test]
fn a_seed_replays_its_schedule_exactly() {
    for seed in 0..20 {
        assert_eq!(simulate(&random_schedule(seed)).trace, simulate(&random_schedule(seed)).trace, "seed {seed}");
    }
}

#[test]
fn a_connector_that_breaks_its_contract_is_caught() {
    for defect in [Defect::NoFencing, Defect::NoRecovery, Defect::StaleReads] {
        let fails = |seed| simulate(&Schedule { defect: Some(defect), ..random_schedule(seed) }).verdict.is_err();
        assert!((0..SCHEDULES).any(fails), "{defect:?} goes unnoticed");
    }
}

#[test]
fn a_crash_before_or_after_any_call_loses_and_repeats_nothing() {
    let mut schedules = Vec::new();
    for seed in SWEPT_SEEDS {
        let calm = Schedule { seed, faults: Faults::None, defect: None };
        let points = (0..2 * simulate(&calm).calls).map(CrashPoint);
        schedules.extend(points.map(|point| Schedule { faults: Faults::OneCrash(point), ..calm }));
    }
    let happened = happenings(&run_all(&schedules));

    for action in ["read a range", "store a checkpoint", "commit to the topic", "commit a table", "confirm the log"] {
        assert!(happened.contains(&format!("{action} crashes after")), "no swept seed gets to: {action}");
    }
}
