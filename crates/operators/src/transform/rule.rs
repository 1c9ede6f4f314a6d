//! A `transform` block, and the part of it that windows and joins have too.

use std::collections::BTreeSet;

use pipeline_api::{Options, Place, Problem, Selector};
use pipeline_expressions::{Item, Scope, Sql, Syntax, Zone, parse_expression, parse_projection};

#[derive(Debug, Clone)]
pub struct Rule {
    pub projection: Option<Sql<Vec<Item>>>,
    pub filter: Option<Sql<Syntax>>,
    pub keys: Option<Vec<String>>,
    pub partition_keys: Vec<String>,
    pub is_soft_delete: bool,
    /// Of `primary-keys`, `partition-keys` and the block.
    pub places: [Place; 3],
    /// An option of it could not be read.
    pub is_broken: bool,
}

pub struct TransformRule {
    pub tables: Selector,
    pub place: Place,
    pub rule: Rule,
}

impl TransformRule {
    pub fn read(options: &mut Options, zone: Zone) -> Option<Self> {
        let tables = options.require("source-table", "public.orders").selector("source-table");
        let is_soft_delete = options.choice("converter-after-transform", &[("SOFT_DELETE", ())]).is_some();
        let rule = Rule { is_soft_delete, ..Rule::read(options, "filter", zone) };
        options.node("description");
        options.ignore(&["table-options", "table-options.delimiter"]);
        Some(Self { tables: tables?, place: options.place("source-table"), rule })
    }
}

impl Rule {
    /// Whatever can be told of its expressions without a table is reported here.
    pub fn read(options: &mut Options, filter_key: &'static str, zone: Zone) -> Self {
        let projection = Sql::read(options, "projection", parse_projection);
        let filter = Sql::read(options, filter_key, parse_expression);
        let scope = Scope::open(zone);
        let mut problems = Vec::new();
        for (projection, item) in projection.iter().flat_map(|sql| sql.value.iter().map(move |item| (sql, item))) {
            if let Item::Named(_, syntax) = item {
                projection.report(scope.compile(syntax), &mut problems);
            }
        }
        if let Some(filter) = &filter {
            filter.report(scope.compile_condition(&filter.value), &mut problems);
        }
        problems.into_iter().for_each(|problem| options.push(problem));
        let mut names =
            |key| options.words(key).map(|names| names.iter().map(|name| name.replace('`', "")).collect::<Vec<_>>());
        let (keys, partition_keys) = (names("primary-keys"), names("partition-keys").unwrap_or_default());
        if keys.as_ref().is_some_and(Vec::is_empty) {
            options
                .report("primary-keys", Problem::error("`primary-keys` names no column").fix("name one, or remove it"));
        }
        let is_lost = |key, is_read: bool| options.has(key) && !is_read;
        Self {
            is_broken: is_lost("projection", projection.is_some())
                || is_lost(filter_key, filter.is_some())
                || is_lost("primary-keys", keys.is_some()),
            projection,
            filter,
            keys,
            partition_keys,
            is_soft_delete: false,
            places: ["primary-keys", "partition-keys", ""].map(|key| options.place(key)),
        }
    }

    pub fn items(&self) -> &[Item] {
        self.projection.as_ref().map_or(&[Item::All], |projection| &projection.value)
    }

    /// The named items. Of two with one name, the later counts.
    pub fn named(&self) -> impl Iterator<Item = (&String, &Syntax)> {
        self.items()
            .iter()
            .filter_map(|item| if let Item::Named(name, syntax) = item { Some((name, &**syntax)) } else { None })
    }

    /// All that its rows depend on, as text. It is empty if it changes nothing. Stored digests are made of it.
    pub fn recipe(&self) -> String {
        let filter = self.filter.as_ref().map(|filter| filter.value.canonical()).unwrap_or_default();
        let keys = self.keys.as_ref().map(|keys| keys.join(",")).unwrap_or_default();
        let recipe = format!("{};{filter};{keys};{}", canonical_items(self.items().iter(), true), self.is_soft_delete);
        if recipe == "*;;;false" { String::new() } else { recipe }
    }

    /// Every name that its expressions read.
    pub fn names(&self) -> BTreeSet<String> {
        self.named()
            .map(|(_, syntax)| syntax)
            .chain(self.filter.as_ref().map(|filter| &filter.value))
            .flat_map(Syntax::names)
            .collect()
    }
}

pub fn canonical_items<'a>(items: impl Iterator<Item = &'a Item>, with_names: bool) -> String {
    let text = |item: &Item| match item {
        Item::All => "*".to_owned(),
        Item::Named(name, syntax) if with_names => format!("{} AS `{name}`", syntax.canonical()),
        Item::Named(_, syntax) => syntax.canonical(),
    };
    items.map(text).collect::<Vec<_>>().join(",")
}
