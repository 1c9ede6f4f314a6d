//! The `catalog.properties.*` keys, which are named as in Iceberg's Java library.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pipeline_api::{Error, KeyKind, Options, Problem, Result, Secret, Value};
use pipeline_s3::S3Settings;

use super::hadoop::Hadoop;
use super::rest::{Rest, RestConfig};
use super::{Catalog, sql};
use crate::storage::Files;

const TYPE: &str = "catalog.properties.type";
const CLASS: &str = "catalog.properties.catalog-impl";
const URI: &str = "catalog.properties.uri";
pub const WAREHOUSE: &str = "catalog.properties.warehouse";
const EMBEDDED_FILE: &str = "catalog.db";

#[derive(Debug, Clone)]
enum Kind {
    Sqlite(PathBuf),
    Postgres(Secret),
    Hadoop,
    Rest(RestConfig),
}

#[derive(Debug, Clone)]
pub struct CatalogConfig {
    kind: Kind,
    /// Of a SQL catalog. Readers must open it under this name.
    name: String,
    /// A local path, or a URL on S3. A REST catalog has its own.
    warehouse: PathBuf,
    s3: S3Settings,
    /// In words, with local paths from the file's folder.
    pub destination: String,
}

impl CatalogConfig {
    pub fn read(options: &mut Options) -> Self {
        let keys = [
            "catalog.properties.s3.endpoint",
            "catalog.properties.client.region",
            "catalog.properties.s3.access-key-id",
            "catalog.properties.s3.secret-access-key",
        ];
        let s3 = S3Settings {
            session_token: options.secret("catalog.properties.s3.session-token"),
            ..S3Settings::read(options, keys)
        };
        options.ignore(&[
            "catalog.properties.io-impl",
            "catalog.properties.cache-enabled",
            "catalog.properties.clients",
            "catalog.properties.jdbc.schema-version",
        ]);
        let path_style = "catalog.properties.s3.path-style-access";
        if options.flag(path_style) == Some(false) {
            options.report(path_style, Problem::note("buckets are always addressed by path"));
        }
        let kind = read_type(options);
        let rest = RestConfig::read(options);
        let mut config = Self {
            kind: Kind::Hadoop,
            name: "pipeline".to_owned(),
            warehouse: PathBuf::new(),
            s3,
            destination: String::new(),
        };
        let login = ["catalog.properties.jdbc.user", "catalog.properties.jdbc.password"].map(|key| options.secret(key));
        config.name = options.text("catalog.properties.name").unwrap_or(config.name);
        if kind == Some("rest") {
            let uri = options.require(URI, "https://catalog.example").text_where(
                URI,
                pipeline_s3::is_web_address,
                "write an http or https address, with no login in it",
            );
            let warehouse = options.text(WAREHOUSE);
            let uri = uri.unwrap_or_default().trim_end_matches('/').to_owned();
            config.destination = format!(
                "the Iceberg catalog at {uri}{}",
                warehouse.iter().map(|name| format!(", warehouse {name}")).collect::<String>()
            );
            config.kind = Kind::Rest(RestConfig { uri, warehouse, ..rest });
        } else {
            let on_s3 = options
                .node(WAREHOUSE)
                .and_then(|node| if let Value::Text { text, .. } = &node.value { Some(text.clone()) } else { None })
                .filter(|text| pipeline_s3::split(text).is_some());
            let is_local = on_s3.is_none();
            config.warehouse = on_s3
                .map(|url| url.trim_end_matches('/').into())
                .or_else(|| options.require(WAREHOUSE, "./warehouse").path(WAREHOUSE))
                .unwrap_or_default();
            config.destination = format!("the Iceberg warehouse {}", options.as_written(&config.warehouse));
            let uri = options.secret(URI);
            config.kind = match kind {
                Some("jdbc") => read_database(options.require(URI, "jdbc:postgresql://HOST/DATABASE"), uri, login),
                Some(_) => Kind::Hadoop,
                None if options.has(TYPE) || options.has(CLASS) => Kind::Hadoop,
                None => {
                    if !is_local || uri.is_some() {
                        let problem = Problem::error("only a local warehouse with no `uri` has an embedded catalog");
                        options.report(WAREHOUSE, problem.fix(format!("set `{TYPE}` to rest, jdbc or hadoop")));
                    }
                    Kind::Sqlite(config.warehouse.join(EMBEDDED_FILE))
                }
            };
            if let Some(key) = RestConfig::KEYS.into_iter().find(|key| options.has(key)) {
                options.report(
                    key,
                    Problem::error(format!("`{key}` is for a REST catalog")).fix(format!("set `{TYPE}: rest`")),
                );
            }
        }
        options.refuse(&["catalog.properties."]);
        config
    }

    /// `None` if the catalog says where files go, or they go to S3.
    pub fn local_warehouse(&self) -> Option<&Path> {
        let is_remote =
            matches!(self.kind, Kind::Rest(_)) || pipeline_s3::split(&self.warehouse.to_string_lossy()).is_some();
        (!is_remote).then_some(&self.warehouse)
    }

    pub fn has_local_files(&self) -> bool {
        matches!(self.kind, Kind::Sqlite(_)) || self.local_warehouse().is_some()
    }

    /// Creates it if it is missing.
    pub async fn open(&self) -> Result<Arc<dyn Catalog>> {
        if let Some(folder) = self.local_warehouse() {
            std::fs::create_dir_all(folder).map_err(|cause| Error::io("create", folder, cause))?;
        }
        self.connect(true).await?.ok_or_else(|| Error::fatal(format!("{} cannot be created", self.destination)))
    }

    /// Changes nothing. `None` if it does not exist yet.
    pub async fn find(&self) -> Result<Option<Arc<dyn Catalog>>> {
        self.connect(false).await
    }

    async fn connect(&self, creates: bool) -> Result<Option<Arc<dyn Catalog>>> {
        let absolute = |path: &Path| {
            path.canonicalize().or_else(|_| std::path::absolute(path)).map_err(|cause| Error::io("open", path, cause))
        };
        let warehouse = match self.local_warehouse() {
            Some(folder) => format!("file://{}", absolute(folder)?.display()),
            None => self.warehouse.to_string_lossy().into_owned(),
        };
        let files = Files::new(&self.s3);
        let uri = match &self.kind {
            Kind::Rest(config) => return Ok(Some(Arc::new(Rest::connect(config, &self.s3).await?))),
            Kind::Hadoop => return Ok(Some(Arc::new(Hadoop { warehouse, files }))),
            Kind::Sqlite(file) if !creates && !file.exists() => return Ok(None),
            Kind::Sqlite(file) => {
                let url = url::Url::from_file_path(absolute(file)?)
                    .map_err(|()| Error::io("open", file, "not a local path"))?;
                format!("sqlite://{}?mode=rwc", url.path())
            }
            Kind::Postgres(uri) => uri.expose().to_owned(),
        };
        let catalog = sql::Sql::connect(&uri, &self.name, warehouse, files, creates)
            .await
            .map_err(|error| error.within(format!("the catalog of {}", self.destination)))?;
        Ok(catalog.map(|catalog| Arc::new(catalog) as _))
    }
}

fn read_type(options: &mut Options) -> Option<&'static str> {
    let known = |text: &str| match text.to_lowercase().as_str() {
        "rest" | "org.apache.iceberg.rest.restcatalog" => Ok("rest"),
        "jdbc" | "sql" | "org.apache.iceberg.jdbc.jdbccatalog" => Ok("jdbc"),
        "hadoop" | "org.apache.iceberg.hadoop.hadoopcatalog" => Ok("hadoop"),
        other => {
            Err(format!("a {other:.80} catalog is not supported in this release, which has rest, jdbc and hadoop"))
        }
    };
    let names = KeyKind::Choice(["rest", "jdbc", "sql", "hadoop"].map(str::to_owned).into());
    let [kind, class] = [options.parsed(TYPE, names, known), options.parsed(CLASS, KeyKind::Text, known)];
    kind.or(class)
}

fn read_database(options: &mut Options, uri: Option<Secret>, [user, password]: [Option<Secret>; 2]) -> Kind {
    let Some(uri) = uri.as_ref().map(|uri| uri.expose().trim_start_matches("jdbc:")) else { return Kind::Hadoop };
    if let Some(path) = uri.strip_prefix("sqlite:") {
        // SQLAlchemy puts three slashes before a path.
        return Kind::Sqlite(options.folder().join(path.strip_prefix("///").unwrap_or(path)));
    }
    let Some(mut url) = url::Url::parse(uri).ok().filter(|url| matches!(url.scheme(), "postgresql" | "postgres"))
    else {
        let problem = Problem::error("a SQL catalog can be on SQLite or PostgreSQL");
        options.report(URI, problem.fix("write jdbc:sqlite:FILE or jdbc:postgresql://HOST/DATABASE"));
        return Kind::Hadoop;
    };
    for (name, value) in
        [("user", user), ("password", password)].into_iter().filter_map(|(name, value)| Some((name, value?)))
    {
        url.query_pairs_mut().append_pair(name, value.expose());
    }
    // The driver here passes over what it does not know, and checks a certificate only where the mode says so.
    let mut pairs: BTreeMap<String, String> = url.query_pairs().into_owned().collect();
    if pairs.remove("ssl").is_some_and(|value| value != "false") || pairs.contains_key("sslrootcert") {
        let mode = pairs.entry("sslmode".to_owned()).or_insert_with(|| "verify-full".to_owned());
        if mode == "require" {
            "verify-ca".clone_into(mode);
        }
    }
    let known = ["user", "password", "sslmode", "sslrootcert", "sslcert", "sslkey", "options"];
    if pairs.keys().any(|name| !known.contains(&name.as_str())) {
        options.report(
            URI,
            Problem::error(format!("`{URI}` has a parameter that is not supported"))
                .fix(format!("it can have ssl, {}", known.join(", "))),
        );
    }
    url.query_pairs_mut().clear().extend_pairs(pairs);
    Kind::Postgres(String::from(url).into())
}
