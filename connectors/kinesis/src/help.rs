//! The texts that explain the source's keys.

use pipeline_api::KeyHelp;

pub const SOURCE: KeyHelp = &[
    ("tables", "The tables, each with its `name`, `stream` and `columns`."),
    ("aws.region", "The streams' region. The default is that of their ARNs, the environment or the profile."),
    ("aws.endpoint", "The address of Kinesis, if it is not the region's own."),
    (
        "scan.startup.mode",
        "Where a stream is first read from: `earliest-offset` (the default), `latest-offset` or `timestamp`.",
    ),
    ("scan.startup.timestamp-millis", "For `timestamp`: the time to start at, in milliseconds since 1970."),
    ("scan.poll.interval", "How often a shard that has no backlog is asked for records. The default is 500ms."),
    (
        "aggregation.wrong-shard",
        "What becomes of the parts of an aggregated record whose keys belong to another shard: `fail` (the default), \
         `skip` if the producer sends them again, as the KPL does, or `keep`.",
    ),
];

pub const TABLE: KeyHelp = &[("stream", "The stream's name, or its ARN. Several tables may read one stream.")];
