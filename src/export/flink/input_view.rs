//! The view before a step, which computes all that the step reads of each row. Flink's steps take only plain columns.

use pipeline_api::{Column, ColumnType, Problem, TableSchema};
use pipeline_expressions::flink::{FlinkWriter, cast, name};
use pipeline_expressions::{Item, Scope, Sql, Syntax, Zone};
use pipeline_operators::rule::{Groups, OperatorBlock};

use super::sql::{ROWTIME, column_names, create_view, expression, refusal, view_name};

pub struct InputView<'a> {
    pub operator: &'a OperatorBlock,
    pub input: &'a TableSchema,
    /// The input's view has the column [`ROWTIME`].
    pub has_time: bool,
    scope: Scope,
    values: Vec<String>,
}

/// A column of the view.
pub struct Computed {
    pub name: String,
    pub ty: ColumnType,
}

/// What an aggregate is computed over.
#[derive(Clone, Copy)]
pub enum Over<'a> {
    Group,
    /// The text is what follows OVER.
    Frame(&'a str),
    /// The rows of a match. The text names a variable and ends in a dot, or is empty.
    Match(&'a str),
}

impl<'a> InputView<'a> {
    pub fn new(operator: &'a OperatorBlock, zone: Zone, input: &'a TableSchema, has_time: bool) -> Self {
        Self { operator, input, has_time, scope: Scope::new(zone, &input.columns), values: Vec::new() }
    }

    pub fn label(&self) -> String {
        name(&format!("{}$input", self.operator.name))
    }

    pub fn refusal(&self, what: &str) -> Problem {
        refusal(format!("{what} in {}", self.operator.title()))
    }

    /// The column by which Flink orders the rows.
    pub fn event_time(&self) -> Result<&'static str, Problem> {
        let refused = || refusal(format!("{}, whose input has no event time in Flink", self.operator.title()));
        self.has_time.then_some(ROWTIME).ok_or_else(refused)
    }

    /// Adds a column with this value in Flink SQL, and returns its name.
    pub fn add_value(&mut self, value: String) -> String {
        let index = self.values.iter().position(|known| *known == value).unwrap_or_else(|| {
            self.values.push(value);
            self.values.len() - 1
        });
        format!("`${index}`")
    }

    pub fn add_as<T>(&mut self, sql: &Sql<T>, syntax: &Syntax, ty: &ColumnType) -> Result<String, Problem> {
        let writer = FlinkWriter { scope: &self.scope, inputs: &column_names(self.input) };
        let value = expression(&writer, sql, syntax, ty)?;
        Ok(self.add_value(value))
    }

    pub fn add<T>(&mut self, sql: &Sql<T>, syntax: &Syntax) -> Result<Computed, Problem> {
        let ty = self.type_of(sql, syntax)?;
        Ok(Computed { name: self.add_as(sql, syntax, &ty)?, ty })
    }

    pub fn add_groups(&mut self, groups: &Groups) -> Result<Vec<String>, Problem> {
        let Some(sql) = &groups.0 else { return Ok(Vec::new()) };
        named_items(sql).map(|syntax| Ok(self.add(sql, syntax)?.name)).collect()
    }

    /// The first columns of the raw results of a step that passes its rows on: the input's, and then the `groups` that are
    /// none of those.
    pub fn add_row(&mut self, groups: &[String]) -> Vec<String> {
        let mut columns = Vec::from_iter(column_names(self.input).into_iter().map(|column| self.add_value(column)));
        for (item, group) in self.operator.groups().iter().zip(groups) {
            let is_own = matches!(item, Item::Named(name, _) if self.input.position(name).is_some());
            columns.extend((!is_own).then(|| group.clone()));
        }
        columns
    }

    fn type_of<T>(&self, sql: &Sql<T>, syntax: &Syntax) -> Result<ColumnType, Problem> {
        Ok(self.scope.compile(syntax).map_err(|error| sql.problem(&error))?.ty)
    }

    /// Adds the columns that an aggregate reads, and returns its value with the type of `result`.
    pub fn aggregate<T>(
        &mut self,
        sql: &Sql<T>,
        syntax: &Syntax,
        result: &Column,
        over: Over,
    ) -> Result<String, Problem> {
        let Some(call) = syntax.as_aggregate() else { return Err(refusal(self.operator.title())) };
        let function = call.function.as_str();
        if !["COUNT", "SUM", "AVG", "MIN", "MAX"].contains(&function) {
            return Err(self.refusal(function));
        }
        if call.is_distinct && matches!(over, Over::Match(_)) {
            return Err(self.refusal("DISTINCT"));
        }

        let mut value = "1".to_owned();
        let writer = FlinkWriter { scope: &self.scope, inputs: &column_names(self.input) };
        if let Some(argument) = &call.argument {
            let own_type = self.type_of(sql, argument)?;
            let ty = match function {
                "AVG" if let Some((_, scale)) = own_type.digits() => ColumnType::Decimal { precision: 38, scale },
                "SUM" | "AVG" => result.ty.clone(),
                _ => own_type,
            };
            value = expression(&writer, sql, argument, &ty)?;
        }
        // Flink has FILTER only for groups, and every aggregate passes over NULL.
        if let Some(filter) = &call.filter {
            value = format!("CASE WHEN {} THEN {value} END", expression(&writer, sql, filter, &ColumnType::Boolean)?);
        }

        let argument = self.add_value(value);
        let distinct = if call.is_distinct { "DISTINCT " } else { "" };
        let value = match over {
            Over::Group => format!("{function}({distinct}{argument})"),
            Over::Frame(frame) => format!("{function}({distinct}{argument}) OVER {frame}"),
            Over::Match(variable) => format!("{function}({variable}{argument})"),
        };
        Ok(cast(&value, &result.ty))
    }

    pub fn create(self) -> String {
        let mut columns =
            Vec::from_iter((0..).zip(&self.values).map(|(index, value)| format!("{value} AS `${index}`")));
        columns.extend(self.has_time.then(|| ROWTIME.to_owned()));
        if columns.is_empty() {
            columns.push("1 AS `$one`".to_owned());
        }
        create_view(&self.label(), &columns, &view_name(&self.input.id))
    }
}

pub fn named_items(sql: &Sql<Vec<Item>>) -> impl Iterator<Item = &Syntax> {
    sql.value.iter().filter_map(|item| if let Item::Named(_, syntax) = item { Some(&**syntax) } else { None })
}
