use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use indicatif::HumanCount;
use pipeline_api::{Problem, Severity};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::report::{self, PlainFormat};
use super::{Exit, block_on, display, dry_run, fail, load};
use crate::engine::{OnEdit, Run, Status};

#[derive(clap::Args)]
pub struct Arguments {
    file: PathBuf,
    /// Exit once everything that was committed in the source before the start is committed in the sinks
    #[arg(long)]
    until_caught_up: bool,
    /// Connect, print the plan and some rows, and create or change nothing
    #[arg(long)]
    dry_run: bool,
    /// Of a dry run's report
    #[arg(long, value_enum, default_value = "text", requires = "dry_run")]
    format: PlainFormat,
    /// What to do about edits of the file that concern delivered rows, or the state of windows and joins
    #[arg(long, value_enum, default_value = "stop")]
    on_edit: OnEdit,
}

pub fn execute(arguments: &Arguments) -> Exit {
    let Some((mut pipeline, document)) = load(&arguments.file, Severity::Error) else { return Exit::Mistake };
    display::start_logging(&arguments.file);
    if arguments.dry_run {
        return block_on(dry_run::execute(
            &arguments.file,
            &document,
            &pipeline.into(),
            arguments.on_edit,
            arguments.format,
        ));
    }
    let _scratch = match pipeline.source.is_stateless().then(tempfile::tempdir).transpose() {
        Ok(scratch) => scratch.inspect(|scratch| pipeline.state_dir = scratch.path().to_owned()),
        Err(cause) => return fail(&format!("cannot create a temporary folder: {cause}")),
    };
    // The checks run again at every recovery, and each finding is shown once.
    let (file, shown) = (arguments.file.clone(), Mutex::new(HashSet::new()));
    let report = move |problems: Vec<Problem>| {
        for problem in document.review(problems) {
            if shown.lock().unwrap_or_else(PoisonError::into_inner).insert(problem.message.clone()) {
                display::print_error(&report::render(&file, &problem));
            }
        }
    };
    let run = Run {
        pipeline: Arc::new(pipeline),
        until_caught_up: arguments.until_caught_up,
        on_edit: arguments.on_edit,
        stop: CancellationToken::new(),
        status: watch::Sender::new(Status::default()),
        report: Box::new(report),
    };
    block_on(async {
        let (Ok(interrupt), Ok(terminate)) = (signal(SignalKind::interrupt()), signal(SignalKind::terminate())) else {
            return fail(&"cannot listen for signals");
        };
        tokio::spawn(stop_on_signal(interrupt, terminate, run.stop.clone()));
        let (progress, started) = (tokio::spawn(display::show_progress(run.status.subscribe())), Instant::now());
        let outcome = run.execute().await;
        progress.abort();
        let _ = progress.await;
        if let Err(error) = outcome {
            return fail(&report::with_file(&arguments.file, &error.to_string()));
        }
        let ending = if run.stop.is_cancelled() { "stopped" } else { "caught up" };
        let Status { changes, dead_letters, .. } = *run.status.borrow();
        let failed =
            if dead_letters > 0 { format!(", and {} dead letters", HumanCount(dead_letters)) } else { String::new() };
        tracing::info!("{ending}: {} changes in {:.1?}{failed}", HumanCount(changes), started.elapsed());
        Exit::Success
    })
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
