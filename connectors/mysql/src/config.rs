//! The options of a `source` block with `type: mysql`.

use std::ops::RangeInclusive;

use pipeline_api::{ColumnType, Login, Options, Place, Problem, ShardAssignment, TableId};
use pipeline_cdc::CaptureOptions;

use crate::help;
use crate::position::{FIRST_OFFSET, GtidSet};
use crate::types::DeclaredType;

const MODE: &str = "scan.startup.mode";
const FILE: &str = "scan.startup.specific-offset.file";
const OFFSET: &str = "scan.startup.specific-offset.pos";
const GTIDS: &str = "scan.startup.specific-offset.gtid-set";
const TIMESTAMP: &str = "scan.startup.timestamp-millis";

/// Options that tune Flink CDC, and have no meaning here.
const IGNORED: &[&str] = &[
    "scan.newly-added-table.enabled",
    "scan.binlog.newly-added-table.enabled",
    "scan.parse.online.schema.changes.enabled",
    "use.legacy.json.format",
    "include-comments.enabled",
];

const SYSTEM_DATABASES: &[&str] = &["mysql", "sys", "information_schema", "performance_schema"];
/// The working tables of gh-ost and pt-online-schema-change begin with an underscore, and end in one of these.
const WORKING_TABLE_SUFFIXES: &[&str] = &["_gho", "_ghc", "_del", "_new", "_old"];

/// Where a first run starts, by `scan.startup.mode` and the options that go with it.
#[derive(Debug, Clone, PartialEq)]
pub enum Startup {
    /// Takes a snapshot, and follows the log.
    Initial,
    /// Takes a snapshot, and then ends.
    Snapshot,
    /// Follows the log from the present.
    LatestOffset,
    /// Follows the log from its oldest file, but skips what was committed before this time, in microseconds since 1970.
    Since(i64),
    /// Follows the log from an offset in one of its files.
    At { file: String, offset: u64 },
    /// Follows the log from the first transaction that is not in this set.
    After(GtidSet),
}

impl Startup {
    pub fn takes_snapshot(&self) -> bool {
        matches!(self, Self::Initial | Self::Snapshot)
    }
}

/// A MySQL `source` block that has been read from the file.
#[derive(Debug, Clone)]
pub struct MysqlConfig {
    pub(crate) login: Login,
    pub(crate) place: Place,
    pub(crate) capture: CaptureOptions,
    pub(crate) startup: Startup,
    /// The id under which we ask for the binlog, as a replica would.
    pub(crate) server_id: u32,
    /// The ids that `server-id` gives, of which each shard takes one.
    server_ids: Option<RangeInclusive<u32>>,
    treats_tinyint1_as_boolean: bool,
    pub(crate) follows_cascades: bool,
}

impl MysqlConfig {
    /// Reads the block, and reports its problems to `options`.
    pub fn read(options: &mut Options) -> Self {
        options.explain(help::SOURCE);
        let server_ids = options
            .text_where(
                "server-id",
                |text| parse_id_range(text).is_some(),
                "write a number, or a range such as 5400-5404",
            )
            .and_then(|text| parse_id_range(&text));
        let mut login = Login::read(options, "MySQL", 3306);
        pipeline_iam::rds::read(options, &mut login);
        let config = Self {
            login,
            place: options.place("type"),
            capture: CaptureOptions::read(options, "shop.orders"),
            startup: read_startup(options),
            server_id: server_ids.as_ref().map_or_else(random_server_id, |ids| *ids.start()),
            server_ids,
            treats_tinyint1_as_boolean: options.flag("treat-tinyint1-as-boolean.enabled").unwrap_or(true),
            follows_cascades: options.flag("scan.cascades.enabled").unwrap_or(true),
        };

        if let Some(short) = config.capture.tables.patterns().iter().find(|pattern| pattern.parts.len() < 2) {
            let problem = Problem::error(format!("`{}` must name database and table", short.text));
            options.report("tables", problem.fix(format!("write it as `DATABASE.{}`", short.text)));
        }
        options.ignore(IGNORED);
        options.refuse(&["scan.startup.specific-offset.skip-events", "scan.startup.specific-offset.skip-rows"]);
        config
    }

    /// The same source for one shard, with its own tables and its own server id.
    pub(crate) fn of_shard(&self, assignment: &ShardAssignment) -> Self {
        let mut config = self.clone();
        // The ids past the range may be those of real replicas.
        let own_id = self.server_ids.clone().and_then(|mut ids| ids.nth(assignment.shard.index as usize));
        config.server_id = own_id.unwrap_or_else(random_server_id);
        config.capture.split = Some(assignment.clone());
        config
    }

    /// This is for the tables that are not captured, of which only the columns of foreign keys are read.
    pub(crate) fn without_exclusions(&self) -> Self {
        let mut config = self.clone();
        config.capture.excluded_columns = Default::default();
        config
    }

    /// Whether the file selects the table, for this shard or another. System tables and the working tables of online
    /// migrations count only if the file names them outright.
    pub(crate) fn selects(&self, id: &TableId) -> bool {
        let is_internal = is_system_table(id) || is_working_table(id);
        self.capture.selects(id) && (self.capture.names_outright(id) || !is_internal)
    }

    /// Whether the file selects the table for this shard.
    pub(crate) fn captures(&self, id: &TableId) -> bool {
        self.selects(id) && self.capture.takes(id)
    }

    /// The type that a column's values are decoded to, if a table map shows the column as `logged`.
    pub(crate) fn decoded_type(&self, logged: ColumnType, declared: Option<DeclaredType>) -> ColumnType {
        use DeclaredType::{Boolean, Inet4, Inet6, Uuid, Vector};
        match (declared, &logged) {
            (Some(Boolean), ColumnType::Int16) if self.treats_tinyint1_as_boolean => ColumnType::Boolean,
            (Some(Uuid | Inet4 | Inet6), ColumnType::Bytes) => ColumnType::Text,
            (Some(Vector), ColumnType::Bytes) => ColumnType::Array(Box::new(ColumnType::Float32)),
            _ => logged,
        }
    }
}

pub(crate) fn is_system_table(id: &TableId) -> bool {
    matches!(id.namespace(), [database] if SYSTEM_DATABASES.contains(&database.as_str()))
}

fn is_working_table(id: &TableId) -> bool {
    id.name().starts_with('_') && WORKING_TABLE_SUFFIXES.iter().any(|suffix| id.name().ends_with(suffix))
}

/// Reads `5400` or `5400-5404`.
fn parse_id_range(text: &str) -> Option<RangeInclusive<u32>> {
    let mut ids = text.split('-').map(|id| id.trim().parse::<u32>().ok());
    let first = ids.next()?.filter(|id| *id > 0)?;
    let last = ids.next().flatten().unwrap_or(first);
    Some(first..=last)
}

/// Two readers with one id would keep disconnecting each other, so the id is drawn from a wide range.
fn random_server_id() -> u32 {
    fastrand::u32(1 << 24..1 << 31)
}

fn read_startup(options: &mut Options) -> Startup {
    let modes = ["initial", "snapshot", "latest-offset", "earliest-offset", "specific-offset", "timestamp"];
    let mode = options.choice(MODE, &modes.map(|mode| (mode, mode))).unwrap_or("initial");
    let file = options.text(FILE);
    let offset = options.number(OFFSET, FIRST_OFFSET..=u32::MAX.into());
    let gtids: Option<GtidSet> = options
        .text_where(GTIDS, |text| text.parse::<GtidSet>().is_ok(), "write it as the server shows a GTID set")
        .and_then(|text| text.parse().ok());
    let millis = options.number(TIMESTAMP, 0..=1 << 52);

    if mode != "specific-offset" {
        refuse_options_of_mode(options, "specific-offset", &[FILE, OFFSET, GTIDS]);
    }
    if mode != "timestamp" {
        refuse_options_of_mode(options, "timestamp", &[TIMESTAMP]);
    }

    match (mode, gtids) {
        ("snapshot", _) => Startup::Snapshot,
        ("latest-offset", _) => Startup::LatestOffset,
        ("earliest-offset", _) => Startup::Since(0),
        ("timestamp", _) => {
            options.require(TIMESTAMP, "1767225600000");
            Startup::Since(millis.unwrap_or(0) as i64 * 1000)
        }
        ("specific-offset", Some(gtids)) => Startup::After(gtids),
        ("specific-offset", None) => {
            if options.node(GTIDS).is_none() {
                options.require(FILE, "binlog.000001").require(OFFSET, "4");
            }
            Startup::At { file: file.unwrap_or_default(), offset: offset.unwrap_or(FIRST_OFFSET) }
        }
        _ => Startup::Initial,
    }
}

/// Reports each of `keys` that the file sets. They belong to `mode`, which the file has not chosen.
fn refuse_options_of_mode(options: &mut Options, mode: &str, keys: &[&'static str]) {
    for &key in keys {
        if options.node(key).is_some() {
            let problem = Problem::error(format!("`{key}` applies only with `{MODE}: {mode}`"));
            options.report(key, problem.fix("set that, or remove it"));
        }
    }
}
