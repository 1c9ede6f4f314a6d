//! Checks that a table can be read, that all its changes reach the log, and that publishing it harms no application.

use pipeline_api::{Code, Problem, TableId, Warning};
use pipeline_cdc::{CapturedTable, excluded_key_column};

use crate::catalog::{CatalogTable, ColumnFacts, GENERATED_COLUMNS_VERSION, Leaf};
use crate::client::{Session, sql};
use crate::config::PostgresConfig;
use crate::publication::{self, Publication, Publications};

/// The checks go by the catalog's facts alone, and send nothing to the server.
pub struct TableCheck<'a> {
    pub session: &'a Session,
    pub config: &'a PostgresConfig,
    pub publications: &'a Publications,
}

impl TableCheck<'_> {
    /// This is `None` if the table's publication has yet to be created.
    fn publication(&self, found: &CatalogTable) -> Option<&Publication> {
        self.publications.get(self.config.publication_kind(found.id()))
    }

    fn needs_identity(&self, found: &CatalogTable) -> bool {
        !self.config.capture.is_append_only(found.id())
    }

    /// All the table's errors and warnings.
    pub fn problems(&self, found: &CatalogTable) -> Vec<Problem> {
        // This comes first, since publishing the table before its fix would make the application's updates fail.
        let minds_identity = self.needs_identity(found) && found.excluded_key_column().is_none();
        let mut problems = Vec::from_iter(identity_problem(found).filter(|_| minds_identity));
        problems.extend(self.log_gaps(found));
        problems.extend(self.missing_rights(found));
        problems.extend(self.config.capture.type_mapping.problems(&found.table.schema, &found.table.source_types()));
        if found.table.attributes.is_empty() {
            let message = format!("table {} has no column to capture", found.id());
            problems.push(unsupported(message).fix("add it to `tables.exclude`"));
        }
        for column in found.facts.unpublished_columns() {
            let problem = self.generated_column_problem(found, column);
            if problem.is_error() || column.excluded.is_none() {
                problems.push(problem);
            }
        }
        problems
    }

    /// The reasons for which some of the table's changes would not reach us.
    pub fn log_gaps(&self, found: &CatalogTable) -> Vec<Problem> {
        let mut problems = Vec::new();
        problems.extend(found.excluded_key_column().map(|column| excluded_key_column(found.id(), &column.name)));
        problems.extend(self.publication_problem(found));
        for leaf in found.facts.leaves.iter().filter(|leaf| !leaf.is_logged) {
            let problem = unsupported(format!("changes to {} are not in the WAL", leaf.sql_name));
            problems.push(problem.fix(format!("ALTER TABLE {} SET LOGGED;", leaf.sql_name)));
        }
        problems.extend(self.uncaptured_children(found));
        problems
    }

    /// Why having the table in our own publication would make the application's updates and deletes fail, if it would.
    pub fn breaks_writes(&self, found: &CatalogTable) -> Option<Problem> {
        let lacks_identity = |leaf: &Leaf| !leaf.has_full_identity && leaf.identity.is_empty();
        if !self.publication(found)?.is_ours
            || !self.needs_identity(found)
            || !found.facts.leaves.iter().any(lacks_identity)
        {
            return None;
        }
        let message =
            "it has no primary key or replica identity, so publishing it would make your own UPDATEs and DELETEs fail";
        let first_choice = if found.table.schema.key.is_empty() { "a primary key" } else { "REPLICA IDENTITY DEFAULT" };
        let second_choice = identity_problem(found)?.fix?;
        Some(unsupported(message).fix(format!("give it {first_choice}, or: {second_choice}")))
    }

    fn missing_rights(&self, found: &CatalogTable) -> Vec<Problem> {
        let id = found.id();
        let user = sql::identifier(&self.config.server.login.user);
        let denied = |message: String| Problem::error(message).with_code(Code::PermissionDenied);

        let mut problems = Vec::new();
        if !found.facts.can_use_schema {
            let fix = format!("GRANT USAGE ON SCHEMA {} TO {user};", sql::schema_name(id));
            problems.push(denied(format!("role {user} may not use the schema of {id}")).fix(fix));
        }
        if !found.can_select() {
            let columns = if found.table.excluded.is_empty() {
                String::new()
            } else {
                format!(" ({}, xmin)", column_list(found))
            };
            let fix = format!("GRANT SELECT{columns} ON {} TO {user};", sql::table_name(id));
            problems.push(denied(format!("role {user} may not read {id}")).fix(fix));
        }
        if found.facts.hides_rows {
            let fix = format!("ALTER ROLE {user} BYPASSRLS;");
            problems.push(denied(format!("row security would hide rows of {id} from the snapshot")).fix(fix));
        }
        problems
    }

    /// An error if the publication does not give the table whole and under its own name, and we cannot make it do so.
    fn publication_problem(&self, found: &CatalogTable) -> Option<Problem> {
        let publication = self.publication(found)?;
        let id = found.id();
        let name = &publication.name;
        let quoted_name = sql::identifier(name);
        let add = publication::add_statement(self.config, found);
        let is_published = found.table.membership.is_some();
        let can_publish = publication.is_ours && found.facts.is_owned;
        let omits_columns = found.facts.captured_columns().any(|column| !found.facts.is_logged(column));

        let problem = if found.facts.has_row_filter || omits_columns {
            let add = if found.facts.column_list.is_some() && !found.table.excluded.is_empty() {
                format!("{} ({});", add.trim_end_matches(';'), column_list(found))
            } else {
                add
            };
            unsupported(format!("publication {name} has a row filter or a column list for table {id}"))
                .fix(format!("ALTER PUBLICATION {quoted_name} DROP TABLE {}; {add}", found.table.sql_name()))
        } else if found.table.is_partitioned && !publication.publishes_via_root {
            unsupported(format!("publication {name} publishes by partition, not as table {id}"))
                .fix(format!("ALTER PUBLICATION {quoted_name} SET (publish_via_partition_root = true);"))
        } else if !is_published && !can_publish {
            unsupported(format!("publication {name} does not hold table {id}")).fix(add)
        } else {
            return None;
        };
        Some(if is_published { problem } else { problem.about_writing() })
    }

    /// A query of a table also gives the rows of the tables that inherit from it, but the log keeps them apart.
    fn uncaptured_children(&self, found: &CatalogTable) -> Option<Problem> {
        let id = found.id();
        let options = &self.config.capture;
        let children: Vec<TableId> =
            found.facts.children.iter().map(|child| self.config.table_id(&child.namespace, &child.name)).collect();
        let uncaptured: Vec<&TableId> =
            children.iter().filter(|child| !options.selects(child) && !options.excludes(child)).collect();
        let first = uncaptured.first()?;

        let prefix = self.config.pattern_prefix();
        let patterns = sql::list(uncaptured.iter().map(|child| format!("{prefix}{child}")));
        let fix = format!(
            "add `{patterns}` to `tables`, and to deliver them as one table add the route \
             `{{source-table: \"{}\", sink-table: {id}}}`. Or leave their rows out with `tables.exclude`",
            sql::list(&children)
        );
        Some(unsupported(format!("{id} has rows in {first}, which inherits from it and is not captured")).fix(fix))
    }

    /// The error or the warning for a generated column that the log leaves out.
    fn generated_column_problem(&self, found: &CatalogTable, column: &ColumnFacts) -> Problem {
        let id = found.id();
        let name = &column.name;
        let is_in_key = found.unpublished_key_column().is_some_and(|key_column| key_column.name == *name);
        // A server that can publish generated columns refuses updates if the replica identity has an unpublished one.
        let has_full_identity = found.facts.leaves.iter().any(|leaf| leaf.has_full_identity);
        let breaks_updates =
            has_full_identity && self.needs_identity(found) && self.session.version >= GENERATED_COLUMNS_VERSION;

        if is_in_key {
            unsupported(format!("the key of {id} has generated column {name}, which the log leaves out"))
                .fix("choose another unique index with ALTER TABLE ... REPLICA IDENTITY USING INDEX")
        } else if breaks_updates {
            unsupported(format!("generated column {name} of {id} is not published, so your own UPDATEs would fail"))
                .fix(format!("ALTER TABLE {} REPLICA IDENTITY DEFAULT;", sql::table_name(id)))
        } else {
            let message = format!("generated column {name} of {id} is left out, because the log does not carry it");
            Problem::warning(Warning::GeneratedColumn, message)
        }
    }
}

/// A problem if the log would not tell which row an update or a delete is of.
pub fn identity_problem(found: &CatalogTable) -> Option<Problem> {
    let id = found.id();
    let table = &found.table;
    let is_keyless = table.schema.key.is_empty();

    let mut lacking = Vec::new();
    for leaf in &found.facts.leaves {
        let logs_key = !is_keyless && table.schema.key_columns().all(|column| leaf.identity.contains(&column.name));
        if !logs_key && !leaf.has_full_identity {
            lacking.push(leaf.sql_name.clone());
        }
    }
    if is_keyless && table.is_partitioned && !table.has_whole_old_rows {
        lacking.push(sql::table_name(id));
    }
    if lacking.is_empty() {
        return None;
    }

    let lack = if is_keyless {
        "has no primary key, or its key is DEFERRABLE"
    } else {
        "has no replica identity that holds its key"
    };
    let problem = if table.membership.is_none() {
        unsupported(format!("table {id} {lack}; publishing it could make your own UPDATEs and DELETEs fail"))
    } else {
        let message =
            format!("table {id} {lack} and is published, so its UPDATEs and DELETEs will fail or stop the run");
        Problem::warning(Warning::NoReplicaIdentity, message)
    };
    // A unique index gives the table a key, and costs the server less WAL than whole old rows do.
    Some(problem.fix(match found.facts.spare_key_index.as_ref().filter(|_| is_keyless) {
        Some(index) => {
            format!("ALTER TABLE {} REPLICA IDENTITY USING INDEX {};", sql::table_name(id), sql::identifier(index))
        }
        None => set_full_identity(&lacking),
    }))
}

/// The statements that would make the log carry the table's whole old rows, unless it does already.
pub fn old_rows_fix(found: &CatalogTable) -> Option<String> {
    let table = &found.table;
    let is_all_key = table.schema.key.len() == table.schema.columns.len();
    if table.has_whole_old_rows || is_all_key {
        return None;
    }

    let mut names = vec![sql::table_name(found.id())];
    if table.is_partitioned {
        let partitions = found.facts.leaves.iter().filter(|leaf| !leaf.has_full_identity);
        names.extend(partitions.map(|leaf| leaf.sql_name.clone()));
    }
    let fix = set_full_identity(&names);
    // The server refuses the updates of a table whose replica identity has a column that its publication leaves out.
    Some(match found.facts.column_list {
        Some(_) => format!("first publish the table without its column list, and only then: {fix}"),
        None => fix,
    })
}

/// The quoted names of the columns that the sinks get.
fn column_list(found: &CatalogTable) -> String {
    found.table.column_names(&found.table.all_columns())
}

fn set_full_identity(sql_names: &[String]) -> String {
    let statements: Vec<String> =
        sql_names.iter().map(|name| format!("ALTER TABLE {name} REPLICA IDENTITY FULL;")).collect();
    statements.join(" ")
}

fn unsupported(message: impl Into<String>) -> Problem {
    Problem::error(message).with_code(Code::UnsupportedTable)
}
