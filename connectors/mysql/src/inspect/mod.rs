mod run;

pub use run::{Variables, find_gap, inspect, log_status, table_problems};
