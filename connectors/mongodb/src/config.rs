//! The `source` block of type `mongodb`.

use pipeline_api::{Options, Place, TableId};
use pipeline_cdc::CaptureOptions;

use crate::client::Address;
use crate::declaration::Declaration;
use crate::document::JsonMode;
use crate::help;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Startup {
    Initial,
    LatestOffset,
    Snapshot,
}

#[derive(Debug, Clone)]
pub struct MongodbConfig {
    pub(crate) address: Address,
    pub(crate) capture: CaptureOptions,
    declarations: Vec<Declaration>,
    pub(crate) json_mode: JsonMode,
    pub(crate) startup: Startup,
    pub(crate) place: Place,
}

impl MongodbConfig {
    pub fn read(options: &mut Options) -> Self {
        options.require("tables", "shop.orders");
        let (mut tables, declarations) = options.patterns_or_blocks("tables", Declaration::read);
        for declaration in &declarations {
            tables.extend(&declaration.tables);
        }
        let json_modes = [("relaxed", JsonMode::Relaxed), ("canonical", JsonMode::Canonical)];
        let startups =
            [("initial", Startup::Initial), ("latest-offset", Startup::LatestOffset), ("snapshot", Startup::Snapshot)];
        let config = Self {
            address: Address::read(options),
            capture: CaptureOptions::read_without_columns(options, tables),
            declarations,
            json_mode: options.choice("json.mode", &json_modes).unwrap_or(JsonMode::Relaxed),
            startup: options.choice("scan.startup.mode", &startups).unwrap_or(Startup::Initial),
            place: options.place("type"),
        };
        options.explain(help::SOURCE);
        options.refuse_with(
            &["columns", "columns.exclude", "text-columns", "type-mapping"],
            "declare the fields that you want in `tables`, as `- {name: shop.orders, columns: \"_id STRING, total DOUBLE\"}`",
        );
        options.refuse_with(&["hosts", "hostname", "port", "connection.options", "scheme"], "put it into `uri`");
        options.refuse_with(&["database", "collection"], "name the collections in `tables`, as `shop.orders`");
        config
    }

    pub(crate) fn takes_snapshots(&self) -> bool {
        self.startup != Startup::LatestOffset
    }

    pub(crate) fn declaration(&self, id: &TableId) -> Option<&Declaration> {
        self.declarations.iter().find(|declaration| declaration.tables.matches(id))
    }

    /// The database that every pattern names, if there is one. Its letter case may differ from the server's.
    pub(crate) fn only_database(&self) -> Option<&str> {
        let patterns = self.capture.tables.patterns();
        let mut names = patterns.iter().map(|pattern| pattern.literal(pattern.parts.len().checked_sub(2)?));
        let first = names.next()??;
        names.all(|name| name.is_some_and(|name| name.eq_ignore_ascii_case(first))).then_some(first)
    }

    /// Whether the collection would show whole documents, in a file that gives other collections columns.
    pub fn lacks_declaration(&self, id: &TableId) -> bool {
        !self.declarations.is_empty() && self.declaration(id).is_none()
    }

    /// The names of the collections, if no pattern has a wildcard for them.
    pub(crate) fn collection_names(&self) -> Option<Vec<&str>> {
        self.capture.tables.patterns().iter().map(|pattern| pattern.literal(pattern.parts.len() - 1)).collect()
    }
}
