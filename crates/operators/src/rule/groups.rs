//! An option such as `group-by`, whose expressions divide the rows of an input into groups that never meet.

use pipeline_api::{Column, LogicalType, Options, Problem};
use pipeline_expressions::{Compiled, Dialect, Item, Scope, Sql, SqlError, Syntax, parse_projection};

use crate::operator::KeyPart;

/// Without the option, all rows are in one group.
pub struct Groups(pub Option<Sql<Vec<Item>>>);

impl Groups {
    /// Returns `None` after an error. It reports whatever can be told of the items without a table.
    pub fn read(options: &mut Options, key: &'static str, dialect: &Dialect) -> Option<Self> {
        let Some(sql) = dialect.read(options, key, parse_projection) else {
            return (!options.has(key)).then_some(Self(None));
        };
        let mut problems = Vec::new();
        for item in &sql.value {
            if let Item::Named(_, syntax) = item {
                sql.report(Scope::open(dialect.zone).compile(syntax), &mut problems);
            } else {
                let problem = Problem::error(format!("`{key}` cannot hold a plain `*`"));
                problems.push(problem.at(options.place(key)).fix("name each item"));
            }
        }
        let has_error = problems.iter().any(Problem::is_error);
        problems.into_iter().for_each(|problem| options.push(problem));
        (!has_error).then_some(Self(Some(sql)))
    }

    pub fn items(&self) -> &[Item] {
        self.0.as_ref().map_or(&[], |sql| &sql.value)
    }

    /// Returns `None` after an error.
    pub fn compile(&self, scope: &Scope, problems: &mut Vec<Problem>) -> Option<Vec<KeyPart>> {
        let Some(sql) = &self.0 else { return Some(Vec::new()) };
        let part = |item: &Item| {
            let Item::Named(name, syntax) = item else { return None };
            let expression = sql.report(compile_for_equality(scope, syntax), problems)?;
            Some(KeyPart { name: name.clone(), expression })
        };
        // Each item is compiled before any error counts, so that all are reported.
        Vec::from_iter(sql.value.iter().map(part)).into_iter().collect()
    }
}

impl KeyPart {
    /// A column of the raw results that has this part's values. Its id is `first_id` or more, and none of `others` has it.
    pub fn to_column(&self, first_id: u32, others: &[Column]) -> Column {
        let Compiled { ty, nullable, comparison, .. } = &self.expression;
        // The groups have had their warning about letter case, so that is not passed on.
        let comparison = comparison.as_ref().filter(|own| **own != LogicalType::CaseInsensitive);
        let id = Column::id_by_name(first_id, &self.name, others);
        Column::new(id, &self.name, ty.clone(), *nullable).with_comparison(comparison)
    }
}

/// Compiles an expression that rows are told apart by. Values that are all padded to one length keep their padding.
pub fn compile_for_equality(scope: &Scope, syntax: &Syntax) -> Result<Compiled, SqlError> {
    let Compiled { ty, comparison, .. } = scope.compile(syntax)?;
    if comparison == Some(LogicalType::Numeric(None)) {
        return scope.compile_trimmed_number(syntax);
    }
    scope.compile_key(syntax, &ty, comparison == Some(LogicalType::Padded(None)))
}
