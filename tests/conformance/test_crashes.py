"""Each connector keeps its guarantee whenever the process dies, and when a commit's reply is lost."""

import random
import time

import pytest

from support.kinds import heavy
from support.pipeline import crash_at

from .drivers import Feature, Guarantee
from .model import Type, delete, insert
from .pairings import (
    EACH_CONNECTOR,
    EACH_SINK,
    EACH_SOURCE,
    REFERENCE_SINKS,
    REFERENCE_SOURCE,
    SINKS,
    SOURCES,
    Pairing,
    cases,
)
from .trial import Trial

REFERENCE = Pairing(REFERENCE_SOURCE, REFERENCE_SINKS)
# Without Kafka, it is the stored checkpoint that decides a commit, so a source is recovered in another way.
EACH_SOURCE_TO_ICEBERG = [Pairing(source, (SINKS["iceberg"],)) for source in SOURCES.values()]
EXACTLY_ONCE_SINKS = [pairing for pairing in EACH_SINK if pairing.guarantee is Guarantee.EXACTLY_ONCE]


def is_quick_in_the_snapshot(pairing: Pairing) -> bool:
    """`make test` crashes the reference source in its log, and the others in their snapshots if they take any."""
    return pairing.source is not REFERENCE_SOURCE


def is_quick_in_the_log(pairing: Pairing) -> bool:
    if pairing.source is REFERENCE_SOURCE:
        return pairing.is_main or pairing in EACH_SOURCE_TO_ICEBERG
    return pairing.is_main and not pairing.has(Feature.SNAPSHOTS)


def crash_at_the_first_start(trial: Trial) -> None:
    for point in trial.source.crash_points:
        crash_at(trial.pipeline, point, 1)


@cases(EACH_CONNECTOR + EACH_SOURCE_TO_ICEBERG, Feature.RESUMES | Feature.SNAPSHOTS, is_quick_in_the_snapshot)
def test_a_crash_between_any_two_steps_of_a_commit_in_the_snapshot_is_recovered(trial: Trial) -> None:
    writers = trial.writers()
    pipeline = trial.pipeline
    trial.source.set_chunk_size(1)
    with writers.running():
        crash_at_the_first_start(trial)
        for point in trial.commit_steps():
            # The first pass is the checkpoint that a run starts with, which holds no rows.
            crash_at(pipeline, point, 2)
            assert trial.source.is_copying()
        trial.source.set_chunk_size(None)
        pipeline.catch_up()
    pipeline.catch_up()
    trial.assert_all_delivered(writers, crashed_in_snapshot=True)


@cases(EACH_CONNECTOR + EACH_SOURCE_TO_ICEBERG, Feature.RESUMES, is_quick_in_the_log)
def test_a_crash_between_any_two_steps_of_a_commit_in_the_log_is_recovered(trial: Trial) -> None:
    writers = trial.writers()
    pipeline = trial.pipeline
    with writers.running():
        crash_at_the_first_start(trial)
        pipeline.catch_up()
        for point in trial.commit_steps():
            crash_at(pipeline, point, 2)
            if trial.pairing.has(Feature.SNAPSHOTS):
                assert not trial.source.is_copying()
        pipeline.catch_up()
    pipeline.catch_up()
    trial.assert_all_delivered(writers, crashed_in_snapshot=False)


@cases(EACH_CONNECTOR, Feature.RESUMES, lambda pairing: pairing == REFERENCE)
@pytest.mark.parametrize("point", [heavy("prepared"), heavy("stored"), "decided"])
def test_a_crash_in_the_very_first_checkpoint_is_recovered(trial: Trial, point: str) -> None:
    writers = trial.writers()
    with writers.running():
        crash_at(trial.pipeline, point, 1)
        trial.pipeline.catch_up()
    trial.pipeline.catch_up()
    trial.assert_all_delivered(writers, crashed_in_snapshot=True)


@cases(EACH_CONNECTOR, Feature.RESUMES, lambda pairing: pairing in EACH_SOURCE and pairing.has(Feature.SNAPSHOTS))
def test_kills_at_random_moments_lose_and_repeat_nothing(trial: Trial) -> None:
    dice = random.Random(1)
    writers = trial.writers()
    pipeline = trial.pipeline
    source = trial.source
    has_snapshot = trial.pairing.has(Feature.SNAPSHOTS)
    kills_in_snapshot = 0
    kills_in_log = 0
    with writers.running():
        while kills_in_log < 6:
            if has_snapshot:
                source.set_chunk_size(4 * 2**kills_in_snapshot)
            run = pipeline.start()
            if kills_in_snapshot >= 5:
                # On a slow machine the kills would keep the snapshot from ever ending.
                run.until(lambda: not source.is_copying(), "the snapshot to end", timeout=150)
            if dice.random() < 0.8:
                run.until_started()
            # The moment is the point of this sleep. A snapshot checkpoints once a second.
            time.sleep(dice.uniform(0.2, 1.8))
            run.kill()
            if has_snapshot and source.is_copying():
                kills_in_snapshot += 1
            else:
                kills_in_log += 1
    pipeline.catch_up()
    if has_snapshot:
        assert kills_in_snapshot >= 2, "the snapshot ended too soon to be tested"
    trial.assert_all_delivered(writers, crashed_in_snapshot=has_snapshot)


@cases(pairing for pairing in EACH_SOURCE if not pairing.has(Feature.RESUMES))
def test_a_source_that_starts_over_is_delivered_whole_after_any_crash(trial: Trial) -> None:
    table = trial.create({"id": Type.INT32})
    trial.write(table, insert({"id": 0}))
    crash_at_the_first_start(trial)
    for number, point in enumerate(trial.commit_steps()):
        trial.write(table, delete({"id": number}), insert({"id": number + 1}))
        # A run has two checkpoints at least, but a sink may pass its own points only in the one that holds the rows.
        is_sinks_own = any(point in sink.crash_points for sink in trial.sinks)
        crash_at(trial.pipeline, point, 1 if is_sinks_own else 2)
        trial.pipeline.catch_up()
        trial.assert_delivered(table, [{"id": number + 1}])


@cases(EXACTLY_ONCE_SINKS, is_quick=lambda _: True)
def test_an_exactly_once_sink_shows_nothing_before_its_commit(trial: Trial) -> None:
    table = trial.create({"id": Type.INT32})
    trial.write(table, insert({"id": 1}))
    trial.pipeline.catch_up()
    trial.assert_delivered(table, [{"id": 1}])

    trial.write(table, insert({"id": 2}), delete({"id": 1}))
    # With so long an interval, the second checkpoint is the one that ends the run, and holds both changes.
    trial.pipeline.settings["checkpoint.interval"] = "15s"
    crash_at(trial.pipeline, "prepared", 2, "--until-caught-up")
    for table_sink in trial.table_sinks:
        assert table_sink.rows(table) == [{"id": 1}], "the sink shows what was never committed"
    for history_sink in trial.history_sinks:
        assert len(history_sink.history(table)) == 1, "the sink shows what was never committed"

    trial.pipeline.catch_up()
    trial.assert_delivered(table, [{"id": 2}])


def test_a_false_claim_of_exactly_once_is_caught(request: pytest.FixtureRequest) -> None:
    boaster = type("Boaster", (SINKS["print"],), {"guarantee": Guarantee.EXACTLY_ONCE})
    with pytest.raises(AssertionError, match="the sink shows what was never committed"):
        test_an_exactly_once_sink_shows_nothing_before_its_commit(Trial(Pairing(REFERENCE_SOURCE, (boaster,)), request))


@cases([REFERENCE, *EACH_SINK], Feature.LOST_REPLY)
def test_a_commit_whose_reply_is_lost_is_not_repeated(trial: Trial) -> None:
    sink = trial.sinks[0]
    sink.use_proxy()
    first = {"id": 7, "note": "first"}
    second = {"id": 1, "note": None}
    table = trial.create({"id": Type.INT32, "note": Type.TEXT})
    trial.write(table, insert(first))
    trial.pipeline.catch_up()

    run = trial.pipeline.start().until_started()
    with sink.losing_replies():
        trial.write(table, insert(second))
        run.until_logged("trying again")
        assert len(trial.read(sink, table)) == 2, "the commit should have reached the server"
    run.until_logged(", with ", 2).stop()
    trial.assert_delivered(table, [first, second])
