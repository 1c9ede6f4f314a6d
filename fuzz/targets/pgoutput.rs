//! PostgreSQL's messages and values.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    pipeline_postgres::fuzzing::message(bytes);
    pipeline_postgres::fuzzing::value(bytes);
});
