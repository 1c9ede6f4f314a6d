//! Parses the locations of objects and the addresses of servers.

/// How a message tells the user to write a location in a bucket.
pub const LOCATION_FORMS: &str =
    "s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or abfss://CONTAINER@ACCOUNT.dfs.core.windows.net/PREFIX";

const SCHEMES: [(&str, Store); 8] = [
    ("s3://", Store::S3),
    ("s3a://", Store::S3),
    ("s3n://", Store::S3),
    ("gs://", Store::Google),
    ("abfss://", Store::Azure),
    ("abfs://", Store::Azure),
    ("wasbs://", Store::Azure),
    ("wasb://", Store::Azure),
];

/// A kind of object store.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Store {
    S3,
    Azure,
    Google,
}

impl Store {
    /// The store as messages name it.
    pub fn name(self) -> &'static str {
        match self {
            Self::S3 => "S3",
            Self::Azure => "Azure Storage",
            Self::Google => "Google Cloud Storage",
        }
    }

    fn scheme(self) -> &'static str {
        match self {
            Self::S3 => "s3",
            Self::Azure => "abfss",
            Self::Google => "gs",
        }
    }
}

/// A bucket, or on Azure a container.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct BucketAddress {
    pub store: Store,
    /// On Azure, this is `CONTAINER@HOST`.
    pub name: String,
}

impl BucketAddress {
    /// Splits a location into its bucket and its key. Returns `None` if the location is not in an object store.
    pub fn parse(location: &str) -> Option<(Self, &str)> {
        let (store, name, key) = parts(location)?;
        Some((Self { store, name: name.to_owned() }, key))
    }

    /// Whether the name has the form that its store asks for. Such a name has no login in it, so messages can show it.
    pub fn is_valid(&self) -> bool {
        match self.store {
            Store::S3 | Store::Google => is_plain(&self.name),
            Store::Azure => self.name.split_once('@').is_some_and(|(name, host)| is_plain(name) && is_plain(host)),
        }
    }

    /// The bucket as people write it, such as `s3://lake`.
    pub fn url(&self) -> String {
        format!("{}://{}", self.store.scheme(), self.name)
    }
}

fn is_plain(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|character| character.is_ascii_alphanumeric() || ".-_".contains(character))
}

fn parts(location: &str) -> Option<(Store, &str, &str)> {
    let (store, rest) = SCHEMES.iter().find_map(|(scheme, store)| Some((*store, location.strip_prefix(*scheme)?)))?;
    let (name, key) = rest.split_once('/').unwrap_or((rest, ""));
    Some((store, name, key))
}

/// Splits a location into its bucket's name and its key. Returns `None` if the location is not in an object store.
pub fn split(location: &str) -> Option<(&str, &str)> {
    parts(location).map(|(_, name, key)| (name, key))
}

/// Whether the text is an HTTP or HTTPS address with no login in it, so that messages can show it.
pub fn is_web_address(text: &str) -> bool {
    let Ok(url) = url::Url::parse(text) else { return false };
    let has_login = !url.username().is_empty() || url.password().is_some();
    matches!(url.scheme(), "http" | "https") && !has_login && !text.contains(' ')
}
