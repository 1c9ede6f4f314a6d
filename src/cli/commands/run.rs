//! `pipeline run`: starts the engine, and sees to signals, progress and the last words of a run.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use pipeline_api::{Code, Error, Problem, Severity, counted, lock};
use pipeline_plan::config::{Document, Pipeline};
use pipeline_runtime::checkpoint;
use pipeline_runtime::engine::{NewSecrets, Reached, Run};
use pipeline_runtime::monitor::{Monitor, Phase, http};
use pipeline_runtime::recovery::{OnEdit, Reporter, Restore};
use pipeline_storage::Location;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::dry_run;
use crate::cli::exit::{Exit, block_on, fail, fail_check, invalid};
use crate::cli::instance::{Instance, Shown};
use crate::cli::output::report::{self, PlainFormat};
use crate::cli::output::{logging, progress};
use crate::cli::secret_files::SecretFiles;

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
        if pipeline.source.properties().is_stateless() {
            return Err("this pipeline reads files, and has no savepoints".to_owned());
        }
        let location =
            Location::parse(path, Path::new(""), &pipeline.s3).map_err(|fix| format!("`--from-savepoint`: {fix}"))?;

        let file = self.file.clone();
        let reload = Box::new(move |shard| {
            let changed =
                || Error::new(Code::InvalidFile, format!("{} has changed since the run began", file.display()));
            Instance { shard }.read(&file, Severity::Error).pipeline.ok_or_else(changed)
        });
        Ok(Some(Restore { location, rewinds: self.rewind, may_drop_state: self.allow_non_restored_state, reload }))
    }

    /// The same command, without what the run has done already.
    fn resume_command(&self, reached: &Reached) -> String {
        let mut command = "pipeline run FILE".to_owned();
        if self.until_caught_up {
            command += " --until-caught-up";
        }
        if self.standby {
            command += " --standby";
        }
        match self.on_edit {
            OnEdit::Stop => {}
            OnEdit::Copy => command += " --on-edit copy",
            OnEdit::Continue => command += " --on-edit continue",
        }
        if let Some(savepoint) = &self.from_savepoint
            && !reached.savepoint.load(Ordering::Relaxed)
        {
            command += &format!(" --from-savepoint {}", report::quoted(savepoint));
            if self.rewind {
                command += " --rewind";
            }
            if self.allow_non_restored_state {
                command += " --allow-non-restored-state";
            }
        }
        if let Some(address) = self.listen {
            command += &format!(" --listen {address}");
        }
        if self.log_format == PlainFormat::Json {
            command += " --log-format json";
        }
        command
    }

    /// The cause, the last durable position, and the command that resumes.
    fn describe_failure(&self, run: &Run, error: &Error) -> Error {
        let source = &run.pipeline.source;
        let mut lines = vec![error.to_string()];
        if let Some(retention) = source.as_log_retention()
            && run.reached.source.load(Ordering::Relaxed)
        {
            lines.push(format!("note: {}", retention.left_behind()));
        }
        if !source.properties().is_stateless() {
            lines.push(format!("last durable position: {}", last_durable_position(run)));
            lines.push(format!("once the cause is fixed, resume with: {}", self.resume_command(&run.reached)));
        }
        Error::new(error.code(), report::with_file(&self.file, &lines.join("\n")))
    }
}

fn last_durable_position(run: &Run) -> String {
    let describe = |id: u64, position: &serde_json::Value| {
        (!position.is_null())
            .then(|| format!("{}, in checkpoint {id}", run.pipeline.source.describe_position(position)))
    };
    let position = match run.monitor.status().checkpoint {
        Some(last) => describe(last.id, &last.position),
        None => match checkpoint::stored(&run.pipeline.state) {
            Ok(stored) => stored.first().and_then(|oldest| describe(oldest.id, &oldest.source.position)),
            Err(_) => return "unknown, since the state cannot be read".to_owned(),
        },
    };
    position.unwrap_or("none in this state".to_owned())
}

pub fn execute(arguments: &Arguments) -> Exit {
    let file = &arguments.file;
    logging::start(file, arguments.log_format);
    let Some((mut pipeline, document)) = arguments.instance.load(file, Severity::Error, Shown::AllProblems) else {
        return Exit::Invalid;
    };
    pipeline.listen = arguments.listen.or(pipeline.listen);
    if arguments.dry_run {
        return block_on(dry_run::execute(file, &document, Arc::new(pipeline), arguments.on_edit, arguments.format));
    }

    let restore = match arguments.restore(&pipeline) {
        Ok(restore) => restore,
        Err(cause) => return invalid(cause),
    };
    // A pipeline that keeps no state has its checkpoints in a folder that goes with the run.
    let scratch = match pipeline.source.properties().is_stateless().then(tempfile::tempdir).transpose() {
        Ok(scratch) => scratch,
        Err(cause) => return fail(&Error::io("create a folder in", &std::env::temp_dir(), cause)),
    };
    if let Some(scratch) = &scratch {
        pipeline.state = Location::Local(scratch.path().to_owned());
    }

    let text = document.text.clone();
    let secrets = SecretFiles::read(file, &text);
    let run = Run {
        has_new_secrets: watch(&secrets),
        monitor: Arc::new(Monitor::new(&pipeline)),
        pipeline: Arc::new(pipeline),
        until_caught_up: arguments.until_caught_up,
        is_standby: arguments.standby,
        on_edit: arguments.on_edit,
        restore,
        stop: CancellationToken::new(),
        report: reporter(file.clone(), document),
        reached: Reached::default(),
    };
    block_on(supervise(arguments, run, &text, secrets))
}

fn watch(secrets: &SecretFiles) -> NewSecrets {
    let secrets = secrets.clone();
    Arc::new(move || secrets.have_changed())
}

/// Executes the run, and again whenever it fails and has new secrets. The file keeps the `text` that it had at the start.
async fn execute_with_current_secrets(
    arguments: &Arguments,
    run: &mut Run,
    text: &str,
    mut secrets: SecretFiles,
) -> Result<(), Error> {
    loop {
        let Err(error) = run.execute().await else { return Ok(()) };
        let is_refused = error.code() == Code::LoginRefused;
        // A login that has never worked is a mistake, and no rotation.
        let may_be_rotated = is_refused && run.reached.source.load(Ordering::Relaxed);
        if may_be_rotated {
            tracing::warn!("{}", error.report());
        }
        let has_new_secrets = secrets.have_changed() || (may_be_rotated && secrets.await_change(&run.stop).await);
        if !has_new_secrets || !(is_refused || error.is_transient()) {
            return Err(error);
        }

        secrets = SecretFiles::read(&arguments.file, text);
        let Some(mut pipeline) = arguments.instance.expand_again(&arguments.file, text) else { return Err(error) };
        tracing::info!("a file that holds a secret has changed, so the run goes on with its new text");
        if pipeline.source.properties().is_stateless() {
            pipeline.state = run.pipeline.state.clone();
        }
        if run.reached.savepoint.load(Ordering::Relaxed) {
            run.restore = None;
        }
        // An edit that is found from now on may be that of an instance which has run in between.
        if run.reached.source.load(Ordering::Relaxed) {
            run.on_edit = OnEdit::Stop;
        }
        pipeline.listen = run.pipeline.listen;
        run.pipeline = Arc::new(pipeline);
        run.has_new_secrets = watch(&secrets);
        run.monitor.figures().status.phase = Phase::Connecting;
    }
}

/// The checks run again at every recovery, so this shows each finding only the first time.
fn reporter(file: PathBuf, document: Document) -> Box<Reporter> {
    let shown = Mutex::new(HashSet::new());
    Box::new(move |problems: Vec<Problem>| {
        for problem in document.review(problems) {
            if lock(&shown).insert(problem.message.clone()) {
                logging::print_problem(&file, &problem);
            }
        }
    })
}

async fn supervise(arguments: &Arguments, mut run: Run, text: &str, secrets: SecretFiles) -> Exit {
    let (Ok(interrupt), Ok(terminate)) = (signal(SignalKind::interrupt()), signal(SignalKind::terminate())) else {
        return fail(&Error::new(Code::Io, "cannot listen for signals"));
    };
    tokio::spawn(stop_on_signal(interrupt, terminate, run.stop.clone()));
    if let Some(address) = run.pipeline.listen
        && let Err(error) = http::listen(address, run.monitor.clone()).await
    {
        return fail(&error);
    }

    let progress = tokio::spawn(progress::show(run.monitor.clone()));
    let started = Instant::now();
    let outcome = execute_with_current_secrets(arguments, &mut run, text, secrets).await;
    progress.abort();
    let _ = progress.await;

    match outcome {
        Ok(()) => conclude(&run, started),
        Err(error) => fail(&arguments.describe_failure(&run, &error)),
    }
}

/// Ends a run that has met no error. One that was to catch up still fails if a table is held back or paused.
fn conclude(run: &Run, started: Instant) -> Exit {
    let status = run.monitor.status();
    let is_stopped = run.stop.is_cancelled();
    if !is_stopped && let Some(cause) = status.incompleteness(&run.pipeline) {
        return fail_check(cause);
    }

    let ending = if is_stopped { "stopped" } else { "caught up" };
    let mut line = format!("{ending}: {} in {:.1?}", counted(status.changes, "change"), started.elapsed());
    if status.dead_letters > 0 {
        line += &format!(", and {} so far", counted(status.dead_letters, "dead letter"));
    }
    tracing::info!("{line}");
    Exit::Success
}

async fn stop_on_signal(mut interrupt: Signal, mut terminate: Signal, stop: CancellationToken) {
    loop {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        if stop.is_cancelled() {
            let exit =
                fail(&Error::new(Code::InvalidRequest, "stopped without a last checkpoint; the next run recovers"));
            std::process::exit(exit as i32);
        }
        tracing::info!("stopping after a last checkpoint; a second signal stops at once");
        stop.cancel();
    }
}
