//! Reads from the catalog how the targets are defined.

use std::collections::{BTreeMap, BTreeSet};

use pipeline_api::Result;
use pipeline_sql::{ForeignKey, Generation, SqlType, TableName, Target, TargetColumn, UniqueKey, Values};

use super::ddl::table;
use super::types;
use crate::client::{Session, Statement, sql};
use crate::types::declaration::with_collation;

/// Describes tables of several databases.
pub struct Catalog<'a> {
    pub session: &'a mut Session,
    /// The server takes the names of tables in any letter case, and may list them in lower case.
    pub folds_names: bool,
    pub wanted: &'a [TableName],
}

impl Catalog<'_> {
    pub async fn describe(mut self) -> Result<BTreeMap<TableName, Target>> {
        let mut by_schema = BTreeMap::<&str, Vec<String>>::new();
        for name in self.wanted {
            by_schema.entry(&name.schema).or_default().push(sql::literal(&name.name));
        }
        let spellings: BTreeMap<TableName, &TableName> =
            self.wanted.iter().map(|name| (self.folded(&name.schema, &name.name), name)).collect();

        let mut targets = BTreeMap::new();
        for (schema, names) in by_schema {
            let is_wanted = |prefix: &str| {
                format!(
                    "{prefix}TABLE_SCHEMA = {} AND {prefix}TABLE_NAME IN ({})",
                    sql::literal(schema),
                    names.join(", ")
                )
            };
            self.read_tables(&is_wanted(""), &spellings, &mut targets).await?;
            self.read_columns(&is_wanted(""), &mut targets).await?;
            self.read_unique_keys(&is_wanted(""), &mut targets).await?;
            self.read_triggers(schema, &names, &mut targets).await?;
            for key in self.read_foreign_keys(&format!("({}) OR ({})", is_wanted(""), is_wanted("REFERENCED_"))).await?
            {
                let ends = if key.child == key.parent { vec![&key.child] } else { vec![&key.child, &key.parent] };
                for end in ends {
                    let Some(target) = targets.get_mut(end).filter(|_| *end == self.folded(schema, &end.name)) else {
                        continue;
                    };
                    target.foreign_keys.push(key.clone());
                }
            }
        }

        let spelt = |name: TableName| spellings.get(&name).map_or(name, |name| (*name).clone());
        let finish = |(name, mut target): (TableName, Target)| {
            for key in &mut target.foreign_keys {
                key.child = spelt(key.child.clone());
                key.parent = spelt(key.parent.clone());
            }
            target.row_id = row_id(&target);
            (spelt(name), target)
        };
        Ok(targets.into_iter().map(finish).collect())
    }

    fn folded(&self, schema: &str, name: &str) -> TableName {
        if self.folds_names {
            TableName::new(&schema.to_lowercase(), &name.to_lowercase())
        } else {
            TableName::new(schema, name)
        }
    }

    async fn rows<const N: usize>(&mut self, query: String) -> Result<Vec<[String; N]>> {
        let rows = self.session.texts(Statement::frequent(query)).await?;
        Ok(rows.into_iter().filter_map(|row| row.try_into().ok()).collect())
    }

    async fn read_tables(
        &mut self,
        is_wanted: &str,
        spellings: &BTreeMap<TableName, &TableName>,
        targets: &mut BTreeMap<TableName, Target>,
    ) -> Result<()> {
        let query = format!("SELECT TABLE_SCHEMA, TABLE_NAME, ENGINE FROM information_schema.TABLES WHERE {is_wanted}");
        for [schema, name, engine] in self.rows(query).await? {
            let name = self.folded(&schema, &name);
            let obstacle = match engine.as_str() {
                "InnoDB" => None,
                "" => Some("it is a view".to_owned()),
                _ => Some(format!("its engine is {engine}, and only InnoDB commits rows together with the marker")),
            };
            if spellings.contains_key(&name) {
                let own_rows = table(&name);
                let target = Target {
                    own_rows,
                    columns: Vec::new(),
                    unique_keys: Vec::new(),
                    foreign_keys: Vec::new(),
                    row_id: Vec::new(),
                    triggers: Vec::new(),
                    may_hide_triggers: false,
                    obstacle,
                    incarnation: 0,
                };
                targets.insert(name, target);
            }
        }
        Ok(())
    }

    async fn read_columns(&mut self, is_wanted: &str, targets: &mut BTreeMap<TableName, Target>) -> Result<()> {
        let query = format!(
            "SELECT TABLE_SCHEMA, TABLE_NAME, COLUMN_NAME, COLUMN_TYPE, COLLATION_NAME, IS_NULLABLE, COLUMN_DEFAULT IS NOT NULL, \
             EXTRA, GENERATION_EXPRESSION FROM information_schema.COLUMNS WHERE {is_wanted} ORDER BY ORDINAL_POSITION"
        );
        for [schema, table, name, sql_type, collation, nullable, has_default, extra, expression] in
            self.rows(query).await?
        {
            let Some(target) = targets.get_mut(&self.folded(&schema, &table)) else { continue };
            let declaration = with_collation(&sql_type, Some(collation.as_str()).filter(|name| !name.is_empty()));
            let ty =
                types::parse(&declaration).unwrap_or_else(|| SqlType::new(declaration, Values::Other { digits: None }));
            target.columns.push(TargetColumn {
                name,
                is_lossy: matches!(ty.values, Values::Float { .. }) && sql_type.contains(','),
                ty,
                is_nullable: nullable == "YES",
                has_default: has_default == "1" || extra.contains("auto_increment") || !expression.is_empty(),
                generation: if expression.is_empty() { Generation::None } else { Generation::Computed },
                // AUTO_INCREMENT follows the rows by itself.
                sequence: None,
            });
        }
        Ok(())
    }

    async fn read_unique_keys(&mut self, is_wanted: &str, targets: &mut BTreeMap<TableName, Target>) -> Result<()> {
        let query = format!(
            "SELECT TABLE_SCHEMA, TABLE_NAME, INDEX_NAME, COLUMN_NAME, SUB_PART FROM information_schema.STATISTICS \
             WHERE {is_wanted} AND NON_UNIQUE = 0 ORDER BY SEQ_IN_INDEX"
        );
        // An expression or a prefix has no column.
        let mut keys = BTreeMap::<(TableName, String), Vec<Option<String>>>::new();
        for [schema, table, index, column, prefix] in self.rows(query).await? {
            keys.entry((self.folded(&schema, &table), index))
                .or_default()
                .push(Some(column).filter(|name| !name.is_empty() && prefix.is_empty()));
        }
        for ((table, name), parts) in keys {
            let Some(target) = targets.get_mut(&table) else { continue };
            let columns = parts.into_iter().collect::<Option<_>>().unwrap_or_default();
            target.unique_keys.push(UniqueKey { is_primary: name == "PRIMARY", name, columns });
        }
        Ok(())
    }

    /// The server lists only those of the tables on which the user has the right `TRIGGER`.
    async fn read_triggers(
        &mut self,
        schema: &str,
        names: &[String],
        targets: &mut BTreeMap<TableName, Target>,
    ) -> Result<()> {
        let query = format!(
            "SELECT EVENT_OBJECT_TABLE, TRIGGER_NAME FROM information_schema.TRIGGERS \
             WHERE EVENT_OBJECT_SCHEMA = {} AND EVENT_OBJECT_TABLE IN ({}) ORDER BY TRIGGER_NAME",
            sql::literal(schema),
            names.join(", ")
        );
        for [table, trigger] in self.rows(query).await? {
            targets.entry(self.folded(schema, &table)).and_modify(|target| target.triggers.push(trigger));
        }

        // A right that comes from a role is not listed here, and so counts as missing.
        let is_own =
            "PRIVILEGE_TYPE = 'TRIGGER' AND REPLACE(GRANTEE, CHAR(39 USING utf8mb4), SPACE(0)) = CURRENT_USER()";
        let query = format!(
            "SELECT t.TABLE_NAME FROM information_schema.TABLES t \
             WHERE t.TABLE_SCHEMA = {schema} AND t.TABLE_NAME IN ({names}) \
             AND NOT EXISTS (SELECT 1 FROM information_schema.USER_PRIVILEGES WHERE {is_own}) \
             AND NOT EXISTS (SELECT 1 FROM information_schema.SCHEMA_PRIVILEGES WHERE {is_own} AND {schema} LIKE TABLE_SCHEMA) \
             AND t.TABLE_NAME NOT IN \
             (SELECT TABLE_NAME FROM information_schema.TABLE_PRIVILEGES WHERE {is_own} AND TABLE_SCHEMA = {schema})",
            schema = sql::literal(schema),
            names = names.join(", ")
        );
        for [table] in self.rows(query).await? {
            targets.entry(self.folded(schema, &table)).and_modify(|target| target.may_hide_triggers = true);
        }
        Ok(())
    }

    async fn read_foreign_keys(&mut self, is_wanted: &str) -> Result<Vec<ForeignKey>> {
        let query = format!(
            "SELECT TABLE_SCHEMA, TABLE_NAME, CONSTRAINT_NAME, COLUMN_NAME, REFERENCED_TABLE_SCHEMA, REFERENCED_TABLE_NAME, \
             REFERENCED_COLUMN_NAME FROM information_schema.KEY_COLUMN_USAGE WHERE REFERENCED_TABLE_NAME IS NOT NULL AND ({is_wanted}) \
             ORDER BY ORDINAL_POSITION"
        );
        let mut keys = BTreeMap::new();
        for [schema, table, name, column, parent_schema, parent, parent_column] in self.rows(query).await? {
            let child = self.folded(&schema, &table);
            let parent = self.folded(&parent_schema, &parent);
            let key = keys.entry((child.clone(), name)).or_insert(ForeignKey {
                child,
                child_columns: Vec::new(),
                parent,
                parent_columns: Vec::new(),
                follows_updates: false,
            });
            key.child_columns.push(column);
            key.parent_columns.push(parent_column);
        }

        let schemas = BTreeSet::from_iter(keys.keys().map(|(child, _)| sql::literal(&child.schema)));
        for schema in schemas {
            let query = format!(
                "SELECT CONSTRAINT_SCHEMA, TABLE_NAME, CONSTRAINT_NAME FROM information_schema.REFERENTIAL_CONSTRAINTS \
                 WHERE CONSTRAINT_SCHEMA = {schema} AND UPDATE_RULE NOT IN ('RESTRICT', 'NO ACTION')"
            );
            for [schema, table, name] in self.rows(query).await? {
                keys.entry((self.folded(&schema, &table), name)).and_modify(|key| key.follows_updates = true);
            }
        }
        Ok(keys.into_values().collect())
    }
}

fn row_id(target: &Target) -> Vec<String> {
    let is_required = |name: &String| target.column(name).is_some_and(|column| !column.is_nullable);
    let key = target
        .primary_key()
        .into_iter()
        .chain(&target.unique_keys)
        .find(|key| !key.columns.is_empty() && key.columns.iter().all(is_required));
    key.iter().flat_map(|key| &key.columns).map(|name| sql::identifier(name)).collect()
}
