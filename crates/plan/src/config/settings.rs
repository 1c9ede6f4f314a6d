//! Reads the `pipeline` block.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use pipeline_api::{KeyKind, MemoryBudget, Options, Place, Problem, Warning, did_you_mean};
use pipeline_expressions::Zone;
use pipeline_storage::{Location, S3Settings, read_bucket_options};

use super::help;
use super::pipeline::DeadLetterTable;
use super::policy::Behavior;

const NAME_RULE: &str = "use up to 200 letters, digits, `.`, `_` and `-`, starting with a letter or a digit";
const RUNTIME_MODES: &[(&str, bool)] = &[("STREAMING", false), ("BATCH", true)];
const ROUTE_MODES: &[(&str, bool)] = &[("ALL_MATCH", false), ("FIRST_MATCH", true)];

/// A value with the place of its key, for a problem that shows only once the other blocks have been read.
pub struct Placed<T> {
    pub value: T,
    pub place: Place,
}

/// [`super::Pipeline`] documents the fields that it has too.
pub struct Settings {
    pub name: String,
    /// The block sets no name, so the pipeline is named after its file.
    pub is_unnamed: bool,
    pub state: Option<Placed<Location>>,
    pub s3: S3Settings,
    pub listen: Option<SocketAddr>,
    pub stall_timeout: Option<Duration>,
    pub interval: Option<Placed<Duration>>,
    pub parallelism: usize,
    pub budget: MemoryBudget,
    pub behavior: Behavior,
    pub zone: Zone,
    pub is_batch: bool,
    pub takes_first_route: bool,
    pub pauses_tables: bool,
    pub most_spooled_bytes: u64,
    pub most_queued_bytes: u64,
    pub dead_letters: Option<DeadLetterTable>,
    pub acknowledged: Vec<Warning>,
}

impl Settings {
    /// `stem` is the file's name without its extension.
    pub fn read(options: &mut Options, folder: &Path, stem: &str) -> Self {
        options.explain(help::PIPELINE);
        if !options.has("name") && !is_usable_title(stem) {
            let problem = Problem::error("the file's name cannot be the pipeline's").fix("set `pipeline.name`");
            options.report("name", problem);
        }

        let s3 = read_bucket_options(options);
        let state = options.parsed("state.dir", KeyKind::Text, |text| Location::parse(text, folder, &s3));
        let title = options.text_where("name", is_usable_title, NAME_RULE);
        let listen = options.parsed("http.listen", KeyKind::Text, parse_address);
        let stall_timeout = options.duration("http.stall-timeout");
        let interval = options.duration("checkpoint.interval");

        let settings = Self {
            name: name_from(title.as_deref().unwrap_or(stem)),
            is_unnamed: !options.has("name"),
            state: state.map(|value| Placed { value, place: options.place("state.dir") }),
            s3,
            listen,
            stall_timeout,
            interval: interval.map(|value| Placed { value, place: options.place("checkpoint.interval") }),
            parallelism: options.number("parallelism", 1..=64).unwrap_or(2) as usize,
            budget: options.parsed("memory", KeyKind::Text, MemoryBudget::parse).unwrap_or_default(),
            behavior: options.choice("schema.change.behavior", Behavior::NAMES).unwrap_or(Behavior::Evolve),
            zone: options.parsed("local-time-zone", KeyKind::Text, parse_zone).unwrap_or_else(Zone::system),
            is_batch: options.choice("execution.runtime-mode", RUNTIME_MODES).unwrap_or(false),
            takes_first_route: options.choice("route-mode", ROUTE_MODES).unwrap_or(false),
            pauses_tables: options.choice("on-table-error", &[("fail", false), ("pause", true)]).unwrap_or(false),
            most_spooled_bytes: options.parsed("pause.max-size", KeyKind::Text, parse_spool_size).unwrap_or(1 << 30),
            most_queued_bytes: options.parsed("queue.max-size", KeyKind::Text, parse_spool_size).unwrap_or(1 << 30),
            dead_letters: read_dead_letters(options),
            acknowledged: read_acknowledged(options),
        };

        // These keys are Flink CDC's. The first group means nothing here, and the second would change the results.
        options.ignore(&[
            "operator.uid.prefix",
            "schema.operator.uid",
            "schema-operator.rpc-timeout",
            "sink.partitioning.strategy",
        ]);
        options.refuse(&["model", "transform.decimal.precision.mode"]);
        options.refuse_with(&["user-defined-function"], "write it again as a `function` block, in SQL or WebAssembly");
        settings
    }
}

fn parse_zone(text: &str) -> Result<Zone, String> {
    if text == "systemDefault" {
        return Ok(Zone::system());
    }
    Zone::parse(text).ok_or_else(|| Zone::FORMAT_HINT.to_owned())
}

/// Reads an address to listen on. A port alone stands for that port on loopback.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let port = text.strip_prefix("localhost:").or(text.strip_prefix(':')).unwrap_or(text);
    if let Ok(port) = port.parse::<u16>() {
        return Ok(SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    }
    text.parse()
        .map_err(|_| "write a port, which listens on loopback, or ADDRESS:PORT, such as 0.0.0.0:9100".to_owned())
}

fn parse_spool_size(text: &str) -> Result<u64, String> {
    pipeline_api::parse_size(text)
        .map(|bytes| bytes as u64)
        .ok_or_else(|| "write a whole number of MB or GB".to_owned())
}

fn read_dead_letters(options: &mut Options) -> Option<DeadLetterTable> {
    const TABLE: &str = "dead-letter-table";
    let keeps_going = options.choice("on-error", &[("fail", false), ("dead-letter", true)]);
    let table = options.table_id(TABLE);
    if keeps_going == Some(true) {
        options.require(TABLE, "dead_letters");
        return table.map(|id| DeadLetterTable { id, place: options.place(TABLE) });
    }

    // If `on-error` has a value that cannot be read, that error says enough.
    if table.is_some() && (keeps_going.is_some() || !options.has("on-error")) {
        options.report(TABLE, Problem::note("`dead-letter-table` has no effect without `on-error: dead-letter`"));
    }
    None
}

fn read_acknowledged(options: &mut Options) -> Vec<Warning> {
    let mut acknowledged = Vec::new();
    for word in options.words("acknowledge").unwrap_or_default() {
        match Warning::ALL.iter().find(|warning| warning.name().eq_ignore_ascii_case(&word)) {
            Some(warning) => acknowledged.push(*warning),
            None => {
                let fix = did_you_mean(&word, Warning::ALL.iter().map(|warning| warning.name()));
                let problem = Problem::error(format!("there is no warning `{word:.80}`")).about(word).fix(fix);
                options.report("acknowledge", problem);
            }
        }
    }
    acknowledged
}

/// The name is part of slots, topics and paths. Flink CDC's files have free text there, which this makes safe.
fn name_from(title: &str) -> String {
    let is_safe = |character: char| character.is_ascii_alphanumeric() || ".-".contains(character);
    title.trim().chars().map(|character| if is_safe(character) { character } else { '_' }).collect()
}

fn is_usable_title(title: &str) -> bool {
    let name = name_from(title);
    name.len() <= 200 && name.starts_with(|character: char| character.is_ascii_alphanumeric())
}
