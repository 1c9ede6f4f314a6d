//! Gives one connection of a follower's sink the events of its queue, and commits them.
//!
//! **Invariant.** A commit ends at a boundary. It runs once a checkpoint has it as pending, and the next one is prepared
//! only after it has ended. Writing goes on meanwhile.
//!
//! **Crashes.** A start with new tables is repeated, from the frame that asks for it. After a restart, which no frame asks
//! for, the sink's state is stored by the same checkpoint as the plan that has those tables.

use std::collections::HashSet;
use std::time::Duration;

use futures::future::BoxFuture;
use pipeline_api::journal::Extent;
use pipeline_api::{Marker, MarkerBasis, Prepared, Result, Sink, SinkTable, Step, TableId, fault, lock};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::{Failure, Restart, Worker};
use crate::checkpoint::{Boundary, Purpose, QueueContents, Stand};
use crate::engine::{Backoff, Cadence, refused_renames};
use crate::follower::frame::{Frame, FrameReader};
use crate::follower::standing::Follower;
use crate::follower::tables::Tables;

/// How long the worker rests while its sink has a backlog to work on.
const BACKLOG_TICK: Duration = Duration::from_millis(10);

/// A commit that is ready to run.
struct Commit {
    stand: Stand,
    run: BoxFuture<'static, Result<()>>,
    has_changes: bool,
    /// The sink stores its marker even if nothing was written.
    is_marked: bool,
}

struct Delivery<'a> {
    worker: &'a mut Worker,
    sink: Box<dyn Sink>,
    commits: mpsc::UnboundedSender<Commit>,
    reader: FrameReader,
    /// The boundary at the reader's place, once the frames before it have been written.
    boundary: Boundary,
    /// The file with the tables at the reader's place.
    tables_file: Option<Extent>,
    /// The place and the boundary of the last commit that was prepared.
    prepared: (u64, Boundary),
    /// The tables that have had events since then.
    written: HashSet<TableId>,
    cadence: Cadence,
}

impl Worker {
    pub(super) async fn deliver(&mut self, sink: Box<dyn Sink>) -> Result<(), Failure> {
        let follower = self.follower.clone();
        let Stand { place, boundary, tables, .. } = follower.standing.borrow().queue.settled.clone();
        self.tables = Tables::of(&self.read_tables(tables.as_ref())?);
        let (commits, prepared) = mpsc::unbounded_channel();
        let failure = sink.watch();
        let delivery = Delivery {
            reader: FrameReader::new(self.around.ledger.store.sink_folder().map_err(Failure::OfSession)?, place),
            prepared: (place, boundary.clone()),
            boundary,
            tables_file: tables,
            written: HashSet::new(),
            cadence: Cadence::new(
                self.block().interval,
                self.block().config.properties().longest_wait(),
                Instant::now(),
            ),
            commits,
            sink,
            worker: self,
        };
        tokio::select! {
            biased;
            error = failure => Err(error.into()),
            Err(error) = run_commits(&follower, prepared) => Err(error.into()),
            delivered = delivery.run() => delivered,
        }
    }
}

async fn run_commits(follower: &Follower, mut commits: mpsc::UnboundedReceiver<Commit>) -> Result<()> {
    while let Some(Commit { stand, run, has_changes, is_marked }) = commits.recv().await {
        follower.wait_until(|standing| !standing.awaits_checkpoint).await;
        fault::point("follower-stored");
        run.await?;
        fault::point("follower-committed");
        follower.monitor.figures().follower_committed(&follower.key, has_changes);
        follower.settle(stand, is_marked);
    }
    Ok(())
}

impl Delivery<'_> {
    async fn run(mut self) -> Result<(), Failure> {
        let mut standing = self.worker.follower.standing.subscribe();
        while let Ok(order) = self.worker.orders.try_recv() {
            self.worker.take(order);
        }
        // A crash may have cut a start with new tables short, after which the sink cannot take the former ones any more.
        let contents = standing.borrow().queue.contents.clone();
        let mut ahead = self.reader.fork();
        match ahead.next(&contents, &self.worker.tables).map_err(Failure::OfSession)? {
            Some(Frame::Tables(_)) => {}
            None if self.worker.restart.is_some() => self.restart().await?,
            _ => self.start(self.worker.tables.iter().cloned().collect()).await?,
        }
        loop {
            let (contents, is_draining, is_committing) = {
                let standing = standing.borrow_and_update();
                (standing.queue.contents.clone(), standing.is_draining, standing.queue.pending.is_some())
            };
            let is_barrier = self.write_to_boundary(&contents).await?;
            let has_backlogs = self.tend_backlogs().await?;
            let is_level = self.reader.place == contents.end;
            if is_level {
                self.boundary = contents.head;
            }

            // A sink whose commits are slower than its interval catches up only if each takes all that has come meanwhile.
            let step = self.step();
            let due = self.cadence.due(&Step { copying: step.copying || !is_level, ..step }).filter(|_| !is_committing);
            if is_barrier || due.is_some_and(|due| due <= Instant::now()) || self.is_urgent(is_level, is_draining) {
                self.commit().await?;
            } else if !is_level {
                continue;
            } else if self.worker.restart.is_some() {
                self.restart().await?;
            } else {
                let wakeup = if has_backlogs { Some(Instant::now() + BACKLOG_TICK) } else { due };
                tokio::select! {
                    biased;
                    order = self.worker.orders.recv() => match order {
                        Some(order) => self.worker.take(order),
                        None => break,
                    },
                    _ = standing.changed() => {}
                    () = tokio::time::sleep_until(wakeup.unwrap_or_else(Instant::now)), if wakeup.is_some() => {}
                }
            }
        }
        self.sink.finish().await;
        Ok(())
    }

    /// Gives the sink its tables, and stores what that has made of its state.
    async fn start(&mut self, mut tables: Vec<SinkTable>) -> Result<(), Failure> {
        let Worker { follower, given_up, around, .. } = &*self.worker;
        tables.retain(|table| !given_up.contains(&table.schema.id));
        follower.wait_until(|standing| standing.queue.pending.is_none()).await;
        self.sink.start(&tables, around.lineage).await?;
        around.ledger.store.distrust_copies();
        let commit = self.prepare(false).await?;
        self.store_and_run(commit).await
    }

    /// Gives the sink its new tables. The queue is empty, and the engine waits.
    /// The order stays until it is carried out, since an error of the last commit may cancel this at any point.
    async fn restart(&mut self) -> Result<(), Failure> {
        let follower = self.worker.follower.clone();
        let Some(Restart { tables, file, .. }) = &self.worker.restart else { return Ok(()) };
        let tables = tables.clone();
        self.tables_file = Some(file.clone());
        let outcome = async {
            follower.wait_until(|standing| standing.queue.pending.is_none()).await;
            self.sink.start(&tables, self.worker.around.lineage).await?;
            self.prepare(false).await
        };
        // The source and the plan have moved on in memory only, and a new session repeats that with the start.
        let commit = outcome.await.map_err(Failure::OfSession)?;
        let Some(restart) = self.worker.restart.take() else { return Ok(()) };
        self.worker.around.ledger.store.distrust_copies();

        follower.standing.send_modify(|standing| {
            // Nothing has been written, so the new state holds whether or not its marker is committed.
            let Stand { marker, boundary, rejected, .. } = standing.queue.settled.clone();
            standing.queue.settled =
                Stand { marker, boundary, rejected, spent_files: Vec::new(), ..commit.stand.clone() };
            standing.queue.pending = Some(commit.stand.clone());
            standing.awaits_checkpoint = true;
            standing.is_started = true;
        });
        let _ = self.commits.send(commit);
        self.worker.tables = Tables::of(&tables);
        self.worker.given_up.clear();
        self.worker.is_first_order = false;
        let _ = restart.reply.send(refused_renames(&*self.sink, &restart.tables));
        Ok(())
    }

    /// Writes the events up to the next boundary, and returns whether that is a barrier.
    async fn write_to_boundary(&mut self, contents: &QueueContents) -> Result<bool, Failure> {
        let meter = self.worker.follower.monitor.meter(&self.worker.follower.key);
        while let Some(frame) = self.reader.next(contents, &self.worker.tables).map_err(Failure::OfSession)? {
            match frame {
                Frame::Event { event, .. } if self.worker.given_up.contains(&event.schema().id) => {}
                Frame::Event { event, origin } => {
                    self.cadence.written(Instant::now());
                    self.written.insert(event.schema().id.clone());
                    let _working = meter.start();
                    self.sink.write(&event, &origin).await?;
                    self.show_backlogs();
                    // A sink may never wait, and the commit that runs beside it needs its turns.
                    tokio::task::yield_now().await;
                }
                Frame::Align => self.sink.align().await?,
                Frame::Tables(file) => {
                    let tables = self.worker.read_tables(Some(&file))?;
                    self.worker.tables = Tables::of(&tables);
                    self.tables_file = Some(file);
                    self.start(tables).await?;
                }
                Frame::Boundary(boundary) => {
                    self.boundary = boundary;
                    return Ok(self.boundary.purpose == Purpose::Barrier);
                }
            }
        }
        Ok(false)
    }

    fn show_backlogs(&self) {
        lock(&self.worker.progress).backlogs = self.sink.backlogs();
    }

    /// Lets the sink work on its backlogs, and returns whether it has any.
    async fn tend_backlogs(&mut self) -> Result<bool> {
        let backlogs = self.sink.backlogs();
        self.cadence.is_awaited = backlogs.iter().any(|backlog| backlog.needs_checkpoint);
        if !backlogs.is_empty() {
            self.sink.work().await?;
            self.show_backlogs();
            self.cadence.written(Instant::now());
        }
        Ok(!backlogs.is_empty())
    }

    fn step(&self) -> Step {
        let Boundary { offset, is_behind, splits_transaction, .. } = self.boundary;
        Step { offset, copying: is_behind, inside_transaction: splits_transaction, ..Step::default() }
    }

    /// Whether something waits for a commit, before the sink's interval is over.
    fn is_urgent(&self, is_level: bool, is_draining: bool) -> bool {
        let (place, boundary) = &self.prepared;
        if self.reader.place == *place {
            return self.boundary.adds_to(boundary) && (is_draining || self.boundary.purpose == Purpose::Position);
        }
        // The queue keeps its events until they are committed, and must not fill up for that alone.
        let is_large = self.reader.place - place >= self.worker.around.pipeline.most_queued_bytes / 2;
        (is_large && !self.boundary.splits_transaction) || (is_level && (is_draining || self.worker.restart.is_some()))
    }

    async fn commit(&mut self) -> Result<(), Failure> {
        self.worker.follower.wait_until(|standing| standing.queue.pending.is_none()).await;
        if self.worker.follower.standing.borrow().marked.is_some() {
            self.worker.backoff = Backoff::default();
        }
        let started = Instant::now();
        self.cadence.taken(&self.step(), started);
        let commit = self.prepare(true).await?;
        self.cadence.last_cost = started.elapsed();
        self.store_and_run(commit).await
    }

    async fn prepare(&mut self, is_marked: bool) -> Result<Commit> {
        let tables = std::mem::take(&mut self.written).len();
        let around = &self.worker.around;
        let boundary = self.boundary.clone();
        let offset = Some(boundary.offset);
        let marker = Marker {
            version: Marker::VERSION,
            pipeline: around.pipeline.name.clone(),
            lineage: around.lineage,
            checkpoint: around.ledger.store.next_id(),
            position: boundary.position.clone(),
            basis: boundary.digest.clone().map(|plan| MarkerBasis { plan, tables, offset }),
        };
        let meter = self.worker.follower.monitor.meter(&self.worker.follower.key);
        let _working = meter.start();
        self.sink.reach(boundary.commit_point());
        let Prepared { state, sections, is_settled, files, rejected, commit } =
            self.sink.prepare(&marker, is_marked && tables == 0).await?;
        fault::point("follower-prepared");
        self.show_backlogs();

        self.prepared = (self.reader.place, boundary.clone());
        let stand = Stand {
            place: self.reader.place,
            boundary,
            tables: self.tables_file.clone(),
            marker: Some(marker.checkpoint),
            state,
            sections,
            files: files.needed,
            spent_files: files.spent,
            has_backlogs: !is_settled,
            rejected,
        };
        Ok(Commit { stand, run: commit, has_changes: tables > 0, is_marked })
    }

    async fn store_and_run(&mut self, commit: Commit) -> Result<(), Failure> {
        let follower = &self.worker.follower;
        let amendment = self.worker.around.ledger.amend(|checkpoint| {
            follower.standing.send_modify(|standing| {
                standing.queue.pending = Some(commit.stand.clone());
                standing.is_started = true;
            });
            follower.add_to(checkpoint)
        });
        amendment.await.map_err(Failure::OfSession)?;
        let _ = self.commits.send(commit);
        Ok(())
    }
}
