use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use indicatif::HumanCount;
use pipeline_api::{Error, Problem, Severity, lock};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::report::{self, PlainFormat, quoted};
use super::{Exit, Instance, block_on, display, dry_run, fail};
use pipeline_runtime::checkpoint;
use pipeline_plan::config::Pipeline;
use pipeline_runtime::engine::{OnEdit, Reached, Restore, Run};
use pipeline_storage::Location;
use pipeline_runtime::monitor::{Monitor, Status, http};

#[derive(clap::Args)]
pub struct Arguments {
    file: PathBuf,
    #[command(flatten)]
    instance: Instance,
    /// Exit once everything that was committed in the source before the start is committed in the sinks
    #[arg(long)]
    until_caught_up: bool,
    /// Connect, print the plan and some rows, and create or change nothing
    #[arg(long, conflicts_with_all = ["from_savepoint", "standby"])]
    dry_run: bool,
    /// Of a dry run's report
    #[arg(long, value_enum, default_value = "text", requires = "dry_run")]
    format: PlainFormat,
    /// What to do about edits of the file that concern delivered rows, or the state of windows and joins
    #[arg(long, value_enum, default_value = "stop")]
    on_edit: OnEdit,
    /// Continue from a savepoint: a folder, or s3://BUCKET/PREFIX
    #[arg(long, short = 's', value_name = "PATH")]
    from_savepoint: Option<String>,
    /// Go back to the savepoint even if the sinks are ahead: Iceberg tables are rolled back, and Kafka gets changes again
    #[arg(long, requires = "from_savepoint", conflicts_with = "standby")]
    rewind: bool,
    /// Drop the savepoint's state of windows and joins that the file lacks
    #[arg(long, short = 'n', requires = "from_savepoint")]
    allow_non_restored_state: bool,
    /// Wait while another instance runs, and take over when it is gone
    #[arg(long)]
    standby: bool,
    /// In place of `pipeline.http.listen`
    #[arg(long, value_name = "[ADDRESS:]PORT", value_parser = pipeline_plan::config::parse_address)]
    listen: Option<std::net::SocketAddr>,
    #[arg(long, value_enum, default_value = "text")]
    log_format: PlainFormat,
}

impl Arguments {
    fn restore(&self, pipeline: &Pipeline) -> Result<Option<Restore>, String> {
        let Some(path) = &self.from_savepoint else { return Ok(None) };
        if pipeline.source.is_stateless() {
            return Err("this pipeline reads files, and has no savepoints".to_owned());
        }
        let location =
            Location::parse(path, Path::new(""), &pipeline.s3).map_err(|fix| format!("`--from-savepoint`: {fix}"))?;
        let file = self.file.clone();
        let reload = Box::new(move |shard| {
            let pipeline = Instance { shard }.read(&file, Severity::Error).pipeline;
            pipeline.ok_or_else(|| Error::fatal(format!("{} has changed since the run began", file.display())))
        });
        Ok(Some(Restore { location, rewinds: self.rewind, may_drop_state: self.allow_non_restored_state, reload }))
    }

    /// The same command, without what has been done.
    fn resumption(&self, is_restored: bool) -> String {
        let savepoint = self.from_savepoint.as_ref().filter(|_| !is_restored);
        let flags = [
            (self.until_caught_up, "--until-caught-up".to_owned()),
            (self.standby, "--standby".to_owned()),
            (self.on_edit != OnEdit::Stop, format!("--on-edit {:?}", self.on_edit).to_lowercase()),
            (savepoint.is_some(), format!("--from-savepoint {}", quoted(savepoint.map_or("", String::as_str)))),
            (savepoint.is_some() && self.rewind, "--rewind".to_owned()),
            (savepoint.is_some() && self.allow_non_restored_state, "--allow-non-restored-state".to_owned()),
            (
                self.listen.is_some(),
                format!("--listen {}", self.listen.map(|address| address.to_string()).unwrap_or_default()),
            ),
            (self.log_format == PlainFormat::Json, "--log-format json".to_owned()),
        ];
        flags
            .into_iter()
            .filter(|(is_given, _)| *is_given)
            .fold("pipeline run FILE".to_owned(), |command, (_, flag)| format!("{command} {flag}"))
    }

    /// The cause, the last durable position, and the command that resumes.
    fn epitaph(&self, run: &Run, error: &Error) -> String {
        let pipeline = &run.pipeline;
        let mut lines = vec![error.to_string()];
        let left_behind = pipeline.source.left_behind().filter(|_| run.reached.source.load(Ordering::Relaxed));
        lines.extend(left_behind.map(|note| format!("note: {note}")));
        if !pipeline.source.is_stateless() {
            let oldest = || {
                checkpoint::stored(&pipeline.state)
                    .map(|stored| stored.into_iter().next().map(|oldest| (oldest.id, oldest.source.position)))
            };
            let known = run.monitor.status().checkpoint.map(|last| (last.id, last.position));
            lines.push(match known.map_or_else(oldest, |known| Ok(Some(known))) {
                Ok(Some((id, position))) if !position.is_null() => {
                    format!("last durable position: {position}, in checkpoint {id}")
                }
                Ok(_) => "last durable position: none in this state".to_owned(),
                Err(_) => "last durable position: unknown, since the state cannot be read".to_owned(),
            });
            lines.push(format!(
                "once the cause is fixed, resume with: {}",
                self.resumption(run.reached.savepoint.load(Ordering::Relaxed))
            ));
        }
        report::with_file(&self.file, &lines.join("\n"))
    }
}

pub fn execute(arguments: &Arguments) -> Exit {
    display::start_logging(&arguments.file, arguments.log_format);
    let Some((mut pipeline, document)) = arguments.instance.load(&arguments.file, Severity::Error, true) else {
        return Exit::Mistake;
    };
    pipeline.listen = arguments.listen.or(pipeline.listen);
    if arguments.dry_run {
        return block_on(dry_run::execute(
            &arguments.file,
            &document,
            &pipeline.into(),
            arguments.on_edit,
            arguments.format,
        ));
    }
    let restore = match arguments.restore(&pipeline) {
        Ok(restore) => restore,
        Err(cause) => return fail(&cause).max(Exit::Mistake),
    };
    let _scratch = match pipeline.source.is_stateless().then(tempfile::tempdir).transpose() {
        Ok(scratch) => scratch.inspect(|scratch| pipeline.state = Location::Local(scratch.path().to_owned())),
        Err(cause) => return fail(&format!("cannot create a temporary folder: {cause}")),
    };
    // The checks run again at every recovery, and each finding is shown once.
    let file = arguments.file.clone();
    let shown = Mutex::new(HashSet::new());
    let report = move |problems: Vec<Problem>| {
        for problem in document.review(problems) {
            if lock(&shown).insert(problem.message.clone()) {
                display::print_error(&report::render(&file, &problem));
            }
        }
    };
    let run = Run {
        monitor: Arc::new(Monitor::new(&pipeline)),
        pipeline: Arc::new(pipeline),
        until_caught_up: arguments.until_caught_up,
        is_standby: arguments.standby,
        on_edit: arguments.on_edit,
        restore,
        stop: CancellationToken::new(),
        report: Box::new(report),
        reached: Reached::default(),
    };
    block_on(supervise(arguments, &run))
}

async fn supervise(arguments: &Arguments, run: &Run) -> Exit {
    let (Ok(interrupt), Ok(terminate)) = (signal(SignalKind::interrupt()), signal(SignalKind::terminate())) else {
        return fail(&"cannot listen for signals");
    };
    tokio::spawn(stop_on_signal(interrupt, terminate, run.stop.clone()));
    if let Some(address) = run.pipeline.listen
        && let Err(error) = http::listen(address, run.monitor.clone()).await
    {
        return fail(&error);
    }
    let progress = tokio::spawn(display::show_progress(run.monitor.clone()));
    let started = Instant::now();
    let outcome = run.execute().await;
    progress.abort();
    let _ = progress.await;
    if let Err(error) = outcome {
        return fail(&arguments.epitaph(run, &error));
    }
    if !run.stop.is_cancelled()
        && !run.pipeline.accepts_held_back_tables()
        && let Some(cause) = run.monitor.status().incompleteness()
    {
        return fail(&cause);
    }
    let ending = if run.stop.is_cancelled() { "stopped" } else { "caught up" };
    let Status { changes, dead_letters, .. } = run.monitor.status();
    let failed = if dead_letters > 0 {
        format!(", and {} dead letters so far", HumanCount(dead_letters))
    } else {
        String::new()
    };
    tracing::info!("{ending}: {} changes in {:.1?}{failed}", HumanCount(changes), started.elapsed());
    Exit::Success
}

async fn stop_on_signal(mut interrupt: Signal, mut terminate: Signal, stop: CancellationToken) {
    loop {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        if stop.is_cancelled() {
            fail(&"stopped without a last checkpoint; the next run recovers");
            std::process::exit(Exit::Failure as i32);
        }
        tracing::info!("stopping after a last checkpoint; a second signal stops at once");
        stop.cancel();
    }
}
