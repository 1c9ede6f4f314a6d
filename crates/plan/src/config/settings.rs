//! The `pipeline` block.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use pipeline_api::{KeyKind, MemoryBudget, Options, Place, Problem, TableId, Warning, did_you_mean};
use pipeline_expressions::Zone;

use pipeline_storage::{Location, S3Settings};
use crate::plan::Behavior;

const NAME_RULE: &str = "use up to 200 letters, digits, `.`, `_` and `-`, starting with a letter or a digit";

pub struct Settings {
    pub name: String,
    /// The name is the file's own.
    pub is_unnamed: bool,
    pub state: Option<(Location, Place)>,
    pub s3: S3Settings,
    pub listen: Option<SocketAddr>,
    pub stall_timeout: Option<Duration>,
    pub interval: Option<(Duration, Place)>,
    pub parallelism: usize,
    pub budget: MemoryBudget,
    pub behavior: Behavior,
    pub zone: Zone,
    pub is_batch: bool,
    pub takes_first_route: bool,
    pub dead_letters: Option<(TableId, Place)>,
    pub acknowledged: Vec<Warning>,
}

impl Settings {
    /// `stem` is that of the file's name.
    pub fn read(options: &mut Options, folder: &Path, stem: &str) -> Self {
        // The name is part of slots, topics and paths. A title such as Flink CDC's files have is made into one.
        let is_title = |title: &str| is_name(&name_from(title));
        if !options.has("name") && !is_title(stem) {
            options
                .report("name", Problem::error("the file's name cannot be the pipeline's").fix("set `pipeline.name`"));
        }
        let zone = |text: &str| {
            if text == "systemDefault" {
                Ok(Zone::system())
            } else {
                Zone::parse(text).ok_or_else(|| Zone::SPELLING.to_owned())
            }
        };
        let keys = ["state.s3.endpoint", "state.s3.region", "state.s3.access-key-id", "state.s3.secret-access-key"];
        let s3 = S3Settings::read(options, keys);
        let state = options.parsed("state.dir", KeyKind::Text, |text| Location::parse(text, folder, &s3));
        let settings = Self {
            name: name_from(options.text_where("name", is_title, NAME_RULE).as_deref().unwrap_or(stem)),
            is_unnamed: !options.has("name"),
            state: state.map(|state| (state, options.place("state.dir"))),
            s3,
            listen: options.parsed("http.listen", KeyKind::Text, parse_address),
            stall_timeout: options.duration("http.stall-timeout"),
            interval: options
                .duration("checkpoint.interval")
                .map(|interval| (interval, options.place("checkpoint.interval"))),
            parallelism: options.number("parallelism", 1..=64).unwrap_or(2) as usize,
            budget: options.parsed("memory", KeyKind::Text, MemoryBudget::parse).unwrap_or_default(),
            behavior: options.choice("schema.change.behavior", Behavior::NAMES).unwrap_or(Behavior::Evolve),
            zone: options.parsed("local-time-zone", KeyKind::Text, zone).unwrap_or_else(Zone::system),
            is_batch: options
                .choice("execution.runtime-mode", &[("STREAMING", false), ("BATCH", true)])
                .unwrap_or(false),
            takes_first_route: options
                .choice("route-mode", &[("ALL_MATCH", false), ("FIRST_MATCH", true)])
                .unwrap_or(false),
            dead_letters: read_dead_letters(options),
            acknowledged: read_acknowledged(options),
        };
        options.ignore(&[
            "operator.uid.prefix",
            "schema.operator.uid",
            "schema-operator.rpc-timeout",
            "sink.partitioning.strategy",
        ]);
        options.refuse(&["user-defined-function", "model", "transform.decimal.precision.mode"]);
        settings
    }
}

pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let port = text.strip_prefix("localhost:").or(text.strip_prefix(':')).unwrap_or(text).parse::<u16>();
    let address = port.map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port))).or_else(|_| text.parse());
    address.map_err(|_| "write a port, which listens on loopback, or ADDRESS:PORT, such as 0.0.0.0:9100".to_owned())
}

fn read_dead_letters(options: &mut Options) -> Option<(TableId, Place)> {
    const TABLE: &str = "dead-letter-table";
    let keeps_going = options.choice("on-error", &[("fail", false), ("dead-letter", true)]);
    let table = options.table_id(TABLE);
    if keeps_going == Some(true) {
        options.require(TABLE, "dead_letters");
        return table.map(|table| (table, options.place(TABLE)));
    }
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
                options.report(
                    "acknowledge",
                    Problem::error(format!("there is no warning `{word:.80}`")).about(word).fix(fix),
                );
            }
        }
    }
    acknowledged
}

fn name_from(title: &str) -> String {
    title
        .trim()
        .chars()
        .map(|character| if character.is_ascii_alphanumeric() || ".-".contains(character) { character } else { '_' })
        .collect()
}

fn is_name(name: &str) -> bool {
    name.len() <= 200 && name.starts_with(|character: char| character.is_ascii_alphanumeric())
}
