//! One process of the pipeline: the real engine, read from a real pipeline file, over a link of its own.

use std::cell::RefCell;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use fastrand::Rng;
use pipeline_api::{Code, Error, Problem, Result, Severity};
use pipeline_plan::config::{self, Connectors, Pipeline};
use pipeline_runtime::engine::{Reached, Run};
use pipeline_runtime::monitor::Monitor;
use pipeline_runtime::recovery::{OnEdit, Restore};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::connectors::{DatabaseSource, TableSinkConfig, TopicSinkConfig, location};
use crate::link::Link;

thread_local! {
    /// The link of the instance whose file is being read. A connector's reader is a plain function, and gets it here.
    static READING_LINK: RefCell<Option<Link>> = const { RefCell::new(None) };
}

fn reading_link() -> Link {
    READING_LINK.with_borrow(Clone::clone).expect("a file is being read")
}

static CONNECTORS: Connectors = Connectors {
    sources: &[("database", |options, _| Box::new(DatabaseSource::read(reading_link(), options)))],
    sinks: &[
        ("topic", |_, _| Box::new(TopicSinkConfig { link: reading_link(), index: 0 })),
        ("audit", |_, _| Box::new(TopicSinkConfig { link: reading_link().with_outages(), index: 1 })),
        ("tables", |_, _| Box::new(TableSinkConfig { link: reading_link().with_outages() })),
    ],
    disabled: &[],
};

/// What a schedule's pipeline file says.
pub struct PipelineFile {
    sinks: &'static [&'static str],
    /// The `commit.interval` of each sink, in milliseconds.
    intervals: Vec<u32>,
    most_queued_bytes: u64,
    /// The blocks other than `sink`.
    text: String,
}

/// The flags of `pipeline run`.
#[derive(Clone, Default)]
pub struct Flags {
    pub until_caught_up: bool,
    pub is_standby: bool,
    /// The folder of the savepoint to start from.
    pub savepoint: Option<String>,
    pub rewinds: bool,
}

pub enum Exit {
    Crashed,
    Ended(Result<()>),
}

pub struct Instance {
    pub link: Link,
    run: Arc<Run>,
    task: JoinHandle<Exit>,
}

impl PipelineFile {
    pub fn random(random: &mut Rng) -> Self {
        let choices: [&[&str]; 6] = [
            &["topic"],
            &["tables"],
            &["topic", "tables"],
            &["tables", "topic"],
            &["topic", "audit"],
            &["tables", "audit", "topic"],
        ];
        let sinks = choices[random.usize(..choices.len())];
        let range_rows = random.u8(2..6);
        let parallelism = random.u8(1..=3);
        let text = format!(
            "source: {{type: database, tables: 'shop.\\.*', scan.incremental.snapshot.chunk.size: {range_rows}}}\n\
             pipeline: {{name: shop, parallelism: {parallelism}, local-time-zone: UTC, on-table-error: pause}}"
        );
        let most_queued_bytes = if random.bool() { 4 << 10 } else { 1 << 30 };
        let mut file = Self { sinks, intervals: Vec::new(), most_queued_bytes, text };
        file.draw_intervals(random);
        file
    }

    /// This may let another sink lead.
    pub fn draw_intervals(&mut self, random: &mut Rng) {
        let is_alone = self.sinks.len() == 1;
        let mut draw = |sink: &&str| match random.u8(..3) {
            0 if *sink == "tables" && !is_alone => 2000,
            1 if !is_alone => random.u32(300..=600),
            _ => random.u32(100..=250),
        };
        self.intervals = self.sinks.iter().map(&mut draw).collect();
    }

    pub fn has(&self, sink: &str) -> bool {
        self.sinks.contains(&sink)
    }

    fn read(&self, link: &Link, state_folder: &str) -> Pipeline {
        let block = |(sink, interval)| format!("{{type: {sink}, commit.interval: {interval}ms}}");
        let sinks: Vec<String> = self.sinks.iter().zip(&self.intervals).map(block).collect();
        let text = format!("{}\nsink: [{}]", self.text, sinks.join(", "));
        READING_LINK.set(Some(link.clone()));
        let loaded = config::read(&CONNECTORS, text, Path::new("shop.yaml"), &|_| None, Severity::Error);
        READING_LINK.set(None);
        assert!(!loaded.problems.iter().any(Problem::is_error), "{:?}", loaded.problems);
        let most_queued_bytes = self.most_queued_bytes;
        Pipeline {
            state: location(link, state_folder),
            most_queued_bytes,
            ..loaded.pipeline.expect("the file has no error")
        }
    }
}

impl Instance {
    pub fn start(link: Link, file: &PipelineFile, state_folder: &str, flags: &Flags) -> Self {
        let pipeline = file.read(&link, state_folder);
        let restore = flags.savepoint.as_ref().map(|folder| Restore {
            location: location(&link, folder),
            rewinds: flags.rewinds,
            may_drop_state: false,
            reload: Box::new(|_| Err(Error::new(Code::Unsupported, "no schedule has shards"))),
        });
        let run = Arc::new(Run {
            monitor: Arc::new(Monitor::new(&pipeline)),
            pipeline: Arc::new(pipeline),
            until_caught_up: flags.until_caught_up,
            is_standby: flags.is_standby,
            on_edit: OnEdit::Stop,
            restore,
            stop: CancellationToken::new(),
            report: Box::new(drop),
            has_new_secrets: Arc::new(|| false),
            reached: Reached::default(),
        });
        let task = tokio::task::spawn_local(run_until_crash(run.clone(), link.crash.clone()));
        Self { link, run, task }
    }

    /// Does what SIGTERM does.
    pub fn stop(&self) {
        self.run.stop.cancel();
    }

    /// Does what SIGKILL does.
    pub fn kill(&self) {
        self.link.crash.cancel();
    }

    pub fn has_restored_savepoint(&self) -> bool {
        self.run.reached.savepoint.load(Ordering::Relaxed)
    }

    /// Waits for the instance to end. The call is safe to cancel, and a panic of the instance goes on here.
    pub async fn exit(&mut self) -> Exit {
        (&mut self.task).await.unwrap_or_else(|failure| std::panic::resume_unwind(failure.into_panic()))
    }
}

async fn run_until_crash(run: Arc<Run>, crash: CancellationToken) -> Exit {
    match crash.run_until_cancelled(run.execute()).await {
        Some(outcome) if !crash.is_cancelled() => {
            // The end of a process also ends the tasks that it has left behind.
            crash.cancel();
            // A run that is being stopped pauses no table, and ends with that table's error.
            let is_rejection = outcome.as_ref().is_err_and(|error| error.code() == Code::BadValue);
            if is_rejection && run.stop.is_cancelled() { Exit::Crashed } else { Exit::Ended(outcome) }
        }
        _ => Exit::Crashed,
    }
}
