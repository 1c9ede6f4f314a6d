//! The texts that explain the keys of the source and the sink.

use pipeline_api::KeyHelp;

pub const CLIENT: KeyHelp = &[
    ("properties.bootstrap.servers", "The brokers to connect to first, such as `localhost:9092`."),
    ("properties.", "Any other setting of librdkafka, such as `properties.security.protocol`."),
    ("properties.ssl.ca.location", "A PEM file of the authorities to trust."),
    ("properties.ssl.certificate.location", "The client's certificate, as PEM."),
    ("properties.ssl.key.location", "The key of the client's certificate, as PEM."),
    (
        "properties.ssl.endpoint.identification.algorithm",
        "Whether the broker's name must match its certificate: `https` or `none`.",
    ),
    ("properties.ssl.truststore.location", "Java's name for `ssl.ca.location`. It needs `ssl.truststore.type: PEM`."),
    ("properties.ssl.truststore.type", "It can only be `PEM`."),
    ("properties.ssl.keystore.location", "A PKCS12 file with the client's certificate and key."),
    ("properties.ssl.keystore.type", "The type of the keystore. JKS is not supported."),
    (
        "properties.sasl.jaas.config",
        "Java's login line for PLAIN, SCRAM, OAUTHBEARER or MSK's IAM. Its options are translated.",
    ),
    (
        "properties.sasl.login.callback.handler.class",
        "Java's handler for OAuth or for MSK's IAM. It only tells which of the two is meant.",
    ),
    ("properties.sasl.client.callback.handler.class", "The same as `sasl.login.callback.handler.class`."),
    ("properties.sasl.oauthbearer.token.endpoint.url", "For OAUTHBEARER: the address that gives out tokens."),
    ("properties.sasl.oauthbearer.client.id", "The client's id at the token endpoint."),
    ("properties.sasl.oauthbearer.client.secret", "The client's secret at the token endpoint."),
    ("properties.sasl.oauthbearer.client.credentials.client.id", "Java's name for `sasl.oauthbearer.client.id`."),
    (
        "properties.sasl.oauthbearer.client.credentials.client.secret",
        "Java's name for `sasl.oauthbearer.client.secret`.",
    ),
    ("properties.sasl.oauthbearer.scope", "The scope to ask the token endpoint for. The default is none."),
    (
        "properties.sasl.oauthbearer.extensions",
        "What the brokers get with each token, as `NAME=VALUE,NAME=VALUE`, such as Confluent Cloud's `logicalCluster`.",
    ),
    (
        "properties.sasl.oauthbearer.header.urlencode",
        "With `true`, the client's id and secret are URL-encoded, as some token endpoints expect. The default is `false`.",
    ),
    ("properties.sasl.oauthbearer.method", "librdkafka needs `oidc` here. Either value uses the token endpoint."),
    ("properties.sasl.oauthbearer.grant.type", "It can only be `client_credentials`."),
    (
        "properties.https.ca.location",
        "A PEM file of the authorities to trust for the token endpoint. The default is the system's.",
    ),
];

pub const SOURCE: KeyHelp = &[
    ("tables", "A list of the tables to read. Each names its topic and declares its columns."),
    (
        "properties.group.id",
        "A consumer group in which offsets are also committed, for tools that show lag. A restart goes by the \
         checkpoint, and not by the group.",
    ),
    ("properties.auto.offset.reset", "Where to start if `properties.group.id` has no offset: `earliest` or `latest`."),
    ("properties.isolation.level", "It can only be `read_committed`."),
    (
        "scan.startup.mode",
        "Where the first run starts: `earliest-offset`, the default, `latest-offset`, `group-offsets`, `timestamp` \
         or `specific-offsets`.",
    ),
    ("scan.startup.timestamp-millis", "For `timestamp`: the time to start at, in milliseconds since 1970."),
    (
        "scan.startup.specific-offsets",
        "For `specific-offsets`, such as `partition:0,offset:42;partition:1,offset:300`. An entry may start with \
         `topic:NAME,`.",
    ),
    (
        "scan.bounded.mode",
        "Where the run ends and closes every window: `latest-offset`, `group-offsets`, `timestamp` or \
         `specific-offsets`. The default is `unbounded`.",
    ),
    ("scan.bounded.timestamp-millis", "For `timestamp`: the time to end at, in milliseconds since 1970."),
    ("scan.bounded.specific-offsets", "For `specific-offsets`: the offsets to end at, written like those to start at."),
    (
        "scan.topic-partition-discovery.interval",
        "How often to look for new partitions, which are read from their start. The default is `5s`.",
    ),
];

pub const SINK: KeyHelp = &[
    (
        "marker.id",
        "A word that sets this sink's marker topic and transactional id apart from those of another exactly-once sink \
         on the same cluster. It must stay the same from the sink's first start on.",
    ),
    (
        "properties.",
        "Any other setting of librdkafka, or Java's `max.request.size`. Here `compression.type` defaults to `lz4`. \
         `linger.ms` defaults to 1000, which every checkpoint cuts short, or to 20 with `at-least-once`.",
    ),
    ("properties.transaction.timeout.ms", "It must be at least three commit intervals. The default is 60000."),
    ("value.format", "`debezium-json`, the default, `json`, `canal-json`, `connect-json` or `avro-confluent`."),
    ("key.format", "It can only be `json`."),
    ("sink.delivery-guarantee", "`exactly-once`, the default, or `at-least-once`, which uses no transactions."),
    (
        "debezium-json.truncate-records.enabled",
        "With `true`, a TRUNCATE sends a record with the operation `t` to every partition. By default it sends a delete \
         for each row.",
    ),
    (
        "topic.repair.enabled",
        "With `true`, the default, the sink reads a topic to send only the rows that differ, and deletes for those \
         that are gone. Set it to `false` if another program writes rows of its own to the same topics.",
    ),
    (
        "topic.prefix",
        "Text that goes before the table's id in its topic's name. In Debezium's formats it also starts the schemas' \
         names, and is `source.name`.",
    ),
    ("topic", "One topic for all tables."),
    (
        "sink.tableId-to-topic.mapping",
        "Topics for some tables, as `PATTERN:TOPIC;PATTERN:TOPIC`. The first match counts.",
    ),
    ("topic.creation.partitions", "How many partitions a new topic gets. The default is the broker's."),
    (
        "topic.creation.replication-factor",
        "How many replicas a new topic gets. The default is the broker's, but at least 3 for the marker topic if there \
         are three brokers.",
    ),
    (
        "partition.strategy",
        "`hash-by-key`, the default, partitions by murmur2, as Java's client does. `all-to-zero` sends everything to partition \
         0.",
    ),
    ("sink.custom-header", "Headers for every record, as `NAME:VALUE;NAME:VALUE`."),
    (
        "sink.add-tableId-to-header-enabled",
        "With `true`, each record has the headers `namespace`, `schemaName` and `tableName`.",
    ),
    ("topic-column", "For an outbox: the column that names each record's topic."),
    ("key-column", "For an outbox: the column that is the record's key."),
    ("value-column", "For an outbox: the column that is the record's value. A delete then sends nothing."),
    ("header-columns", "For an outbox: the columns that become headers."),
    (
        "connect-json.schemas.enable",
        "Whether keys and values in `connect-json` carry their `schema`. The default is `true`.",
    ),
    ("decimal.handling.mode", "As in Debezium: `precise`, the default, `double` or `string`."),
    (
        "time.precision.mode",
        "As in Debezium: `adaptive`, the default, `adaptive_time_microseconds`, `connect`, `isostring`, \
         `microseconds` or `nanoseconds`.",
    ),
    ("binary.handling.mode", "As in Debezium: `bytes`, the default, `base64`, `base64-url-safe` or `hex`."),
    ("bigint.unsigned.handling.mode", "As in Debezium: `long`, the default, or `precise`."),
    ("tombstones.on.delete", "In Debezium's formats, whether a tombstone follows each delete. The default is `true`."),
];
