//! Reads the `catalog.properties.*` keys, which are named as in Iceberg's Java library, and connects to the catalog.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pipeline_api::{Code, Error, KeyKind, Options, Problem, Result, Secret, Value};
use pipeline_s3::S3Settings;

use super::contract::Catalog;
use super::glue::{GlueConfig, GlueMetastore};
use super::hadoop::HadoopCatalog;
use super::hive::{HiveConfig, HiveMetastore};
use super::metastore::MetastoreCatalog;
use super::rest::{RestCatalog, RestConfig};
use super::sql::{Database, JdbcLogin, PostgresDatabase, PostgresUrl, SqlCatalog, SqliteDatabase, WhenMissing};
use crate::storage::{TableStorage, read_cloud_options};

pub const WAREHOUSE: &str = "catalog.properties.warehouse";
const TYPE: &str = "catalog.properties.type";
const CLASS: &str = "catalog.properties.catalog-impl";
const TYPE_NAMES: &str = "rest, jdbc, hadoop, hive and glue";
const URI: &str = "catalog.properties.uri";
/// The SQLite file of a local warehouse for which the pipeline file names no catalog.
const EMBEDDED_FILE: &str = "catalog.db";

#[derive(Debug, Clone)]
pub struct CatalogConfig {
    backend: Backend,
    /// The name of a SQL catalog. Readers must open the catalog under this name.
    name: String,
    /// A local path, or a URL on S3. It is empty for a REST catalog, which has its own.
    warehouse: PathBuf,
    s3: S3Settings,
    /// The catalog in words, with local paths as they are from the file's folder.
    pub destination: String,
}

#[derive(Debug, Clone)]
enum Backend {
    Sqlite(PathBuf),
    Postgres(PostgresUrl),
    Hadoop,
    Hive(HiveConfig),
    Glue(Box<GlueConfig>),
    Rest(Box<RestConfig>),
}

/// This stands in where the options are wrong. That has been reported, so nothing connects to it.
const INVALID_BACKEND: Backend = Backend::Hadoop;

#[derive(Clone, Copy, PartialEq)]
enum CatalogType {
    Rest,
    Jdbc,
    Hadoop,
    Hive,
    Glue,
}

impl CatalogConfig {
    pub fn read(options: &mut Options) -> Self {
        let s3 = read_s3(options);
        let catalog_type = read_type(options);
        let aws_login = s3.login();
        let rest = RestConfig::read(options, &aws_login);
        let glue = GlueConfig::read(options, &aws_login);
        let login = JdbcLogin {
            user: options.secret("catalog.properties.jdbc.user"),
            password: options.secret("catalog.properties.jdbc.password"),
        };
        let name = options.text("catalog.properties.name").unwrap_or_else(|| "pipeline".to_owned());

        let config = if catalog_type == Some(CatalogType::Rest) {
            let rest = rest.with_address(options, URI, WAREHOUSE);
            Self {
                destination: rest.describe(),
                backend: Backend::Rest(Box::new(rest)),
                name,
                warehouse: PathBuf::new(),
                s3,
            }
        } else {
            let warehouse = read_warehouse(options);
            let destination = format!("the Iceberg warehouse {}", options.as_written(&warehouse));
            let backend = read_backend(options, catalog_type, &warehouse, login, glue);
            refuse_keys(options, &RestConfig::KEYS, "REST");
            Self { backend, name, warehouse, s3, destination }
        };
        if catalog_type != Some(CatalogType::Glue) {
            refuse_keys(options, &GlueConfig::KEYS, "Glue");
        }
        options.refuse(&["catalog.properties."]);
        config
    }

    /// Returns `None` if the catalog says where files go, or if they go to S3.
    pub fn local_warehouse(&self) -> Option<&Path> {
        let is_remote = matches!(self.backend, Backend::Rest(_)) || is_on_s3(&self.warehouse);
        if is_remote { None } else { Some(&self.warehouse) }
    }

    pub fn has_local_files(&self) -> bool {
        matches!(self.backend, Backend::Sqlite(_)) || self.local_warehouse().is_some()
    }

    /// Connects to the catalog, and creates it if it is missing.
    pub async fn open(&self) -> Result<Arc<dyn Catalog>> {
        if let Some(folder) = self.local_warehouse() {
            std::fs::create_dir_all(folder).map_err(|cause| Error::io("create", folder, cause))?;
        }
        let catalog = self.connect(WhenMissing::Create).await?;
        catalog.ok_or_else(|| Error::new(Code::Internal, format!("{} cannot be created", self.destination)))
    }

    /// Connects to the catalog and changes nothing. Returns `None` if it does not exist yet.
    pub async fn find(&self) -> Result<Option<Arc<dyn Catalog>>> {
        self.connect(WhenMissing::Leave).await
    }

    async fn connect(&self, when_missing: WhenMissing) -> Result<Option<Arc<dyn Catalog>>> {
        tracing::debug!("connecting to {}", self.destination);
        let warehouse = match self.local_warehouse() {
            Some(folder) => format!("file://{}", absolute(folder)?.display()),
            None => self.warehouse.to_string_lossy().into_owned(),
        };
        let storage = TableStorage::new(&self.s3);
        let in_catalog = |error: Error| error.within(format!("the catalog of {}", self.destination));

        let database: Box<dyn Database> = match &self.backend {
            Backend::Rest(config) => {
                return Ok(Some(Arc::new(RestCatalog::connect(config, &self.s3).await?)));
            }
            Backend::Hadoop => return Ok(Some(Arc::new(HadoopCatalog { warehouse, storage }))),
            Backend::Hive(config) => {
                return Ok(Some(Arc::new(MetastoreCatalog::new(HiveMetastore::new(config), warehouse, storage))));
            }
            Backend::Glue(config) => {
                return Ok(Some(Arc::new(MetastoreCatalog::new(GlueMetastore::new(config)?, warehouse, storage))));
            }
            Backend::Sqlite(file) if when_missing == WhenMissing::Leave && !file.exists() => {
                return Ok(None);
            }
            Backend::Sqlite(file) => Box::new(SqliteDatabase::open(&absolute(file)?).map_err(in_catalog)?),
            Backend::Postgres(url) => Box::new(PostgresDatabase::connect(url).await.map_err(in_catalog)?),
        };

        let repairs_hints = when_missing == WhenMissing::Create;
        let catalog = SqlCatalog { database, name: self.name.clone(), warehouse, storage, repairs_hints };
        if catalog.find_own_tables(when_missing).await.map_err(in_catalog)? {
            Ok(Some(Arc::new(catalog)))
        } else {
            Ok(None)
        }
    }
}

fn absolute(path: &Path) -> Result<PathBuf> {
    path.canonicalize().or_else(|_| std::path::absolute(path)).map_err(|cause| Error::io("open", path, cause))
}

fn is_on_s3(warehouse: &Path) -> bool {
    pipeline_s3::split(&warehouse.to_string_lossy()).is_some()
}

fn read_s3(options: &mut Options) -> S3Settings {
    let session_token = options.secret("catalog.properties.s3.session-token");
    let keys = [
        "catalog.properties.s3.endpoint",
        "catalog.properties.client.region",
        "catalog.properties.s3.access-key-id",
        "catalog.properties.s3.secret-access-key",
    ];
    let settings = S3Settings { session_token, ..S3Settings::read(options, keys) };
    let settings = read_cloud_options(options, settings);

    // These tune the Java library, and mean nothing here.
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
    settings
}

fn read_type(options: &mut Options) -> Option<CatalogType> {
    let names = KeyKind::Choice(["rest", "jdbc", "sql", "hadoop", "hive", "glue"].map(str::to_owned).into());
    let by_name = options.parsed(TYPE, names, parse_type);
    let by_class = options.parsed(CLASS, KeyKind::Text, parse_type);
    by_name.or(by_class)
}

fn parse_type(text: &str) -> Result<CatalogType, String> {
    match text.to_lowercase().as_str() {
        "rest" | "org.apache.iceberg.rest.restcatalog" => Ok(CatalogType::Rest),
        "jdbc" | "sql" | "org.apache.iceberg.jdbc.jdbccatalog" => Ok(CatalogType::Jdbc),
        "hadoop" | "org.apache.iceberg.hadoop.hadoopcatalog" => Ok(CatalogType::Hadoop),
        "hive" | "org.apache.iceberg.hive.hivecatalog" => Ok(CatalogType::Hive),
        "glue" | "org.apache.iceberg.aws.glue.gluecatalog" => Ok(CatalogType::Glue),
        other => Err(format!("a {other:.80} catalog is not supported in this release, which has {TYPE_NAMES}")),
    }
}

fn read_warehouse(options: &mut Options) -> PathBuf {
    if let Some(node) = options.node(WAREHOUSE)
        && let Value::Text { text, .. } = &node.value
        && text.contains("://")
        && !text.starts_with("file:")
    {
        if !pipeline_s3::BucketAddress::parse(text).is_some_and(|(bucket, _)| bucket.is_valid()) {
            let problem = Problem::error("the warehouse is not a location that this release can write");
            options.report(WAREHOUSE, problem.fix(format!("name a local folder, or {}", pipeline_s3::LOCATION_FORMS)));
            return PathBuf::new();
        }
        return text.trim_end_matches('/').into();
    }
    options.require(WAREHOUSE, "./warehouse").path(WAREHOUSE).unwrap_or_default()
}

/// Reads where a catalog other than a REST catalog keeps its list of tables.
fn read_backend(
    options: &mut Options,
    catalog_type: Option<CatalogType>,
    warehouse: &Path,
    login: JdbcLogin,
    glue: GlueConfig,
) -> Backend {
    if catalog_type == Some(CatalogType::Hive) {
        return Backend::Hive(HiveConfig::read(options, URI));
    }
    let uri = options.secret(URI);
    match catalog_type {
        Some(CatalogType::Jdbc) => read_database(options, uri, login),
        Some(CatalogType::Glue) => Backend::Glue(Box::new(glue)),
        Some(_) => Backend::Hadoop,
        None if options.has(TYPE) || options.has(CLASS) => INVALID_BACKEND,
        None => {
            if is_on_s3(warehouse) || uri.is_some() {
                let problem = Problem::error("only a local warehouse with no `uri` has an embedded catalog");
                options.report(WAREHOUSE, problem.fix(format!("set `{TYPE}` to rest, jdbc, hadoop, hive or glue")));
            }
            Backend::Sqlite(warehouse.join(EMBEDDED_FILE))
        }
    }
}

fn read_database(options: &mut Options, uri: Option<Secret>, login: JdbcLogin) -> Backend {
    options.require(URI, "jdbc:postgresql://HOST/DATABASE");
    let Some(uri) = uri else {
        return INVALID_BACKEND;
    };
    let uri = uri.expose().trim_start_matches("jdbc:");

    if let Some(path) = uri.strip_prefix("sqlite:") {
        // SQLAlchemy puts three slashes before a path.
        return Backend::Sqlite(options.folder().join(path.strip_prefix("///").unwrap_or(path)));
    }

    let Some(url) = PostgresUrl::parse(uri, login) else {
        let problem = Problem::error("a SQL catalog can be on SQLite or PostgreSQL");
        options.report(URI, problem.fix("write jdbc:sqlite:FILE or jdbc:postgresql://HOST/DATABASE"));
        return INVALID_BACKEND;
    };
    if url.has_unknown_parameter() {
        let problem = Problem::error(format!("`{URI}` has a parameter that is not supported"));
        options.report(URI, problem.fix(format!("it can have ssl, {}", PostgresUrl::PARAMETERS.join(", "))));
    }
    Backend::Postgres(url)
}

/// Reports the first of these keys that the file has. They are for another type of catalog than the file's.
fn refuse_keys(options: &mut Options, keys: &[&str], type_name: &str) {
    if let Some(key) = keys.iter().copied().find(|key| options.has(key)) {
        let problem = Problem::error(format!("`{key}` is for a {type_name} catalog"));
        options.report(key, problem.fix(format!("set `{TYPE}: {}`", type_name.to_lowercase())));
    }
}
