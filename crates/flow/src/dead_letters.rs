//! Delivers failed rows to the dead-letter table.

use pipeline_api::{Code, Error, Result, TableId};
use pipeline_operators::failure::{DeadLetter, dead_letter_batch};
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::Plan;

use crate::deliver::{Audience, Delivery, deliver_changes};

/// A letter that a sink refuses, as when it is too large, is tried once more without its row.
pub fn deliver_dead_letters(
    pipeline: &Pipeline,
    plan: &Plan,
    table: &TableId,
    mut letters: Vec<DeadLetter>,
) -> Result<Delivery> {
    let mut has_dropped_rows = false;
    loop {
        let batch = dead_letter_batch(&plan.table_plans[table].output, &letters)?;
        let mut refused = Vec::new();
        let delivery = deliver_changes(pipeline, plan, &batch, Audience::All, &mut refused)?;
        let Some(first_refused) = refused.first() else { return Ok(delivery) };

        if has_dropped_rows {
            let message =
                format!("{}; and {table} cannot take it either", letters[first_refused.change.key_row()].message());
            return Err(Error::new(Code::BadValue, message));
        }
        for failure in &refused {
            letters[failure.change.key_row()].failure.forget_row();
        }
        has_dropped_rows = true;
    }
}
