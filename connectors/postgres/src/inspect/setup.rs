//! Writes the script that prepares a server for a new pipeline, for the tables that it has and those that it will get.

use std::collections::BTreeSet;

use pipeline_api::Result;
use serde::Deserialize;

use super::server::ServerFacts;
use super::table::identity_problem;
use crate::catalog::{self, CatalogTable, GENERATED_COLUMNS_VERSION};
use crate::client::{Session, sql};
use crate::config::{PostgresConfig, PublicationKind};
use crate::publication;

/// The roles that own tables in the schemas of `$1`. They are the ones that will create more.
const OWNERS: &str = "
    SELECT DISTINCT nspname AS schema, pg_get_userbyid(relowner) AS role, pg_has_role(relowner, 'USAGE') AS is_ours,
           EXISTS (SELECT FROM pg_default_acl d, aclexplode(defaclacl) granted
                   WHERE defaclrole = relowner AND defaclnamespace IN (0, n.oid) AND defaclobjtype = 'r'
                   AND privilege_type = 'SELECT' AND (grantee = 0 OR pg_has_role(grantee, 'USAGE'))) AS grants_new_tables
    FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p') AND nspname = ANY ($1) ORDER BY 1, 2";

/// The body of an event trigger that keeps a publication to the tables which can be published without harm.
///
/// `FOR TABLES IN SCHEMA` would be shorter, but it also publishes a new table that has no key, and PostgreSQL then
/// refuses the application's updates of that table. The trigger never fails the statement that fired it.
const PUBLISH_NEW_TABLES: &str = "
DECLARE
  changed record;
BEGIN
  FOR changed IN
    SELECT t.oid::regclass AS name,
      EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid = t.oid) AS is_published,
      CASE t.relreplident
        WHEN 'f' THEN NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = t.oid AND attgenerated = 'v')
        ELSE EXISTS (SELECT FROM pg_index WHERE indrelid = t.oid AND indimmediate AND indisvalid
                     AND CASE t.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)
      END AS has_identity,
      t.relkind = 'p' AND t.relreplident NOT IN ('d', 'f') AS is_left_to_you
    FROM pg_publication p JOIN pg_class t ON t.oid IN (
      SELECT objid FROM pg_event_trigger_ddl_commands()
      WHERE classid = 'pg_class'::regclass AND schema_name IN (/* schemas */)
      -- A DROP does not say which table has lost its index.
      UNION SELECT prrelid FROM pg_publication_rel WHERE prpubid = p.oid AND tg_tag LIKE 'DROP %')
    WHERE p.pubname = /* publication */
      AND t.relkind IN ('r', 'p') AND t.relpersistence = 'p' AND NOT t.relispartition
  LOOP
    CONTINUE WHEN changed.is_left_to_you OR changed.has_identity = changed.is_published;
    EXECUTE format('ALTER PUBLICATION %I %s TABLE ONLY %s', /* publication */,
                   CASE WHEN changed.has_identity THEN 'ADD' ELSE 'DROP' END, changed.name);
  END LOOP;

  -- A partition does not inherit REPLICA IDENTITY FULL, and without a key it could not be updated.
  FOR changed IN
    SELECT DISTINCT leaf.oid::regclass AS name
    FROM pg_event_trigger_ddl_commands() command
    JOIN pg_class root ON command.classid = 'pg_class'::regclass AND root.oid = pg_partition_root(command.objid)
    JOIN pg_publication_rel ON prrelid = root.oid AND root.relreplident = 'f'
    JOIN pg_publication p ON p.oid = prpubid AND p.pubname = /* publication */
    JOIN pg_class leaf ON leaf.relispartition AND leaf.relkind = 'r' AND leaf.relreplident = 'd'
    WHERE pg_partition_root(leaf.oid) = root.oid
      AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = leaf.oid AND indisprimary AND indimmediate)
  LOOP
    EXECUTE format('ALTER TABLE %s REPLICA IDENTITY FULL', changed.name);
  END LOOP;
EXCEPTION WHEN OTHERS THEN
  RAISE WARNING 'publication % was not updated: %', /* publication */, SQLERRM;
END ";

#[derive(Deserialize)]
struct Owner {
    schema: String,
    role: String,
    /// Our role has this one's rights.
    is_ours: bool,
    /// Our role may read the tables that this one creates.
    grants_new_tables: bool,
}

/// The script is empty if nothing is missing. No name goes into a comment, since a name may hold a line break.
pub async fn setup_script(config: &PostgresConfig) -> Result<String> {
    let session = &Session::connect(&config.server).await?;
    let Some(server) = ServerFacts::of_supported(session).await? else { return Ok(String::new()) };
    let tables = catalog::discover(session, config).await?.tables;
    let schemas: BTreeSet<&str> =
        tables.iter().filter_map(|found| found.id().namespace().last()).map(String::as_str).collect();
    let owners: Vec<Owner> = session.select(OWNERS, &[&Vec::from_iter(&schemas)]).await?;

    let mut script = Script::default();
    script.add("The server must log rows, and the role must be allowed to read that log.", server.fixes(config));
    script.add(
        "The role reads the tables that exist, and those that their owners create later.",
        grants(config, &tables, &owners),
    );

    // A table is published only once its replica identity is right, so a statement that fails or is left out does no harm.
    let minds_generated = session.version >= GENERATED_COLUMNS_VERSION;
    let mut publishable = Vec::new();
    let mut identity_fixes = Vec::new();
    for found in &tables {
        // Such a server refuses the updates of a published table whose old rows have a column that it cannot publish.
        let has_full_identity = found.facts.leaves.iter().any(|leaf| leaf.has_full_identity);
        let cannot_log_whole_rows = minds_generated && !found.table.unpublished.is_empty();
        match identity_problem(found).and_then(|problem| problem.fix) {
            None if has_full_identity && cannot_log_whole_rows => {}
            None => publishable.push(found),
            Some(_) if cannot_log_whole_rows && found.facts.spare_key_index.is_none() => {}
            Some(fix) => identity_fixes.push(format!("BEGIN; SET LOCAL lock_timeout = '2s'; {fix} COMMIT;")),
        }
    }

    let can_create_publication = server.can_publish && tables.iter().all(|found| found.facts.is_owned);
    let kind = PublicationKind::AllChanges;
    if !tables.is_empty() && !can_create_publication && publication::find(session, config, kind).await?.is_none() {
        let create = publication::create_statement(session, config, kind, &publishable);
        script.add("The publication lists the tables whose changes the server sends.", vec![create]);
        script.add(
            "This trigger publishes each new table once it has a key. To remove it, DROP its function with CASCADE.",
            publishing_trigger(&config.publication, &schemas),
        );
    }
    script.add(
        "The log must tell which row an UPDATE or a DELETE is of. To leave a table out, put it in `tables.exclude`.",
        identity_fixes,
    );
    Ok(script.paragraphs.join("\n\n"))
}

#[derive(Default)]
struct Script {
    paragraphs: Vec<String>,
}

impl Script {
    fn add(&mut self, comment: &str, statements: Vec<String>) {
        if !statements.is_empty() {
            self.paragraphs.push(format!("-- {comment}\n{}", statements.join("\n")));
        }
    }
}

fn grants(config: &PostgresConfig, tables: &[CatalogTable], owners: &[Owner]) -> Vec<String> {
    let user = sql::identifier(&config.server.login.user);
    let mut statements = Vec::new();

    let unreadable = tables.iter().filter(|found| !found.facts.can_use_schema || !found.can_select());
    for schema in unreadable.map(|found| sql::schema_name(found.id())).collect::<BTreeSet<_>>() {
        statements.push(format!("GRANT USAGE ON SCHEMA {schema} TO {user};"));
        statements.push(format!("GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {user};"));
    }
    for owner in owners.iter().filter(|owner| !owner.is_ours && !owner.grants_new_tables) {
        let role = sql::identifier(&owner.role);
        let schema = sql::identifier(&owner.schema);
        statements.push(format!(
            "ALTER DEFAULT PRIVILEGES FOR ROLE {role} IN SCHEMA {schema} GRANT SELECT ON TABLES TO {user};"
        ));
    }
    if tables.iter().any(|found| found.facts.hides_rows) {
        statements.push(format!("ALTER ROLE {user} BYPASSRLS;"));
    }
    statements
}

fn publishing_trigger(publication: &str, schemas: &BTreeSet<&str>) -> Vec<String> {
    let name = sql::identifier(&format!("publish_{publication}"));
    let home = schemas.get("public").or(schemas.first()).unwrap_or(&"public");
    let function = format!("{}.{name}()", sql::identifier(home));

    // The schemas go in last, so that nothing in their names is taken for a placeholder.
    let body = PUBLISH_NEW_TABLES
        .replace("/* publication */", &sql::literal(publication))
        .replace("/* schemas */", &sql::list(schemas.iter().map(|schema| sql::literal(schema))));
    let mut quote = "$$".to_owned();
    while body.contains(&quote) {
        quote.insert(1, '_');
    }

    vec![
        format!(
            "CREATE OR REPLACE FUNCTION {function} RETURNS event_trigger\n\
             LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS {quote}{body}{quote};"
        ),
        format!("ALTER FUNCTION {function} OWNER TO CURRENT_USER;"),
        "SET client_min_messages = warning;".to_owned(),
        format!("DROP EVENT TRIGGER IF EXISTS {name};"),
        format!("CREATE EVENT TRIGGER {name} ON ddl_command_end EXECUTE FUNCTION {function};"),
    ]
}
