"""Does what a refusal advises, as its reader would."""


def error_in(log):
    """From its first error on."""
    return log[log.index("error:") :]


def follow_advice(pipeline, log, *tables):
    """Takes the first way on that the error names, and runs to the present."""

    def resnapshot(*arguments):
        pipeline.resnapshot(*arguments)
        return pipeline.catch_up()

    def from_savepoint():
        saved = pipeline.file.with_name("advised")
        pipeline.report("savepoint", "--to", saved)
        return pipeline.catch_up("--from-savepoint", saved)

    ways = {
        "--on-edit copy": lambda: pipeline.catch_up("--on-edit", "copy"),
        "resnapshot": lambda: resnapshot("--skip-log") if "--skip-log" in error else resnapshot(*tables),
        "--from-savepoint": from_savepoint,
    }
    error = error_in(log)
    named = [words for words in ways if words in error]
    assert named, f"it names no way on:\n{log}"
    return ways[min(named, key=error.index)]()


def catch_up_or_follow_advice(pipeline, *tables):
    """For a run that may mend things by itself, or stop and say how. Returns the log of that run."""
    run = pipeline.start("--until-caught-up")
    assert run.wait() in (0, 1), run.log
    if run.wait() == 1:
        follow_advice(pipeline, run.log, *tables)
    return run.log


def await_refusal(run, timeout=15):
    """The log of a run in the background, which must fail soon."""
    run.until(lambda: run.process.poll() is not None, "the run to stop", timeout)
    assert run.wait() == 1, run.log
    return run.log
