//! A type as the source tells it to a sink of the same kind.

use pipeline_api::NativeType;
use tokio_postgres::types::Type;

pub const PRODUCT: &str = "postgresql";

/// Oids differ between databases, so a type goes by its name.
pub struct Native {
    /// It is quoted as SQL needs it, and may be followed by a size.
    pub name: String,
    pub typmod: i32,
}

impl Native {
    /// `written` counts only for a type that is not built in.
    pub fn of(oid: u32, typmod: i32, written: &str) -> Self {
        let name = Type::from_oid(oid).map_or_else(|| written.to_owned(), |ty| format!("pg_catalog.\"{}\"", ty.name()));
        Self { name, typmod }
    }

    pub fn read(native: &NativeType) -> Option<Self> {
        let (typmod, name) = native.declaration.split_once(' ').filter(|_| native.product == PRODUCT)?;
        Some(Self { name: name.to_owned(), typmod: typmod.parse().ok()? }).filter(|_| !name.is_empty())
    }
}

impl From<Native> for NativeType {
    fn from(native: Native) -> Self {
        Self { product: PRODUCT.to_owned(), declaration: format!("{} {}", native.typmod, native.name) }
    }
}
