//! An instance's way to the servers, and the faults that strike on it.
//!
//! **Invariant.** An instance affects the world only through its link.
//!
//! **Crashes.** A crash therefore only has to cut the link. What the instance does until its tasks are dropped has no
//! effect, except for a request that is on its way already.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, MutexGuard};

use pipeline_api::{Code, Error, Result, lock};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::schedule::{CrashPoint, Faults};
use crate::world::{SharedWorld, World};

/// A late request reaches its server within this time.
pub const LONGEST_DELAY_MILLIS: u64 = 3000;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    CrashBefore,
    CrashAfter,
    /// The call fails, and has no effect.
    Refusal,
    /// The call has its effect, and then fails.
    LostReply,
}

#[derive(Clone)]
pub struct Link {
    world: SharedWorld,
    /// The number of the instance. The operator has the number zero, and meets no faults.
    instance: usize,
    /// This is cancelled once the instance has crashed.
    pub crash: CancellationToken,
    is_bucket_unreachable: Arc<AtomicBool>,
    /// The server at its end is one that an outage takes down.
    suffers_outages: bool,
}

impl Link {
    pub fn new(world: &SharedWorld, instance: usize) -> Self {
        Self {
            world: world.clone(),
            instance,
            crash: CancellationToken::new(),
            is_bucket_unreachable: Arc::default(),
            suffers_outages: false,
        }
    }

    pub fn with_outages(self) -> Self {
        Self { suffers_outages: true, ..self }
    }

    /// The world itself, to draw random numbers or to look at it. This is no call, so nothing may be changed there.
    pub fn world(&self) -> MutexGuard<'_, World> {
        lock(&self.world)
    }

    /// From now on the instance cannot reach its state, though it still reaches the source and the sinks.
    pub fn cut_off_bucket(&self) {
        self.is_bucket_unreachable.store(true, Ordering::Relaxed);
    }

    pub fn reaches_bucket(&self) -> bool {
        !self.is_bucket_unreachable.load(Ordering::Relaxed)
    }

    /// Makes a call that takes no time.
    pub fn call<T>(&self, action: &'static str, effect: impl FnOnce(&mut World) -> Result<T>) -> Result<T> {
        if self.crash.is_cancelled() {
            return Err(crashed());
        }
        let mut world = self.world();
        if self.instance == 0 {
            return effect(&mut world);
        }

        let is_down = self.suffers_outages && world.has_outage;
        let fault = next_fault(&mut world).or(is_down.then_some(Fault::Refusal));
        world.record(self.instance, action, fault.map_or("", Fault::name));
        match fault {
            None => effect(&mut world),
            Some(Fault::Refusal) => Err(Error::new(Code::Unreachable, format!("cannot {action}"))),
            Some(Fault::LostReply) => effect(&mut world).and(Err(no_reply(action))),
            Some(Fault::CrashBefore) => Err(self.crash_now()),
            Some(Fault::CrashAfter) => {
                let _ = effect(&mut world);
                Err(self.crash_now())
            }
        }
    }

    /// Makes a call over the network, so that other tasks run before and after its effect.
    pub async fn request<T>(&self, action: &'static str, effect: impl FnOnce(&mut World) -> Result<T>) -> Result<T> {
        self.travel().await;
        let reply = self.call(action, effect);
        self.travel().await;
        reply
    }

    /// Makes a request that may time out and reach its server all the same, even after its instance has gone.
    pub async fn commit(
        &self,
        action: &'static str,
        effect: impl FnOnce(&mut World) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let is_late = self.world().faults == Faults::Random && self.world().one_in(25);
        if !is_late || self.crash.is_cancelled() {
            return self.request(action, effect).await;
        }

        let delay = self.world().random_delay(..LONGEST_DELAY_MILLIS);
        let link = self.clone();
        tokio::spawn(async move {
            sleep(delay).await;
            let mut world = link.world();
            let outcome = effect(&mut world);
            world.record(link.instance, action, if outcome.is_ok() { "arrives late" } else { "is refused late" });
        });
        Err(no_reply(action))
    }

    async fn travel(&self) {
        let delay = self.world().random_delay(..20);
        sleep(delay).await;
    }

    fn crash_now(&self) -> Error {
        self.crash.cancel();
        crashed()
    }
}

impl Fault {
    fn name(self) -> &'static str {
        match self {
            Self::CrashBefore => "crashes before",
            Self::CrashAfter => "crashes after",
            Self::Refusal => "fails",
            Self::LostReply => "loses its reply",
        }
    }
}

fn next_fault(world: &mut World) -> Option<Fault> {
    let index = world.calls;
    world.calls += 1;
    let faults = world.faults;
    match faults {
        Faults::OneCrash(CrashPoint(point)) if point == 2 * index => Some(Fault::CrashBefore),
        Faults::OneCrash(CrashPoint(point)) if point == 2 * index + 1 => Some(Fault::CrashAfter),
        Faults::Random if world.one_in(120) => {
            world.random.choice([Fault::CrashBefore, Fault::CrashAfter, Fault::Refusal, Fault::LostReply])
        }
        Faults::None | Faults::OneCrash(_) | Faults::Random => None,
    }
}

fn crashed() -> Error {
    Error::new(Code::Io, "the instance has crashed")
}

fn no_reply(action: &str) -> Error {
    Error::new(Code::OutcomeUnknown, format!("no reply to: {action}"))
}
