//! A `pattern` as a MATCH_RECOGNIZE of its input's view.

use pipeline_api::{Column, ColumnType, Problem, TableSchema};
use pipeline_expressions::flink::{FlinkWriter, name};
use pipeline_expressions::{AGGREGATES, RowChoice, RowReference, Scope, Sql, Syntax, Zone};
use pipeline_operators::pattern::{AfterMatch, Element, PatternRule};
use pipeline_operators::window::aggregate_type;

use super::input_view::{InputView, Over, named_items};
use super::sql::{RawQuery, expression, interval, partition_by};

const MATCH_TIME: &str = "`$matched`";

/// `raw` has the groups, and then the measures.
pub fn pattern_query(
    rule: &PatternRule,
    view: &mut InputView,
    zone: Zone,
    raw: &TableSchema,
) -> Result<RawQuery, Problem> {
    let time = view.event_time()?;
    let groups = view.add_groups(&rule.groups)?;
    let variables = Vec::from_iter(rule.elements.iter().map(|element| element.name.as_str()));
    let mut writer = MatchWriter { view, zone, variables: &variables };

    let mut values = groups.clone();
    let mut measures = vec![format!("MATCH_ROWTIME({time}) AS {MATCH_TIME}")];
    for (syntax, column) in named_items(&rule.measures).zip(&raw.columns[groups.len()..]) {
        values.push(format!("`$measure{}`", values.len()));
        measures.push(format!("{} AS {}", writer.write(&rule.measures, syntax, &column.ty)?, values[values.len() - 1]));
    }
    let mut conditions = Vec::new();
    for (variable, sql) in variables.iter().zip(&rule.conditions) {
        let condition = sql.as_ref().map(|sql| writer.write(sql, &sql.value, &ColumnType::Boolean)).transpose()?;
        conditions.push(format!("{} AS {}", name(variable), condition.unwrap_or("TRUE".to_owned())));
    }

    let skip = if rule.after_match == AfterMatch::PastLastRow { "PAST LAST ROW" } else { "TO NEXT ROW" };
    let elements = Vec::from_iter(rule.elements.iter().map(Element::canonical)).join(" ");
    let within = rule.within.map(interval).transpose()?.map(|length| format!(" WITHIN {length}")).unwrap_or_default();
    let clauses = [
        format!("{}ORDER BY {time}", partition_by(&groups)),
        format!("MEASURES {}", measures.join(", ")),
        format!("AFTER MATCH SKIP {skip}"),
        format!("PATTERN ({elements}){within}"),
        format!("DEFINE {}", conditions.join(", ")),
    ];
    let from = format!("{} MATCH_RECOGNIZE (\n  {}\n)", view.label(), clauses.join("\n  "));
    Ok(RawQuery { values, time: Some(MATCH_TIME.to_owned()), from })
}

/// Writes the expressions that read the rows of a match.
struct MatchWriter<'a, 'b> {
    view: &'a mut InputView<'b>,
    zone: Zone,
    variables: &'a [&'a str],
}

impl MatchWriter<'_, '_> {
    fn write<T>(&mut self, sql: &Sql<T>, syntax: &Syntax, ty: &ColumnType) -> Result<String, Problem> {
        let (outer, references) =
            syntax.split_references(self.variables, &AGGREGATES).map_err(|error| sql.problem(&error))?;
        let mut scope = Scope::new(self.zone, &[]);
        let mut inputs = Vec::new();
        for reference in &references {
            if scope.inputs().iter().all(|known| known.name != reference.name) {
                let (value, column) = self.reference(sql, reference)?;
                scope.add(None, &column);
                inputs.push(value);
            }
        }
        expression(&FlinkWriter { scope: &scope, inputs: &inputs }, sql, &outer, ty)
    }

    /// Returns its value in Flink SQL, and the column that stands for it in the expression around it.
    fn reference<T>(&mut self, sql: &Sql<T>, reference: &RowReference) -> Result<(String, Column), Problem> {
        let RowReference { name: own_name, variable, choice, value } = reference;
        let variable = variable.map(|index| format!("{}.", name(self.variables[index]))).unwrap_or_default();
        let (function, passed) = match *choice {
            RowChoice::First(passed) => ("FIRST", passed),
            RowChoice::Last(passed) => ("LAST", passed),
            RowChoice::All => {
                let scope = Scope::new(self.zone, &self.view.input.columns);
                let ty = aggregate_type(value, &scope).map_err(|error| sql.problem(&error))?;
                let column = Column::new(0, own_name, ty, true);
                return Ok((self.view.aggregate(sql, value, &column, Over::Match(&variable))?, column));
            }
        };
        let computed = self.view.add(sql, value)?;
        Ok((format!("{function}({variable}{}, {passed})", computed.name), Column::new(0, own_name, computed.ty, true)))
    }
}
