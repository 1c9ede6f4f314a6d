//! Named points at which the crash tests end the process. Release builds have none.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

static ARMED: LazyLock<Option<(String, u32)>> = LazyLock::new(|| {
    let setting = std::env::var("PIPELINE_FAULT").ok()?;
    let (name, pass) = setting.split_once(':')?;
    Some((name.to_owned(), pass.parse().ok()?))
});
static PASSES: AtomicU32 = AtomicU32::new(0);

/// With `PIPELINE_FAULT=NAME:N`, the process is killed the Nth time that it gets here.
pub fn point(name: &str) {
    if cfg!(debug_assertions)
        && let Some((armed, pass)) = &*ARMED
        && armed == name
        && PASSES.fetch_add(1, Ordering::Relaxed) + 1 == *pass
    {
        eprintln!("fault point {name}");
        // Like SIGKILL, this runs no destructor and flushes nothing.
        std::process::abort();
    }
}
