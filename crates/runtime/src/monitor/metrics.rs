//! A status in Prometheus's text format. Dashboards and alerts depend on these names, so one that is here stays.

use std::fmt::Write;

use super::{Phase, Status};

type Labels<'a> = Vec<(&'static str, &'a str)>;

struct Exposition<'a> {
    pipeline: &'a str,
    text: String,
}

impl<'a> Exposition<'a> {
    fn family(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels<'a>, f64)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.text, "# HELP pipeline_{name} {help}\n# TYPE pipeline_{name} {kind}");
        for (labels, value) in samples {
            let label = |(name, value): (&str, &str)| {
                format!("{name}=\"{}\"", value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
            };
            let labels: Vec<String> = [("pipeline", self.pipeline)].into_iter().chain(labels).map(label).collect();
            let _ = writeln!(self.text, "pipeline_{name}{{{}}} {value}", labels.join(","));
        }
    }

    fn single(&mut self, name: &str, help: &str, value: Option<f64>) {
        self.family(name, help, value.map(|value| (Vec::new(), value)));
    }

    fn by(&mut self, label: &'static str, name: &str, help: &str, samples: impl Iterator<Item = (&'a String, f64)>) {
        self.family(name, help, samples.map(|(key, value)| (vec![(label, key.as_str())], value)));
    }
}

pub fn render(status: &Status) -> String {
    let phases = Phase::ALL.map(|phase| (phase.name(), f64::from(phase == status.phase)));
    let mut out = Exposition { pipeline: &status.pipeline, text: String::new() };
    let count = |count: u64| count as f64;
    let checkpoint = status.checkpoint.as_ref();
    let log = &status.log;
    out.by("phase", "phase", "1 for the phase that it is in.", phases.iter().map(|(name, value)| (name, *value)));
    out.single("healthy", "0 while there is work and no progress.", Some(status.healthy.into()));
    out.single(
        "recoveries_total",
        "Errors that it has recovered from, or is recovering from.",
        Some(count(status.recoveries)),
    );
    out.single("lag_seconds", "How far the sinks are behind the source's log.", status.lag_seconds);
    out.single("lag_bytes", "Log that the source has written since the last checkpoint.", log.lag_bytes.map(count));
    out.single(
        "lag_records",
        "Offsets that the topics have gained since the last checkpoint.",
        log.lag_records.map(count),
    );
    out.by(
        "holder",
        "retained_log_bytes",
        "Log that the source keeps.",
        log.retained.iter().map(|(holder, bytes)| (holder, count(*bytes))),
    );
    out.single("log_warnings", "Slots that are lost, or over half way to being lost.", Some(log.warnings.len() as f64));
    out.by(
        "table",
        "changes_total",
        "Rows and changes read.",
        status.tables.iter().map(|(id, table)| (id, count(table.changes))),
    );
    out.by(
        "table",
        "snapshot_rows",
        "Rows copied of a table that is being copied.",
        status.copies.iter().map(|copy| (&copy.table, count(copy.rows))),
    );
    out.by(
        "table",
        "snapshot_estimated_rows",
        "Rows that such a table is thought to have.",
        status.copies.iter().map(|copy| (&copy.table, count(copy.estimated_rows))),
    );
    out.by(
        "table",
        "rebuild_lag_seconds",
        "How far behind the readers of a table are, while a sink rebuilds it.",
        status.tables.iter().filter_map(|(id, table)| Some((id, table.rebuild_lag_seconds?))),
    );
    let held_back: std::collections::BTreeSet<&String> = status.held_back.iter().map(|held| &held.table).collect();
    out.by(
        "table",
        "table_held_back",
        "1 for a table that the file selects and the sinks do not get.",
        held_back.into_iter().map(|table| (table, 1.0)),
    );
    out.by(
        "table",
        "table_paused",
        "1 for a table that an error has taken out of the pipeline.",
        status.paused.iter().map(|paused| (&paused.table, 1.0)),
    );
    out.single("dead_letters_total", "Rows sent to the dead-letter table.", Some(count(status.dead_letters)));
    out.by(
        "operator",
        "late_rows_total",
        "Rows that came too late for a window or a join.",
        status.late_rows.iter().map(|(name, rows)| (name, count(*rows))),
    );
    out.by(
        "operator",
        "operator_state_bytes",
        "The size of a step's state, in memory and on disk.",
        status.state_bytes.iter().map(|(name, bytes)| (name, count(*bytes))),
    );
    out.by(
        "table",
        "watermark_timestamp_seconds",
        "A table's watermark.",
        status.watermarks.iter().filter_map(|(id, watermark)| Some((id, watermark.time?))),
    );
    let partitions = status.watermarks.iter().flat_map(|(id, watermark)| {
        watermark
            .partitions
            .iter()
            .map(move |partition| (vec![("table", id.as_str()), ("partition", &partition.name)], partition))
    });
    out.family(
        "partition_watermark_timestamp_seconds",
        "A partition's watermark.",
        partitions.clone().filter_map(|(labels, partition)| Some((labels, partition.time?))),
    );
    out.family(
        "partition_idle",
        "1 for a partition that the watermark passes over.",
        partitions.map(|(labels, partition)| (labels, partition.idle.into())),
    );
    out.by(
        "source",
        "source_lag_seconds",
        "How far the reading of one source of a list is behind its log.",
        status.sources.iter().filter_map(|(name, source)| Some((name, source.lag_seconds?))),
    );
    out.by(
        "source",
        "source_up",
        "0 for a source of a list that is down.",
        status.sources.iter().map(|(name, source)| (name, source.error.is_none().into())),
    );
    out.by(
        "sink",
        "last_commit_timestamp_seconds",
        "When a sink last committed changes.",
        status.last_commits.iter().filter_map(|(sink, time)| Some((sink, (*time)?))),
    );
    out.by(
        "sink",
        "sink_lag_seconds",
        "How far one sink is behind the source's log.",
        status.sinks.iter().filter_map(|(key, sink)| Some((key, sink.lag_seconds?))),
    );
    out.by(
        "sink",
        "sink_queue_bytes",
        "What waits in the state for a sink that commits at its own pace.",
        status.sinks.iter().filter_map(|(key, sink)| Some((key, count(sink.queued_bytes?)))),
    );
    out.by(
        "stage",
        "backpressure_seconds_total",
        "Time that a stage was at work, and took nothing further.",
        status.backpressure_seconds.iter().map(|(stage, seconds)| (stage, *seconds)),
    );
    out.single("checkpoint_id", "The last checkpoint.", checkpoint.map(|last| count(last.id)));
    out.single(
        "checkpoint_size_bytes",
        "What it wrote to the state.",
        checkpoint.and_then(|last| last.bytes).map(count),
    );
    out.single(
        "checkpoint_duration_seconds",
        "From its start until every sink had it.",
        checkpoint.and_then(|last| last.seconds),
    );
    out.text
}
