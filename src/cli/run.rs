use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use indicatif::HumanCount;
use pipeline_api::{Problem, Severity};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{Exit, block_on, display, fail, load, report};
use crate::engine::{Run, Status};

#[derive(clap::Args)]
pub struct Arguments {
    file: PathBuf,
    /// Exit once everything that was committed in the source before the start is committed in the sinks
    #[arg(long)]
    until_caught_up: bool,
}

pub fn execute(arguments: &Arguments) -> Exit {
    let Some(pipeline) = load(&arguments.file, Severity::Error) else { return Exit::Mistake };
    display::start_logging(&arguments.file);
    // The checks run again at every recovery, and each finding is shown once.
    let (file, shown) = (arguments.file.clone(), Mutex::new(HashSet::new()));
    let report = move |problem: &Problem| {
        if shown.lock().unwrap_or_else(PoisonError::into_inner).insert(problem.message.clone()) {
            display::print_error(&report::render(&file, problem));
        }
    };
    let run = Run {
        pipeline: Arc::new(pipeline),
        until_caught_up: arguments.until_caught_up,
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
        tracing::info!("{ending}: {} changes in {:.1?}", HumanCount(run.status.borrow().changes), started.elapsed());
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
