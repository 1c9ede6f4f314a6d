//! How a spool holds what a source has handed to the engine.

use std::sync::Arc;

use pipeline_api::{Event, Result, TableSchema, UnreadableRecord};
use serde::{Deserialize, Serialize};

use crate::stored_event::{Kind, read_line, write_line, write_rows};

pub enum Spooled {
    Event(Event),
    Unreadable(UnreadableRecord),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Event { schema: Arc<TableSchema>, kind: Kind },
    Unreadable(UnreadableRecord),
}

impl Spooled {
    pub fn encode(self) -> Result<Vec<u8>> {
        match self {
            Self::Unreadable(record) => write_line(&Line::Unreadable(record)),
            Self::Event(event) => {
                let schema = event.schema().clone();
                let (kind, rows) = Kind::of(event);
                let mut bytes = write_line(&Line::Event { schema, kind })?;
                write_rows(&mut bytes, rows)?;
                Ok(bytes)
            }
        }
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        match read_line(bytes)? {
            (Line::Event { schema, kind }, rows) => kind.into_event(schema, rows).map(Self::Event),
            (Line::Unreadable(record), _) => Ok(Self::Unreadable(record)),
        }
    }
}
