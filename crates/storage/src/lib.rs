//! Where state, savepoints and Paimon's tables are kept: a local folder, or a prefix in a bucket. Every call blocks.

mod bucket;
mod local;
mod location;
mod options;
mod remote;

pub use bucket::Bucket;
pub use local::{PARTIAL, blocking, create_folder, sync_name, unless_missing};
pub use location::Location;
pub use options::read_bucket_options;
pub use pipeline_s3::S3Settings;
