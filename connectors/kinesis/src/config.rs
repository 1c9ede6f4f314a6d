//! The `source` block of type `kinesis`.

use std::collections::BTreeMap;
use std::time::Duration;

use pipeline_api::{KeyKind, Options, Place, Problem, TableId};
use pipeline_formats::DeclaredTable;
use pipeline_iam::AwsLogin;
use pipeline_registry::RegistryConfig;
use reqwest::Url;

use crate::aggregation::WrongShard;
use crate::help;

const MODE: &str = "scan.startup.mode";
const TIMESTAMP: &str = "scan.startup.timestamp-millis";
const DEFAULT_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Where a stream is read from when the state has nothing of it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Startup {
    Earliest,
    Latest,
    /// In milliseconds since 1970.
    Timestamp(i64),
}

#[derive(Debug, Clone)]
pub struct KinesisConfig {
    pub(crate) login: AwsLogin,
    pub(crate) endpoint: Option<Url>,
    pub(crate) tables: Vec<DeclaredTable>,
    /// The indexes of the tables that read each stream, by its name or its ARN.
    pub(crate) streams: BTreeMap<String, Vec<usize>>,
    pub(crate) registry: Option<RegistryConfig>,
    pub(crate) startup: Startup,
    pub(crate) poll_interval: Duration,
    pub(crate) wrong_shard: WrongShard,
    pub(crate) place: Place,
}

impl KinesisConfig {
    pub fn read(options: &mut Options) -> Self {
        options.require("tables", "[{name: orders, stream: orders, columns: id BIGINT}]");
        let (tables, stream_names): (Vec<_>, Vec<_>) = options.blocks("tables", read_table).into_iter().unzip();
        DeclaredTable::check_all(tables.iter(), options);
        let mut streams: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        for (index, name) in stream_names.into_iter().enumerate() {
            streams.entry(name).or_default().push(index);
        }

        let mut login = pipeline_iam::read_keys(options);
        for region in streams.keys().filter_map(|name| name.split(':').nth(3)) {
            if login.region.get_or_insert_with(|| region.to_owned()) != region {
                let problem =
                    Problem::error(format!("a stream is in the region {region:.40}, and the source in another"));
                options.report(
                    "tables",
                    problem.fix("correct `aws.region`, or make `source` a list with one for each region"),
                );
            }
        }
        options.explain(help::SOURCE);
        let handlings = [("fail", WrongShard::Fail), ("skip", WrongShard::Skip), ("keep", WrongShard::Keep)];
        Self {
            login,
            endpoint: options.parsed("aws.endpoint", KeyKind::Text, parse_endpoint),
            registry: RegistryConfig::read_for(options, &tables),
            tables,
            streams,
            startup: read_startup(options),
            poll_interval: options.duration("scan.poll.interval").unwrap_or(DEFAULT_POLL_INTERVAL),
            wrong_shard: options.choice("aggregation.wrong-shard", &handlings).unwrap_or(WrongShard::Fail),
            place: options.place("type"),
        }
    }

    pub(crate) fn table(&self, id: &TableId) -> Option<&DeclaredTable> {
        self.tables.iter().find(|table| table.id() == id)
    }

    /// The stream that a table reads.
    pub(crate) fn stream_of(&self, id: &TableId) -> Option<&String> {
        self.streams.keys().find(|stream| self.readers(stream).contains(id))
    }

    /// The tables that read a stream.
    pub(crate) fn readers(&self, stream: &str) -> Vec<TableId> {
        self.streams.get(stream).into_iter().flatten().map(|&index| self.tables[index].id().clone()).collect()
    }
}

fn read_table(options: &mut Options) -> Option<(DeclaredTable, String)> {
    options.explain(help::TABLE);
    let table = DeclaredTable::read_for_stream(options);
    let is_stream = |text: &str| {
        let name =
            if text.starts_with("arn:") { text.split_once(":stream/").map_or("", |(_, name)| name) } else { text };
        (1..=128).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
    };
    let fix = "write one stream's ARN, or its name of letters, digits, `_`, `.` and `-`";
    let stream = options.require("stream", "orders").text_where("stream", is_stream, fix);
    table.zip(stream)
}

/// Messages show the address, so it must not hold a login.
fn parse_endpoint(text: &str) -> Result<Url, String> {
    let is_usable =
        |url: &Url| url.scheme().starts_with("http") && url.username().is_empty() && url.password().is_none();
    Url::parse(text).ok().filter(is_usable).ok_or_else(|| "write an http or https address, with no login".to_owned())
}

fn read_startup(options: &mut Options) -> Startup {
    let millis = options.number(TIMESTAMP, 0..=i64::MAX as u64 / 1000);
    let at_time = Startup::Timestamp(millis.unwrap_or(0) as i64);
    let modes = [("earliest-offset", Startup::Earliest), ("latest-offset", Startup::Latest), ("timestamp", at_time)];
    let startup = options.choice(MODE, &modes).unwrap_or(Startup::Earliest);
    if startup == at_time {
        options.require(TIMESTAMP, "1735689600000");
    } else if millis.is_some() {
        let problem = Problem::error(format!("`{TIMESTAMP}` needs `{MODE}: timestamp`"));
        options.report(TIMESTAMP, problem.fix("set that mode, or remove the time"));
    }
    startup
}
