//! Plays the operator of a pipeline, who keeps it running and interferes with it at random.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use pipeline_api::{Code, Error, lock};
use pipeline_runtime::checkpoint::{self, Checkpoint, Request, Savepoint};
use tokio::task::LocalSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::check;
use crate::connectors::location;
use crate::instance::{Exit, Flags, Instance, PipelineFile};
use crate::link::{LONGEST_DELAY_MILLIS, Link};
use crate::schedule::{Faults, Schedule};
use crate::workload::Workload;
use crate::world::{SharedWorld, TraceEntry, World};

/// A schedule that takes longer than this by the simulation's clock has hung.
const LONGEST_SCHEDULE: Duration = Duration::from_secs(3600);

pub struct Outcome {
    /// An error says which guarantee was broken.
    pub verdict: Result<(), String>,
    /// How many calls the instances have made.
    pub calls: u64,
    pub trace: Vec<TraceEntry>,
}

/// Runs one schedule to its end, and checks what the sinks then hold.
pub fn simulate(schedule: &Schedule) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    LocalSet::new().block_on(&runtime.expect("a runtime with no threads can be made"), async {
        let world = Arc::new(Mutex::new(World::new(schedule)));
        let verdict = timeout(LONGEST_SCHEDULE, play(&world)).await.unwrap_or(Err("the pipeline hangs".to_owned()));
        let mut world = lock(&world);
        Outcome { verdict, calls: world.calls, trace: std::mem::take(&mut world.trace) }
    })
}

async fn play(world: &SharedWorld) -> Result<(), String> {
    let mut workload = Workload::start(world);
    let mut operator = Operator::start(world);
    let rounds = lock(world).random.usize(2..=5);
    for _ in 0..rounds {
        let ((), outcome) = tokio::join!(biased; workload.write_burst(), operator.play_round());
        outcome?;
    }
    operator.catch_up().await?;

    let world = lock(world);
    for (sink, topic) in ["topic", "audit"].into_iter().zip(&world.topics) {
        if operator.file.has(sink) {
            check::topic(topic, &world.database)?;
        }
    }
    if operator.file.has("tables") {
        check::tables(&world.table_store, &world.database)?;
    }
    Ok(())
}

struct Operator {
    world: SharedWorld,
    link: Link,
    file: PipelineFile,
    state_folder: String,
    /// The instance that is meant to run. Those that it has replaced may still be running too.
    instance: Instance,
    instances_started: usize,
    /// The folder of the latest savepoint.
    savepoint: Option<String>,
}

impl Operator {
    fn start(world: &SharedWorld) -> Self {
        let file = PipelineFile::random(&mut lock(world).random);
        let state_folder = "state".to_owned();
        let instance = Instance::start(Link::new(world, 1), &file, &state_folder, &Flags::default());
        let link = Link::new(world, 0);
        Self { world: world.clone(), link, file, state_folder, instance, instances_started: 1, savepoint: None }
    }

    fn record(&self, action: &'static str) {
        lock(&self.world).record(0, action, "");
    }

    /// Starts another instance, and leaves the previous one to itself.
    fn start_instance(&mut self, flags: &Flags) {
        self.instances_started += 1;
        let link = Link::new(&self.world, self.instances_started);
        self.instance = Instance::start(link, &self.file, &self.state_folder, flags);
    }

    async fn play_round(&mut self) -> Result<(), String> {
        let rejects_rows = lock(&self.world).one_in(6);
        if rejects_rows {
            self.record("let the sinks reject a table's rows");
        }
        lock(&self.world).rejects_rows = rejects_rows;

        let has_outage = lock(&self.world).one_in(6);
        if has_outage {
            self.record("take some sinks down");
        }
        if lock(&self.world).one_in(5) {
            self.record("edit the intervals");
            self.file.draw_intervals(&mut lock(&self.world).random);
        }

        lock(&self.world).has_outage = has_outage;
        let duration = lock(&self.world).random_delay(50..1500);
        self.supervise(duration).await?;
        lock(&self.world).has_outage = false;

        let action = lock(&self.world).random.u8(..12);
        match action {
            0 => {
                self.record("kill");
                self.instance.kill();
            }
            1 => {
                self.record("stop");
                self.instance.stop();
            }
            2..=3 => {
                self.record("start a second instance");
                self.start_instance(&Flags::default());
            }
            4 => self.fail_over().await?,
            5..=6 => self.request_resnapshot(),
            _ if self.savepoint.is_none() => self.take_savepoint(),
            7..=9 => self.restore_into_new_state().await?,
            _ => self.rewind().await?,
        }
        Ok(())
    }

    /// Restarts the instance whenever it ends, as Kubernetes would.
    async fn supervise(&mut self, duration: Duration) -> Result<(), String> {
        let until = Instant::now() + duration;
        while let Ok(exit) = timeout_at(until, self.instance.exit()).await {
            check_exit(exit).map_err(unexpected)?;
            self.start_instance(&Flags::default());
        }
        Ok(())
    }

    /// Cuts the instance off from its state, and lets a standby find that out.
    async fn fail_over(&mut self) -> Result<(), String> {
        self.record("cut off the owner, and start a standby");
        self.instance.link.cut_off_bucket();
        let cut_off = self.instance.link.clone();
        self.start_instance(&Flags { is_standby: true, ..Flags::default() });
        self.supervise(Duration::from_secs(11)).await?;
        cut_off.crash.cancel();
        Ok(())
    }

    fn request_resnapshot(&self) {
        self.record("request a re-snapshot");
        let state = location(&self.link, &self.state_folder);
        let newest = checkpoint::newest(&state).expect("the operator meets no faults");
        if newest.as_ref().is_some_and(Checkpoint::has_run) {
            let first_table = lock(&self.world).database.tables()["t0"].definition.table_id();
            let request = Request { tables: [first_table].into(), skip_log: false, ..Request::default() };
            request.leave(&state).expect("the operator meets no faults");
        }
    }

    fn newest_checkpoint(&self) -> Option<Checkpoint> {
        checkpoint::newest(&location(&self.link, &self.state_folder)).expect("the operator meets no faults")
    }

    fn has_paused_table(&self) -> bool {
        self.newest_checkpoint().is_some_and(|newest| !newest.plan.paused().is_empty())
    }

    fn has_sink_ahead(&self) -> bool {
        self.newest_checkpoint().is_some_and(|newest| !newest.ahead.is_empty())
    }

    /// Takes a savepoint of the running pipeline, as `savepoint --keep-log` does.
    fn take_savepoint(&mut self) {
        let state = location(&self.link, &self.state_folder);
        let stored = checkpoint::stored(&state).expect("the operator meets no faults");
        if !stored.first().is_some_and(Checkpoint::has_run) {
            return;
        }

        self.record("take a savepoint");
        let folder = format!("savepoint-{}", self.instances_started);
        {
            let database = &mut lock(&self.world).database;
            database.kept_from = Some(database.confirmed);
        }
        Savepoint::take(&state, &location(&self.link, &folder), None).expect("the operator meets no faults");
        self.savepoint = Some(folder);
    }

    /// Starts from the savepoint as if the state were lost. If that is refused, the operator follows the error's advice
    /// and goes back to the state itself.
    async fn restore_into_new_state(&mut self) -> Result<(), String> {
        self.record("restore the savepoint");
        self.end_all_instances().await;
        let old_state = std::mem::replace(&mut self.state_folder, format!("state-{}", self.instances_started));
        let flags = Flags { savepoint: self.savepoint.take(), ..Flags::default() };
        match self.run_until_restored(&flags).await {
            Ok(()) if self.has_sink_ahead() => self.record("the savepoint is restored with a sink ahead"),
            Ok(()) => self.record("the savepoint is restored"),
            Err(error) if error.code() == Code::StateMismatch && error.message().contains("the sinks are ahead") => {
                self.record("the savepoint is refused");
                self.state_folder = old_state;
                self.start_instance(&Flags::default());
            }
            Err(error) => return Err(unexpected(error)),
        }
        lock(&self.world).database.kept_from = None;
        Ok(())
    }

    async fn rewind(&mut self) -> Result<(), String> {
        self.record("rewind to the savepoint");
        self.end_all_instances().await;
        let flags = Flags { savepoint: self.savepoint.take(), rewinds: true, ..Flags::default() };
        self.run_until_restored(&flags).await.map_err(unexpected)?;

        // The source goes back as a replication slot does, which is made again from the kept one.
        let database = &mut lock(&self.world).database;
        database.confirmed = database.kept_from.take().expect("a savepoint keeps the log");
        Ok(())
    }

    /// Repeats the command until an instance has put the savepoint into the state.
    async fn run_until_restored(&mut self, flags: &Flags) -> Result<(), Error> {
        self.start_instance(flags);
        while !self.instance.has_restored_savepoint() {
            if let Ok(exit) = timeout(Duration::from_millis(10), self.instance.exit()).await {
                check_exit(exit)?;
                self.start_instance(flags);
            }
        }
        Ok(())
    }

    /// Kills the instance, and waits until the replaced ones have noticed and no request is on its way.
    async fn end_all_instances(&mut self) {
        self.instance.kill();
        sleep(2 * Duration::from_millis(LONGEST_DELAY_MILLIS)).await;
    }

    /// Ends the faults, and runs the pipeline until it has delivered everything.
    async fn catch_up(&mut self) -> Result<(), String> {
        self.record("catch up");
        if lock(&self.world).faults == Faults::Random {
            lock(&self.world).faults = Faults::None;
        }
        lock(&self.world).rejects_rows = false;
        self.instance.stop();
        check_exit(self.instance.exit().await).map_err(unexpected)?;
        loop {
            self.start_instance(&Flags { until_caught_up: true, ..Flags::default() });
            match self.instance.exit().await {
                // The next start delivers the changes that have waited.
                Exit::Ended(Ok(())) if self.has_paused_table() => self.record("a table is paused"),
                Exit::Ended(Ok(())) => break,
                exit => check_exit(exit).map_err(unexpected)?,
            }
        }
        self.end_all_instances().await;
        Ok(())
    }
}

/// An instance may crash, stop or be fenced. Any other end would need a person.
fn check_exit(exit: Exit) -> Result<(), Error> {
    match exit {
        Exit::Ended(Err(error)) if error.code() != Code::Fenced => Err(error),
        Exit::Crashed | Exit::Ended(_) => Ok(()),
    }
}

fn unexpected(error: Error) -> String {
    format!("the pipeline has stopped with error {}: {error}", error.code())
}
