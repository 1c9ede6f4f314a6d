//! A file's text, and how its problems are prepared for display.

use std::collections::BTreeMap;

use pipeline_api::{Place, Problem, Severity, TableId, Warning};

/// The search for a word stops after this many lines, and after this many matches in one line.
const MOST_LINES: usize = 200;
const MOST_MATCHES: usize = 100;

#[derive(Debug, Clone, Default)]
pub struct Document {
    pub text: String,
    /// The warnings that the file says it knows of.
    pub acknowledged: Vec<Warning>,
}

/// The same problem, as it was found for any number of tables.
struct ProblemGroup {
    /// The position of the first of them among all problems.
    order: usize,
    problem: Problem,
    /// An entry is `None` for a problem that was found with no table at hand.
    tables: Vec<Option<TableId>>,
}

impl ProblemGroup {
    fn add_table(&mut self, table: Option<TableId>) {
        // What is wrong with no table at hand is wrong for all of them.
        let is_for_all = self.tables.first() == Some(&None);
        if !is_for_all && self.tables.last() != Some(&table) {
            self.tables.push(table);
        }
    }

    fn name_tables(&mut self) {
        let message = &mut self.problem.message;
        match &self.tables[..] {
            [Some(table)] => *message += &format!(", for table {table}"),
            [Some(table), others @ ..] => *message += &format!(", for table {table} and {} more", others.len()),
            _ => {}
        }
    }
}

impl Document {
    /// Drops the acknowledged warnings, and says once what many tables have in common. Gives each problem its exact
    /// place, and puts them in the file's order.
    pub fn review(&self, problems: Vec<Problem>) -> Vec<Problem> {
        let mut groups = BTreeMap::new();
        for (order, problem) in problems.into_iter().enumerate() {
            if self.is_acknowledged(&problem) {
                continue;
            }
            let table = problem.table.clone();
            let key = (problem.place, problem.message.clone(), problem.fix.clone());
            groups.entry(key).or_insert(ProblemGroup { order, problem, tables: Vec::new() }).add_table(table);
        }

        let mut groups: Vec<ProblemGroup> = groups.into_values().collect();
        for group in &mut groups {
            group.name_tables();
            group.problem.place = self.exact_place(&group.problem).or(group.problem.place);
        }
        groups.sort_by_key(|group| (group.problem.place, group.order));
        groups.into_iter().map(|group| group.problem).collect()
    }

    fn is_acknowledged(&self, problem: &Problem) -> bool {
        problem.severity == Severity::Warning && problem.id.is_some_and(|id| self.acknowledged.contains(&id))
    }

    /// Finds the text that a problem is about, between the problem's place and the end of that block.
    fn exact_place(&self, problem: &Problem) -> Option<Place> {
        let start = problem.place?;
        let word = problem.text.as_ref()?;
        let mut lines = self.text.lines().zip(1..).skip(start.line as usize - 1).peekable();
        let (first_line, _) = lines.peek()?;
        let depth = indentation(first_line);

        for (line, number) in lines.take(MOST_LINES) {
            if number != start.line && ends_block(line, depth) {
                break;
            }
            let mut places = word_columns(line, word).take(MOST_MATCHES).map(|column| Place { line: number, column });
            if let Some(place) = places.find(|place| *place >= start) {
                return Some(place);
            }
        }
        None
    }
}

fn indentation(line: &str) -> usize {
    line.len() - line.trim_start().len()
}

/// Whether a line lies past a block whose first line is indented by `depth`.
fn ends_block(line: &str, depth: usize) -> bool {
    let is_next_item = indentation(line) == depth && line.trim_start().starts_with("- ");
    !line.trim().is_empty() && (indentation(line) < depth || is_next_item)
}

/// The columns, counted from 1, at which `word` stands as a whole word.
fn word_columns(line: &str, word: &str) -> impl Iterator<Item = u64> {
    let is_word_character = |character: char| character.is_alphanumeric() || character == '_';
    line.match_indices(word).filter_map(move |(offset, found)| {
        let before = &line[..offset];
        let after = &line[offset + found.len()..];
        let is_whole = !before.ends_with(is_word_character) && !after.starts_with(is_word_character);
        is_whole.then(|| before.chars().count() as u64 + 1)
    })
}
