//! What is wrong with giving the sink certain tables, as far as can be told without a broker.

use std::collections::HashMap;

use pipeline_api::{ChangeMode, Problem, SinkTable, TableSchema, did_you_mean};
use pipeline_formats::connect::clashing_avro_names;

use super::config::KafkaSinkConfig;
use super::record_config::RecordConfig;

pub fn check_tables(config: &KafkaSinkConfig, tables: &[SinkTable]) -> Vec<Problem> {
    let records = &config.records;
    let mut problems = Vec::new();
    let mut tables_by_topic = HashMap::new();
    for table in tables {
        let id = &table.schema.id;
        let topic = records.topic(id);

        // Kafka counts `.` and `_` as the same character in a name.
        if let Some(other) = tables_by_topic.insert(topic.replace('.', "_"), id)
            && records.topic_column.is_none()
            && !(records.shares_topic(id) && records.shares_topic(other))
        {
            let problem = Problem::error(format!("tables {other} and {id} would share topic {topic}"));
            problems.push(problem.fix("give one another name with a `route`"));
        }
        if records.registry.is_some() {
            check_avro(records, &table.schema, &topic, &mut problems);
        }
        if topic == config.marker_topic() {
            problems.push(Problem::error(format!("topic {topic} is the pipeline's own")).fix("choose another"));
        }
        check_columns(records, table, &mut problems);
    }
    problems
}

fn check_avro(records: &RecordConfig, schema: &TableSchema, topic: &str, problems: &mut Vec<Problem>) {
    let id = &schema.id;
    for name in clashing_avro_names(schema) {
        let problem = Problem::error(format!("Avro would give column `{name}` of {id} the name of another"));
        problems.push(problem.fix("rename it in a transform").of_table(id));
    }
    if records.shares_topic(id) {
        let problem = Problem::error(format!("{id} would share topic {topic}, and so its subjects in the registry"));
        problems.push(problem.fix("give it a topic of its own, with `topic.prefix` or a `route`"));
    }
}

fn check_columns(records: &RecordConfig, table: &SinkTable, problems: &mut Vec<Problem>) {
    let schema = &table.schema;
    let id = &schema.id;
    for name in records.missing_columns(schema) {
        let problem = Problem::error(format!("table {id} has no column `{name}`"));
        problems.push(problem.fix(did_you_mean(name, schema.names())).of_table(id));
    }
    if schema.key.is_empty() && table.change_mode != ChangeMode::Appends && records.is_plain_json() {
        let problem =
            Problem::error(format!("table {id} has no key, so `json` cannot express its updates and deletes"));
        problems.push(problem.fix("use `value.format: debezium-json`, or give the table a primary key").of_table(id));
    }
}
