//! A part of a table as a condition in SQL.

use pipeline_api::{Condition, RowSet, Span, TableSchema, ValueSet, text};

/// How a database quotes names and text. Its session must be in UTC.
#[derive(Clone, Copy)]
pub struct Quoting {
    pub identifier: fn(&str) -> String,
    pub literal: fn(&str) -> String,
}

impl Quoting {
    /// A condition for the rows of `part`, which must [fit](RowSet::fits) the table.
    pub fn condition(self, schema: &TableSchema, part: &RowSet) -> String {
        let mut alternatives = vec!["FALSE".to_owned()];
        for conditions in part.alternatives() {
            let mut terms = vec!["TRUE".to_owned()];
            terms.extend(conditions.iter().flat_map(|condition| self.terms(schema, condition)));
            alternatives.push(terms.join(" AND "));
        }
        format!("({})", alternatives.join(" OR "))
    }

    fn terms(self, schema: &TableSchema, condition: &Condition) -> Vec<String> {
        let Some(column) = schema.columns.iter().find(|column| column.id == condition.column) else {
            return Vec::new();
        };
        let name = (self.identifier)(&column.name);
        let one_of = |values: Vec<String>| match values.is_empty() {
            true => vec!["FALSE".to_owned()],
            false => vec![format!("{name} IN ({})", values.join(", "))],
        };
        match &condition.values {
            ValueSet::IntegerSpan(span) => span_terms(&name, *span, |number| number.to_string()),
            ValueSet::TimeSpan(span) => span_terms(&name, *span, time_literal),
            ValueSet::Integers(numbers) => one_of(numbers.iter().map(i64::to_string).collect()),
            ValueSet::Texts(texts) => one_of(texts.iter().map(|text| (self.literal)(text)).collect()),
        }
    }
}

fn span_terms(name: &str, span: Span, literal: fn(i64) -> String) -> Vec<String> {
    let mut terms = vec![format!("{name} IS NOT NULL")];
    terms.extend(span.from.map(|from| format!("{name} >= {}", literal(from))));
    terms.extend(span.until.map(|until| format!("{name} < {}", literal(until))));
    terms
}

/// The literal has no type, so it takes the column's, and the server can rule out the other partitions.
fn time_literal(micros: i64) -> String {
    let mut bytes = Vec::new();
    text::timestamp(micros, false, &mut bytes);
    format!("'{}'", String::from_utf8_lossy(&bytes))
}
