//! MySQL's events and values.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    pipeline_mysql::fuzzing::event(bytes);
    pipeline_mysql::fuzzing::value(bytes);
});
