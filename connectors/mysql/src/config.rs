use pipeline_api::{Login, Options, Place, Problem, ShardAssignment, TableId};
use pipeline_cdc::CaptureOptions;

use crate::position::gtid::GtidSet;

#[derive(Debug, Clone, PartialEq)]
pub enum Startup {
    Initial,
    /// Copy the tables, then end.
    Snapshot,
    LatestOffset,
    /// From the oldest binlog, leaving out what was committed before this time, in microseconds since 1970.
    Since(i64),
    File(String, u64),
    After(GtidSet),
}

impl Startup {
    pub fn takes_snapshot(&self) -> bool {
        matches!(self, Self::Initial | Self::Snapshot)
    }
}

#[derive(Debug, Clone)]
pub struct MysqlConfig {
    pub(crate) login: Login,
    pub(crate) place: Place,
    pub(crate) capture: CaptureOptions,
    pub(crate) startup: Startup,
    pub(crate) server_id: u32,
    /// The end of the range that `server-id` gives.
    last_server_id: u32,
    pub(crate) has_booleans: bool,
}

const FILE: &str = "scan.startup.specific-offset.file";
const OFFSET: &str = "scan.startup.specific-offset.pos";
const GTIDS: &str = "scan.startup.specific-offset.gtid-set";
const TIMESTAMP: &str = "scan.startup.timestamp-millis";

fn id_range(text: &str) -> Option<(u32, u32)> {
    let mut ids = text.split('-').map(|id| id.trim().parse::<u32>().ok());
    let first = ids.next()?.filter(|id| *id > 0)?;
    Some((first, ids.next().flatten().unwrap_or(first)))
}

/// Two readers with one id would keep disconnecting each other, so it is from a wide range.
fn random_id() -> u32 {
    fastrand::u32(1 << 24..1 << 31)
}

impl MysqlConfig {
    pub fn read(options: &mut Options) -> Self {
        let ids = options.text_where(
            "server-id",
            |text| id_range(text).is_some(),
            "write a number, or a range such as 5400-5404",
        );
        let (server_id, last_server_id) = ids.and_then(|text| id_range(&text)).unwrap_or_else(|| (random_id(), 0));
        let config = Self {
            login: Login::read(options, "MySQL", 3306),
            place: options.place("type"),
            capture: CaptureOptions::read(options, "shop.orders"),
            startup: read_startup(options),
            server_id,
            last_server_id,
            has_booleans: options.flag("treat-tinyint1-as-boolean.enabled").unwrap_or(true),
        };
        if let Some(short) = config.capture.tables.patterns().iter().find(|pattern| pattern.parts.len() < 2) {
            let problem = Problem::error(format!("`{}` must name database and table", short.text));
            options.report("tables", problem.fix(format!("write it as `DATABASE.{}`", short.text)));
        }
        options.ignore(&["scan.newly-added-table.enabled", "scan.binlog.newly-added-table.enabled"]);
        options.ignore(&[
            "scan.parse.online.schema.changes.enabled",
            "use.legacy.json.format",
            "include-comments.enabled",
        ]);
        options.refuse(&["scan.startup.specific-offset.skip-events", "scan.startup.specific-offset.skip-rows"]);
        config
    }

    /// Returns the settings of one shard, which has its own tables and its own server id.
    pub(crate) fn of_shard(&self, assignment: &ShardAssignment) -> Self {
        let mut config = self.clone();
        // The ids past the range may be those of real replicas.
        let own_id = (self.server_id..=self.last_server_id).nth(assignment.shard.index as usize);
        config.server_id = own_id.unwrap_or_else(random_id);
        config.capture.split = Some(assignment.clone());
        config
    }

    /// The working tables of gh-ost and pt-online-schema-change are captured only if the file names them outright.
    pub(crate) fn selects(&self, id: &TableId) -> bool {
        let is_system = matches!(id.namespace(), [database] if ["mysql", "sys", "information_schema", "performance_schema"].contains(&&**database));
        let is_working_table = id.name().starts_with('_')
            && ["_gho", "_ghc", "_del", "_new", "_old"].iter().any(|end| id.name().ends_with(end));
        self.capture.selects(id) && (self.capture.names_outright(id) || !(is_system || is_working_table))
    }

    pub(crate) fn captures(&self, id: &TableId) -> bool {
        self.selects(id) && self.capture.takes(id)
    }
}

fn read_startup(options: &mut Options) -> Startup {
    const MODE: &str = "scan.startup.mode";
    let modes = ["initial", "snapshot", "latest-offset", "earliest-offset", "specific-offset", "timestamp"];
    let mode = options.choice(MODE, &modes.map(|mode| (mode, mode))).unwrap_or("initial");
    let file = options.text(FILE);
    let offset = options.number(OFFSET, 4..=u32::MAX.into());
    let gtids =
        options.text_where(GTIDS, |text| text.parse::<GtidSet>().is_ok(), "write it as the server shows a GTID set");
    let millis = options.number(TIMESTAMP, 0..=1 << 52);
    for (key, owner) in
        [(FILE, "specific-offset"), (OFFSET, "specific-offset"), (GTIDS, "specific-offset"), (TIMESTAMP, "timestamp")]
    {
        if mode != owner && options.node(key).is_some() {
            options.report(
                key,
                Problem::error(format!("`{key}` applies only with `{MODE}: {owner}`")).fix("set that, or remove it"),
            );
        }
    }
    match (mode, gtids.and_then(|text| text.parse().ok())) {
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
            Startup::File(file.unwrap_or_default(), offset.unwrap_or(4))
        }
        _ => Startup::Initial,
    }
}
