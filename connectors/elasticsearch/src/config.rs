//! The options of a `sink` block with `type: elasticsearch`.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pipeline_api::{KeyHelp, Options, Place, Problem, Secret, WriterName};
use url::Url;
use uuid::Uuid;

const HELP: KeyHelp = &[
    ("hosts", "The URLs of one or more nodes, with commas between them or as a list. The first that answers is used."),
    ("username", "The user for a Basic login."),
    ("password", "The password of `username`. Write it as `${VARIABLE}` or `${file:PATH}`."),
    (
        "api-key",
        "An API key in its `encoded` form, in place of `username`. Write it as `${VARIABLE}` or `${file:PATH}`.",
    ),
    ("ssl.ca", "A PEM file of the authorities to trust, in place of the system's."),
    ("batch.size.max", "The most documents in one bulk request. The default is 2000."),
    ("batch.size.max.bytes", "A bulk request is sent once it has this many bytes. The default is 5242880."),
    ("inflight.requests.max", "How many bulk requests are under way at once. The default is 4."),
    ("record.size.max.bytes", "A larger document fails its row. The default is 10485760."),
    ("marker.index", "The index in which the sink notes how far it has come. The default is `pipeline-markers`."),
    ("marker.id", "Tells this sink's marker from that of another sink of the file that writes to the same cluster."),
];

#[derive(Debug, Clone)]
pub enum Credentials {
    None,
    Basic { user: String, password: Secret },
    ApiKey(Secret),
}

/// A `sink` block that has been read from the file.
#[derive(Debug, Clone)]
pub struct ElasticsearchConfig {
    pub(crate) hosts: Vec<Url>,
    pub(crate) credentials: Credentials,
    pub(crate) ca: Option<PathBuf>,
    pub(crate) most_bulk_documents: usize,
    pub(crate) most_bulk_bytes: usize,
    pub(crate) most_requests: usize,
    pub(crate) most_document_bytes: usize,
    pub(crate) marker_index: String,
    pub(crate) writer_name: WriterName,
    pub(crate) place: Place,
    /// Tells this process's connections from those of any other.
    pub(crate) instance: Uuid,
    /// The last fence that this process has raised.
    pub(crate) fence: Arc<Mutex<Option<u64>>>,
}

impl ElasticsearchConfig {
    /// Reads the block, and reports its problems to `options`.
    pub fn read(options: &mut Options, pipeline: &str) -> Self {
        options.explain(HELP);
        options.ignore(&["version", "buffered.requests.max", "buffer.time.max.ms"]);
        options.refuse_with(
            &["sharding.suffix.key", "sharding.suffix.separator"],
            "make a table for each index with named transforms that filter, or keep one index and search it by that column",
        );
        let is_index = |name: &str| crate::index::check_name(name).is_none() && name == name.to_lowercase();
        let mut number = |key, most, default| options.number(key, 1..=most).unwrap_or(default) as usize;
        Self {
            most_bulk_documents: number("batch.size.max", 1_000_000, 2000),
            most_bulk_bytes: number("batch.size.max.bytes", 1 << 30, 5 << 20),
            most_requests: number("inflight.requests.max", 64, 4),
            most_document_bytes: number("record.size.max.bytes", 1 << 30, 10 << 20),
            hosts: read_hosts(options),
            credentials: read_credentials(options),
            ca: options.path("ssl.ca"),
            marker_index: options
                .text_where("marker.index", is_index, "write the name of an index, in lower case")
                .unwrap_or_else(|| "pipeline-markers".to_owned()),
            writer_name: WriterName::read(options, pipeline, '@'),
            place: options.place("type"),
            instance: Uuid::new_v4(),
            fence: Arc::default(),
        }
    }

    /// The name under which this sink has its marker and owns its indexes.
    pub(crate) fn writer(&self) -> String {
        self.writer_name.to_string()
    }
}

fn read_hosts(options: &mut Options) -> Vec<Url> {
    let Some(words) = options.require("hosts", "https://search:9200").words("hosts") else { return Vec::new() };
    let is_plain = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && url.has_host()
            && url.username().is_empty()
            && url.password().is_none()
            && url.query().is_none()
    };
    let hosts: Option<Vec<Url>> = words.iter().map(|word| Url::parse(word).ok().filter(is_plain)).collect();
    let hosts = hosts.unwrap_or_default();
    if hosts.is_empty() {
        // A URL may hold a password, so it is not quoted.
        let fix = "write each as `https://HOST:PORT`, and put a login in `username` and `password`";
        options.report("hosts", Problem::error("`hosts` has something that is not the plain URL of a node").fix(fix));
    } else if options.has("ssl.ca") && hosts.iter().any(|url| url.scheme() == "http") {
        options.report(
            "ssl.ca",
            Problem::error("with `http`, the certificate would not be checked").fix("write `https://` in `hosts`"),
        );
    }
    hosts
}

fn read_credentials(options: &mut Options) -> Credentials {
    if options.has("api-key") && options.has("username") {
        options.report("api-key", Problem::error("`api-key` and `username` are two logins").fix("remove one of them"));
    } else if options.has("password") && !options.has("username") {
        options.report("password", Problem::error("`password` needs `username`").fix("set both"));
    }
    match (options.secret("api-key"), options.text("username"), options.secret("password")) {
        (Some(key), ..) => Credentials::ApiKey(key),
        (None, Some(user), password) => Credentials::Basic { user, password: password.unwrap_or_default() },
        (None, None, _) => Credentials::None,
    }
}
