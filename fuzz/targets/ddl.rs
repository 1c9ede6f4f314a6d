//! The statements in MySQL's binlog.
#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    for start in ["", "ALTER TABLE t ", "ALTER TABLE t ADD c "] {
        pipeline_mysql::fuzzing::statement(&format!("{start}{text}"));
    }
});
