//! What decides one run of the simulation.

#[derive(Debug, Clone, Copy)]
pub struct Schedule {
    /// The seed decides the tables, the sinks, the workload, the operator's actions and every delay.
    pub seed: u64,
    pub faults: Faults,
    pub defect: Option<Defect>,
}

/// What goes wrong in the calls from instances to servers.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Faults {
    None,
    /// Any call may crash its instance, fail, lose its reply or arrive late.
    Random,
    OneCrash(CrashPoint),
}

/// A moment just before or just after a call takes effect. Point `2n` is before the call with index `n`, and point
/// `2n + 1` is after it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct CrashPoint(pub u64);

/// A breach of a connector's contract. Tests switch one on, to show that the checks notice it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Defect {
    /// The topic accepts the commit of an instance that a later one has replaced.
    NoFencing,
    /// The table sink does not finish the commit that a crash has cut short.
    NoRecovery,
    /// The snapshot reads without waiting for the transactions that the log has already shown.
    StaleReads,
}
