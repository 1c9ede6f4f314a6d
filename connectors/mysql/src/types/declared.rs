//! The types that a table map does not show.

use serde::{Deserialize, Serialize};

/// A type that the binlog does not tell from a plainer one. It is known from the catalog, or from logged DDL.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeclaredType {
    /// TINYINT(1).
    Boolean,
    /// This and the next two are MariaDB's, and are logged as BINARY.
    Uuid,
    Inet4,
    Inet6,
    /// It is logged as the bytes of its floats.
    Vector,
}

impl DeclaredType {
    /// Recognises one in a type's SQL, which must be in lower case.
    pub fn of(sql_type: &str) -> Option<Self> {
        match sql_type {
            "tinyint(1)" | "bool" | "boolean" => Some(Self::Boolean),
            "uuid" => Some(Self::Uuid),
            "inet4" => Some(Self::Inet4),
            "inet6" => Some(Self::Inet6),
            _ if sql_type == "vector" || sql_type.starts_with("vector(") => Some(Self::Vector),
            _ => None,
        }
    }
}
