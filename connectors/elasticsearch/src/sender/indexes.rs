//! The steps that concern whole indexes. Each looks at what the cluster has, so it can be done twice.
//!
//! Every change of aliases also takes away an alias of this connection, which must exist. So an instance that has been
//! replaced can make none.

use pipeline_api::{Code, Error, Result, Sweep, TableSchema};
use reqwest::Method;
use serde_json::{Value, json};

use super::Sender;
use super::bulk::{self, Ingest};
use crate::client::Request;
use crate::document::{fields, scalar};
use crate::index::{self, Index, Scroll, is_writer_alias, name_of, new_writer_alias};
use crate::inspect::check_takeover;
use crate::mapping::{self, Edits};
use crate::step::Document;

/// The settings that say what has happened to an index, and not how it is to be.
const OWN_SETTINGS: [&str; 10] = [
    "index.uuid",
    "index.version.",
    "index.creation_date",
    "index.provided_name",
    "index.blocks.",
    "index.resize.",
    "index.history.",
    "index.verified_",
    "index.routing.allocation.initial_recovery.",
    "index.remote_store.",
];

const REPLACE_DOCUMENTS: &str = "`pipeline resnapshot FILE TABLE` replaces every document";

/// Which documents a new index gets from the one before.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Copying {
    Nothing,
    All,
    /// A re-snapshot will replace them, and readers are not to find an empty index until then.
    WhatFits,
}

fn add_write_alias(index: &str, alias: &str) -> Value {
    json!({"add": {"index": index, "alias": alias, "is_hidden": true, "is_write_index": true}})
}

fn remove(index: &str, alias: &str) -> Value {
    json!({"remove": {"index": index, "alias": alias, "must_exist": true}})
}

fn gone(name: &str) -> Error {
    Error::new(Code::Conflict, format!("index {name} has been deleted, or another instance has taken it over"))
}

impl Sender {
    /// Returns this connection's alias of the table's write index. The first call creates or takes over that index.
    pub async fn attach(&mut self, schema: &TableSchema) -> Result<String> {
        let name = name_of(&schema.id);
        if let Some(alias) = self.aliases.get(&name) {
            return Ok(alias.clone());
        }
        let searched = self.own_index(&name).await?;
        let written = Index::written(&self.client, &name).await?;

        // Any other index with such an alias is a copy that has been cut short.
        let is_write_index = |index: &&Index| {
            index.aliases.iter().any(|(alias, how)| is_writer_alias(&name, alias) && how["is_write_index"] == true)
        };
        let is_ours = |index: &&Index| index.owner() == Some(self.owner());
        let write_index = written.iter().filter(is_ours).find(is_write_index).unwrap_or(&searched);
        let alias = new_writer_alias(&name);
        let mut actions = vec![add_write_alias(&write_index.name, &alias)];
        for index in &written {
            if index.name != write_index.name && index.name != searched.name {
                actions.push(json!({"remove_index": {"index": index.name}}));
            } else {
                actions.extend(
                    index
                        .aliases
                        .keys()
                        .filter(|alias| is_writer_alias(&name, alias))
                        .map(|alias| remove(&index.name, alias)),
                );
            }
        }
        // An instance that was frozen before it looked must not take the aliases of its successor.
        self.document.store(&self.client).await?;
        self.change_aliases(actions).await?;
        self.aliases.insert(name, alias.clone());
        Ok(alias)
    }

    /// The index that readers search. It is created without a mapping, so that a template's fields come first.
    async fn own_index(&mut self, name: &str) -> Result<Index> {
        let index = match Index::find(&self.client, name).await? {
            Some(index) if index.owner() == Some(self.owner()) => return Ok(index),
            Some(index) => {
                check_takeover(&self.config, &self.client, &index).await?;
                index
            }
            None => {
                self.client.call::<Value>(Request::new(Method::PUT, &[name])).await?;
                tracing::info!("created index {name}");
                Index::find(&self.client, name).await?.ok_or_else(|| gone(name))?
            }
        };
        // What was being built aside belongs to the index that is no more.
        for stale in Index::written(&self.client, name).await?.iter().filter(|stale| stale.name != index.name) {
            self.client.find::<Value>(Request::new(Method::DELETE, &[&stale.name])).await?;
        }
        index.set_owner(&self.client, &self.owner()).await?;
        Ok(index)
    }

    async fn change_aliases(&self, actions: Vec<Value>) -> Result<()> {
        let reply: Value =
            self.client.call(Request::new(Method::POST, &["_aliases"]).json(&json!({"actions": actions}))).await?;
        // Until every node knows of the change, one of them may still take a write through an old alias.
        if reply["acknowledged"] != true {
            return Err(Error::new(
                Code::Busy,
                format!("{}: not every node has confirmed a change of aliases", self.client),
            ));
        }
        Ok(())
    }

    /// The write index with this connection's alias, and the index that readers search.
    async fn indexes(&mut self, schema: &TableSchema) -> Result<(Index, String, Index)> {
        let name = name_of(&schema.id);
        let alias = self.attach(schema).await?;
        let written = Index::find(&self.client, &alias).await?.ok_or_else(|| gone(&name))?;
        Ok((written, alias, Index::find(&self.client, &name).await?.ok_or_else(|| gone(&name))?))
    }

    pub async fn extend(&mut self, schema: &TableSchema) -> Result<()> {
        let alias = self.attach(schema).await?;
        let index = Index::find(&self.client, &alias).await?.ok_or_else(|| gone(&name_of(&schema.id)))?;
        let missing = mapping::missing(&index.mappings, &mapping::properties(schema));
        if !missing.is_empty() {
            self.client
                .call::<Value>(Request::new(Method::PUT, &[&alias, "_mapping"]).json(&json!({"properties": missing})))
                .await?;
        }
        Ok(())
    }

    /// The new index has the settings and the mapping of the old one, and the step's number in its name.
    pub(super) async fn rebuild(
        &mut self,
        schema: &TableSchema,
        number: u64,
        edits: &Edits,
        copying: Copying,
    ) -> Result<()> {
        let name = name_of(&schema.id);
        let new_index = index::aside_name(&name, number);
        let (old, alias, searched) = self.indexes(schema).await?;
        if old.name == new_index {
            return self.extend(schema).await;
        }

        let source = &old.mappings["_source"];
        if copying == Copying::All
            && (source["enabled"] == false || source.get("includes").is_some() || source.get("excludes").is_some())
        {
            let message = "it must be copied for its new columns, and its mapping leaves fields out of `_source`";
            return Err(Error::new(Code::SchemaChange, message).with_fix(REPLACE_DOCUMENTS));
        }

        let copier = new_writer_alias(&name);
        let mut settings = old.settings.clone();
        settings.retain(|setting, _| !OWN_SETTINGS.iter().any(|own| setting.starts_with(own)));
        let mappings = edits.carry_over(old.mappings.clone(), &mapping::properties(schema));
        let definition = json!({"settings": settings, "mappings": mappings, "aliases": {&copier: {"is_hidden": true}}});
        self.client.call::<Value>(Request::new(Method::PUT, &[&new_index]).json(&definition)).await?;
        tracing::info!("building index {name} aside, as {new_index}. Its readers see the old one until that is whole");
        if copying != Copying::Nothing && source["enabled"] != false {
            self.copy(schema, &alias, &copier, edits, copying).await?;
        }

        let leave = if old.name == searched.name {
            remove(&old.name, &alias)
        } else {
            json!({"remove_index": {"index": old.name}})
        };
        self.change_aliases(vec![leave, remove(&new_index, &copier), add_write_alias(&new_index, &alias)]).await?;
        self.extend(schema).await
    }

    async fn copy(&self, schema: &TableSchema, from: &str, to: &String, edits: &Edits, copying: Copying) -> Result<()> {
        let mut scroll = Scroll::new(&self.client, from);
        while let Some(hits) = scroll.next_page().await? {
            let mut sources = Vec::new();
            for hit in &hits {
                let mut members = fields(hit.source(&name_of(&schema.id))?.as_bytes());
                edits.apply(&mut members);
                sources.push(serde_json::to_vec(&members)?);
            }
            let documents = hits.iter().zip(&sources).map(|(hit, source)| Document {
                table: 0,
                version: hit.version,
                id: &hit.id,
                source,
            });
            let aliases = std::slice::from_ref(to);
            let rejected = bulk::send(&self.client, &self.config, aliases, documents.collect(), Ingest::Done).await?;
            if let Some(first) = rejected.first().filter(|_| copying == Copying::All) {
                let message =
                    format!("its document {} does not fit the new columns: {}", first.document.id, first.cause);
                return Err(Error::new(Code::SchemaChange, message).with_fix(REPLACE_DOCUMENTS));
            }
        }
        Ok(())
    }

    /// Every alias that the user has given the old index moves too.
    pub(super) async fn swap(&mut self, schema: &TableSchema) -> Result<()> {
        let name = name_of(&schema.id);
        let (written, alias, searched) = self.indexes(schema).await?;
        if written.name == searched.name {
            return Ok(());
        }
        index::refresh(&self.client, &alias).await?;

        let mut aliases = searched.aliases;
        aliases.retain(|alias, _| !is_writer_alias(&name, alias));
        aliases.entry(name.clone()).or_insert(json!({}));
        let next_alias = new_writer_alias(&name);
        let mut actions = vec![
            remove(&written.name, &alias),
            add_write_alias(&written.name, &next_alias),
            json!({"remove_index": {"index": searched.name}}),
        ];
        for (alias, mut how) in aliases {
            how["index"] = json!(written.name);
            how["alias"] = json!(alias);
            actions.push(json!({"add": how}));
        }
        self.change_aliases(actions).await?;
        tracing::info!("index {name} is now {}", written.name);
        self.aliases.insert(name, next_alias);
        Ok(())
    }

    pub(super) async fn cut(&mut self, schema: &TableSchema, sweep: &Sweep, up_to: u64, version: u64) -> Result<()> {
        let alias = self.attach(schema).await?;
        let mut scroll = Scroll::new(&self.client, &alias);
        while let Some(hits) = scroll.next_page().await? {
            let mut deletes = Vec::new();
            for hit in hits.iter().filter(|hit| hit.version <= up_to) {
                let is_taken = sweep.takes_all() || {
                    let source: Value = serde_json::from_str(hit.source(&name_of(&schema.id))?)?;
                    sweep.takes(|column| scalar(schema, &source, column))
                };
                if is_taken {
                    deletes.push(Document { table: 0, version, id: &hit.id, source: &[] });
                }
            }
            if let Some(first) =
                bulk::send(&self.client, &self.config, std::slice::from_ref(&alias), deletes, Ingest::Due)
                    .await?
                    .first()
            {
                return Err(Error::new(
                    Code::ServerRefused,
                    format!("its document {} cannot be deleted: {}", first.document.id, first.cause),
                ));
            }
        }
        Ok(())
    }

    pub(super) async fn drop_indexes(&mut self, name: &str) -> Result<()> {
        self.aliases.remove(name);
        let mut indexes = Index::written(&self.client, name).await?;
        indexes.extend(Index::find(&self.client, name).await?);
        self.document.store(&self.client).await?;
        for index in indexes.iter().filter(|index| index.owner() == Some(self.owner())) {
            self.client.find::<Value>(Request::new(Method::DELETE, &[&index.name])).await?;
        }
        Ok(())
    }
}
