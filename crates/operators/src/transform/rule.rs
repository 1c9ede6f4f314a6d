//! A `transform` block, and the part of it that operators have too.

use std::collections::BTreeSet;

use pipeline_api::{Options, Place, Problem, Selector, TableId};
use pipeline_expressions::{Dialect, Item, Scope, Sql, Syntax, Zone, parse_expression, parse_projection};

use super::branch::{BranchRule, Unnest};
use crate::help;

pub struct TransformRule {
    pub tables: Selector,
    pub place: Place,
    pub rule: Rule,
}

/// A projection, a filter and keys.
#[derive(Debug, Clone)]
pub struct Rule {
    pub projection: Option<Sql<Vec<Item>>>,
    pub filter: Option<Sql<Syntax>>,
    pub keys: Option<Vec<String>>,
    pub partition_keys: Vec<String>,
    pub is_soft_delete: bool,
    pub block_place: Place,
    pub keys_place: Place,
    pub partition_keys_place: Place,
    /// One of the options could not be read, and has been reported.
    pub is_broken: bool,
}

/// A `transform` block.
pub enum TransformBlock {
    /// It changes a table of the source in its place.
    Unnamed(TransformRule),
    Named(BranchRule),
}

impl TransformBlock {
    pub fn read(options: &mut Options, dialect: &Dialect) -> Option<Self> {
        options.explain(help::TRANSFORM);
        let is_named = options.has("name");
        let dialect = &if is_named { dialect.own_blocks() } else { dialect.clone() };
        let name: Option<TableId> = options.table_id("name");
        let tables = options.require("source-table", "public.orders").selector("source-table");
        let unnest = Unnest::read(options, dialect);
        let is_soft_delete = options.choice("converter-after-transform", &[("SOFT_DELETE", ())]).is_some();
        let rule = Rule { is_soft_delete, ..Rule::read(options, "filter", dialect) };
        options.node("description");
        options.ignore(&["table-options", "table-options.delimiter"]);

        let place = options.place("source-table");
        if options.has("unnest") {
            options.require("name", "lines");
        }
        if !is_named {
            return Some(Self::Unnamed(TransformRule { tables: tables?, place, rule }));
        }
        if is_soft_delete {
            let problem = Problem::error("a transform with a `name` has no soft deletes");
            options.report("converter-after-transform", problem.fix("use the Iceberg sink's `sink.mode: soft-delete`"));
        }
        let unnest = if options.has("unnest") { Some(unnest?) } else { None };
        Some(Self::Named(BranchRule {
            name: name?,
            name_place: options.place("name"),
            tables: tables?,
            place,
            unnest,
            rule,
        }))
    }
}

impl Rule {
    /// This reports whatever can be told of the expressions without a table.
    pub fn read(options: &mut Options, filter_key: &'static str, dialect: &Dialect) -> Self {
        options.explain(help::RULE);
        let projection = dialect.read(options, "projection", parse_projection);
        let filter = dialect.read(options, filter_key, parse_expression);
        for problem in check_without_table(projection.as_ref(), filter.as_ref(), dialect.zone) {
            options.push(problem);
        }

        let keys = read_column_names(options, "primary-keys");
        let partition_keys = read_column_names(options, "partition-keys").unwrap_or_default();
        if keys.as_ref().is_some_and(Vec::is_empty) {
            options
                .report("primary-keys", Problem::error("`primary-keys` names no column").fix("name one, or remove it"));
        }

        let is_broken = (options.has("projection") && projection.is_none())
            || (options.has(filter_key) && filter.is_none())
            || (options.has("primary-keys") && keys.is_none());
        Self {
            projection,
            filter,
            keys,
            partition_keys,
            is_soft_delete: false,
            block_place: options.place(""),
            keys_place: options.place("primary-keys"),
            partition_keys_place: options.place("partition-keys"),
            is_broken,
        }
    }

    pub fn items(&self) -> &[Item] {
        self.projection.as_ref().map_or(Item::EVERY_COLUMN, |projection| &projection.value)
    }

    /// The names in the projection's `EXCEPT` lists. No `*` of it passes these on.
    pub fn excepted(&self) -> impl Iterator<Item = &String> {
        self.items().iter().flat_map(|item| match item {
            Item::All { except } => &except[..],
            Item::Named(..) => &[],
        })
    }

    /// Whether a `*` of the projection stands for a column of this name.
    pub fn has_star_for(&self, column: &str) -> bool {
        self.items().iter().any(|item| matches!(item, Item::All { .. })) && self.excepted().all(|name| name != column)
    }

    /// The items of the projection that are not a `*`. Of two with one name, the later counts.
    pub fn named(&self) -> impl Iterator<Item = (&String, &Syntax)> {
        self.items().iter().filter_map(|item| match item {
            Item::Named(name, syntax) => Some((name, &**syntax)),
            Item::All { .. } => None,
        })
    }

    /// The text of each computed column's expression, by the column's name.
    pub fn column_recipes(&self) -> impl Iterator<Item = (&String, String)> {
        let computed = self.named().filter(|(name, syntax)| syntax.as_column() != Some(name));
        computed.map(|(name, syntax)| (name, syntax.canonical()))
    }

    /// All that the output's rows depend on, as text. It is empty for a rule that changes nothing.
    ///
    /// Checkpoints hold a digest of it, so the text for a given rule must never change.
    pub fn recipe(&self) -> String {
        let filter = self.filter.as_ref().map(|filter| filter.value.canonical()).unwrap_or_default();
        let keys = self.keys.as_ref().map(|keys| keys.join(",")).unwrap_or_default();
        let recipe = format!("{};{filter};{keys};{}", canonical_items(self.items()), self.is_soft_delete);
        if recipe == "*;;;false" { String::new() } else { recipe }
    }

    /// How the output's key is made of an input key with these names. Returns `None` if the rule names a key of its own.
    pub fn inherited_key_recipe<'a>(&self, key: impl Iterator<Item = &'a str>) -> Option<String> {
        let part = |column: &str| {
            let passed_on = (column.to_owned(), Syntax::column(column).canonical());
            let item = |(name, syntax): (&String, &Syntax)| (name.clone(), syntax.canonical());
            let replaced = self.named().filter(|(name, _)| *name == column).last().map(item);
            let renamed = || self.named().map(item).find(|(_, expression)| *expression == passed_on.1);
            let is_passed_on = self.has_star_for(column);
            let (name, expression) = replaced.or_else(|| is_passed_on.then(|| passed_on.clone())).or_else(renamed)?;
            Some(format!("{expression} AS `{name}`"))
        };
        let parts: Option<Vec<String>> = key.map(part).collect();
        parts.filter(|_| self.keys.is_none()).map(|parts| parts.join(","))
    }

    /// The part of the recipe that decides what a row shows.
    pub fn projection_recipe(&self) -> String {
        canonical_items(self.items())
    }

    /// Every name that the expressions read.
    pub fn names(&self) -> BTreeSet<String> {
        let condition = self.filter.as_ref().map(|filter| &filter.value);
        self.named().map(|(_, syntax)| syntax).chain(condition).flat_map(Syntax::names).collect()
    }
}

fn check_without_table(projection: Option<&Sql<Vec<Item>>>, filter: Option<&Sql<Syntax>>, zone: Zone) -> Vec<Problem> {
    let scope = Scope::open(zone);
    let mut problems = Vec::new();
    if let Some(projection) = projection {
        for item in &projection.value {
            if let Item::Named(_, syntax) = item {
                projection.report(scope.compile(syntax), &mut problems);
            }
        }
    }
    if let Some(filter) = filter {
        filter.report(scope.compile_condition(&filter.value), &mut problems);
    }
    problems
}

fn read_column_names(options: &mut Options, key: &'static str) -> Option<Vec<String>> {
    Some(options.words(key)?.iter().map(|name| name.replace('`', "")).collect())
}

fn canonical_star(except: &[String]) -> String {
    let names: BTreeSet<String> = except.iter().map(|name| format!("`{name}`")).collect();
    if names.is_empty() { "*".to_owned() } else { format!("* EXCEPT ({})", Vec::from_iter(names).join(",")) }
}

/// The items with their names, for a recipe.
pub fn canonical_items<'a>(items: impl IntoIterator<Item = &'a Item>) -> String {
    let text = |item: &Item| match item {
        Item::All { except } => canonical_star(except),
        Item::Named(name, syntax) => format!("{} AS `{name}`", syntax.canonical()),
    };
    items.into_iter().map(text).collect::<Vec<_>>().join(",")
}

/// The items without their names, for a recipe that a rename must not change.
pub fn canonical_expressions(items: &[Item]) -> String {
    let text = |item: &Item| match item {
        Item::All { except } => canonical_star(except),
        Item::Named(_, syntax) => syntax.canonical(),
    };
    items.iter().map(text).collect::<Vec<_>>().join(",")
}
