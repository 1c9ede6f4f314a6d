//! Checks that each table sends whole old rows wherever a rule needs them.

use pipeline_api::{FoundTable, Place, Problem, TableId};

use super::program::Plan;
use super::topology::StreamReader;
use crate::config::Pipeline;

/// A rule that needs the whole old row of each update and delete.
struct OldRowUse {
    /// What the error calls the rule.
    subject: String,
    place: Place,
}

impl Plan {
    /// Returns an error for each table whose rules need old rows that it does not send.
    pub fn check_old_rows(&self, pipeline: &Pipeline, found: &[FoundTable]) -> Vec<Problem> {
        let mut problems = Vec::new();
        for table in found {
            let id = &table.schema.id;
            if let Some(fix) = &table.old_rows_fix
                && let Some(OldRowUse { subject, place }) = self.find_old_row_use(pipeline, id)
            {
                let problem = Problem::error(format!("{subject} needs whole old rows, and {id} does not send them"));
                problems.push(problem.at(place).fix(fix).of_table(id));
            }
        }
        problems
    }

    fn find_old_row_use(&self, pipeline: &Pipeline, id: &TableId) -> Option<OldRowUse> {
        let stream = self.topology.streams.get(id)?;
        if let Some(index) = stream.origin.transform() {
            let transform = self.table_plans.get(id)?.transform.as_ref()?;
            if let Some(subject) = transform.needs_old_rows {
                return Some(OldRowUse { subject: subject.to_owned(), place: pipeline.transforms[index].place });
            }
        }
        let by_operator = stream.readers.iter().find_map(|reader| self.old_row_use_by_operator(pipeline, *reader));
        by_operator.or_else(|| stream.branches.iter().find_map(|&branch| self.old_row_use_by_branch(pipeline, branch)))
    }

    fn old_row_use_by_branch(&self, pipeline: &Pipeline, branch: usize) -> Option<OldRowUse> {
        let rule = &pipeline.branches[branch];
        let mut inputs = self.table_plans.get(&rule.name)?.branch.iter();
        if inputs.any(|input| input.needs_old_rows || input.transform.needs_old_rows.is_some()) {
            return Some(OldRowUse { subject: rule.title(), place: rule.place });
        }
        self.find_old_row_use(pipeline, &rule.name)
    }

    fn old_row_use_by_operator(&self, pipeline: &Pipeline, reader: StreamReader) -> Option<OldRowUse> {
        let operator = &pipeline.operators[reader.operator];
        let program = self.table_plans.get(&operator.name)?.program.as_ref()?;
        let needs_old_rows = program.inputs[reader.input].spec.needs_old_rows();
        needs_old_rows.then(|| OldRowUse { subject: operator.title(), place: operator.inputs[reader.input].place })
    }
}
