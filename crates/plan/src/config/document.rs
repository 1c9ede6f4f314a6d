//! A file's text, and how problems with it are made ready to be shown.

use pipeline_api::{Place, Problem, Severity, Warning};

#[derive(Debug, Clone, Default)]
pub struct Document {
    pub text: String,
    /// The warnings that the file says it knows of.
    pub acknowledged: Vec<Warning>,
}

fn indent(line: &str) -> usize {
    line.len() - line.trim_start().len()
}

fn is_word_character(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

impl Document {
    /// Gives each its exact place, says once what many tables have in common, and puts them in the file's order.
    pub fn review(&self, problems: Vec<Problem>) -> Vec<Problem> {
        let is_acknowledged = |problem: &Problem| {
            problem.severity == Severity::Warning && problem.id.is_some_and(|id| self.acknowledged.contains(&id))
        };
        let mut merged = std::collections::BTreeMap::new();
        for (problem, order) in problems.into_iter().filter(|problem| !is_acknowledged(problem)).zip(0..) {
            let table = problem.table.clone();
            let (.., tables) = merged.entry((problem.place, problem.message.clone(), problem.fix.clone())).or_insert((
                order,
                problem,
                Vec::new(),
            ));
            // What is wrong with no table at hand is wrong for all.
            if tables.first() != Some(&None) && tables.last() != Some(&table) {
                tables.push(table);
            }
        }
        let mut reviewed = Vec::new();
        for (order, mut problem, tables) in merged.into_values() {
            match &tables[..] {
                [Some(table)] => problem.message += &format!(", for table {table}"),
                [Some(table), others @ ..] => {
                    problem.message += &format!(", for table {table} and {} more", others.len())
                }
                _ => {}
            }
            problem.place = problem
                .place
                .zip(problem.text.as_ref())
                .and_then(|(place, text)| self.find(place, text))
                .or(problem.place);
            reviewed.push((order, problem));
        }
        reviewed.sort_by_key(|(order, problem)| (problem.place, *order));
        reviewed.into_iter().map(|(_, problem)| problem).collect()
    }

    /// Where `word` stands on its own, from `start` to the end of that block.
    fn find(&self, start: Place, word: &str) -> Option<Place> {
        let mut lines = self.text.lines().zip(1..).skip(start.line as usize - 1).peekable();
        let depth = indent(lines.peek()?.0);
        let is_inside = |(line, number): &(&str, u64)| {
            *number == start.line
                || line.trim().is_empty()
                || indent(line) > depth
                || (indent(line) == depth && !line.trim_start().starts_with("- "))
        };
        lines.take_while(is_inside).take(200).find_map(|(line, number)| {
            let is_alone = |at: usize| {
                !line[..at].ends_with(is_word_character) && !line[at + word.len()..].starts_with(is_word_character)
            };
            let mut places = line
                .match_indices(word)
                .filter(|(at, _)| is_alone(*at))
                .take(100)
                .map(|(at, _)| Place { line: number, column: line[..at].chars().count() as u64 + 1 });
            places.find(|place| *place >= start)
        })
    }
}
