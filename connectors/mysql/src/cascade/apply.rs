//! Keeps the indexes in step with logged rows, and follows the triggers among those.

use std::sync::Arc;

use pipeline_api::{Code, Error, Result, TableId};

use super::index::{Index, Trigger, Workspace};
use super::tracker::Cascades;
use crate::binlog::events::{Operation, Rows};
use crate::binlog::image::{Image, Images};
use crate::binlog::table_map::LoggedTable;
use crate::binlog::{ChangeBuffer, ChangeOrigin};
use crate::types::bytes::ByteReader;
use crate::types::cell::{self, CellWriter, Row};
use crate::types::{Charset, Storage, decode, mapping};

/// Decodes the fields of one table map that matter to cascades.
pub(super) struct RowDecoder {
    mapped_columns: Vec<u8>,
    storages: Vec<Storage>,
    fields: Vec<(Arc<Charset>, CellWriter)>,
    /// The fields of the table's own index, if it has one.
    indexed: Option<Vec<usize>>,
    /// For each of the table's children in turn, the fields that it refers to. `None` if the table map lacks one.
    referenced: Vec<Option<Vec<usize>>>,
}

impl RowDecoder {
    fn cells(&mut self, image: &Image, fields: &[usize]) -> Result<Row, &'static str> {
        let to_cell = |&field: &usize| {
            let (charset, writer) = &mut self.fields[field];
            let storage = &self.storages[field];
            image[field]
                .map(|bytes| writer.cell(|out| decode::push_logged(out, storage, charset, None, bytes)))
                .transpose()
        };
        fields.iter().map(to_cell).collect()
    }
}

/// What has come of one step through the triggers.
pub enum Followed {
    /// The step has dealt with about this many bytes.
    Bytes(usize),
    /// Nothing was done, since a row of this table has a number that its boolean column cannot hold.
    NotBoolean(TableId, usize),
}

impl Cascades {
    pub fn has_table_map(&self, id: &TableId, columns: &[u8]) -> bool {
        self.decoders.get(id).is_some_and(|decoder| decoder.mapped_columns == columns)
    }

    /// Makes ready for the rows of a table map. `logged` is what `columns` parse to, and `charsets` has an entry for each.
    pub fn set_table_map(
        &mut self,
        work: &mut Workspace,
        id: &TableId,
        columns: &[u8],
        (logged, charsets): (LoggedTable, Vec<Arc<Charset>>),
    ) {
        let field_of = |name: &String| logged.columns.iter().position(|column| column.name.to_lowercase() == *name);
        let type_of = |field: &usize| mapping::of_storage(&logged.columns[*field].storage);

        let indexed = self.index_in_any_state(id).map(|index| {
            let columns = index.layout.columns.iter();
            columns.map(|(name, ty)| field_of(name).filter(|field| type_of(field) == *ty)).collect::<Option<Vec<_>>>()
        });
        if indexed == Some(None) {
            self.miss(&mut work.store, id);
        }
        let children = self.children_of.get(id).into_iter().flatten();
        let referenced = children
            .map(|(child, key)| self.children[child].keys[*key].referenced.iter().map(field_of).collect())
            .collect();

        let writers = (0..logged.columns.len()).map(|field| CellWriter::new(&type_of(&field)));
        let decoder = RowDecoder {
            mapped_columns: columns.to_vec(),
            fields: charsets.into_iter().zip(writers).collect(),
            storages: logged.columns.iter().map(|column| column.storage.clone()).collect(),
            indexed: indexed.flatten(),
            referenced,
        };
        self.decoders.insert(id.clone(), decoder);
    }

    pub(super) fn index_in_any_state(&self, id: &TableId) -> Option<&Index> {
        let building = self.build.as_ref().filter(|build| build.id == *id).map(|build| &build.index);
        building.or(self.children.get(id)?.index.as_ref())
    }

    /// Whether the event needs to be seen row by row. An insert into a mere parent does not.
    pub fn needs(&self, id: &TableId, operation: Operation) -> bool {
        if operation == Operation::Insert { self.children.contains_key(id) } else { self.tracks(id) }
    }

    /// How many bytes the event's first row has.
    pub fn first_row_length(&self, id: &TableId, rows: &Rows) -> Result<usize> {
        let storages = &self.decoders.get(id).ok_or_else(|| damaged(id))?.storages;
        let mut reader = ByteReader::new(rows.images);
        let fits =
            rows.columns == storages.len() && Images::default().read(&mut reader, rows.operation, storages).is_some();
        if fits { Ok(rows.images.len() - reader.rest().len()) } else { Err(damaged(id)) }
    }

    /// Takes an event with one row, whose transaction starts at `position`. The caller then [follows](Self::follow) its
    /// triggers.
    pub async fn apply_row(&mut self, work: &mut Workspace, id: &TableId, row: &Rows<'_>, position: u64) -> Result<()> {
        let mut decoder = self.decoders.remove(id).ok_or_else(|| damaged(id))?;
        let mut images = Images::default();
        images.read(&mut ByteReader::new(row.images), row.operation, &decoder.storages).ok_or_else(|| damaged(id))?;
        let versions =
            [(row.operation != Operation::Insert, &images.old), (row.operation != Operation::Delete, &images.new)];
        let [old, new] = versions.map(|(exists, image)| exists.then_some(image));
        let bad_value = |cause| Error::new(Code::BadValue, format!("a row of {id}: {cause}"));

        if let Some(fields) = decoder.indexed.take() {
            let [old, new] = [old, new].map(|image| image.map(|image| decoder.cells(image, &fields)).transpose());
            self.change_index(work, id, position, [old.map_err(bad_value)?, new.map_err(bad_value)?]).await?;
            decoder.indexed = Some(fields);
        }

        let mut unlinked = Vec::new();
        if let Some(old) = old.filter(|_| row.checks_foreign_keys) {
            let referenced = std::mem::take(&mut decoder.referenced);
            for ((child, number), fields) in self.children_of.get(id).into_iter().flatten().zip(&referenced) {
                let Some(fields) = fields else {
                    unlinked.push(child.clone());
                    continue;
                };
                if new.is_some_and(|new| fields.iter().all(|&field| new[field] == old[field])) {
                    continue;
                }
                let old = decoder.cells(old, fields).map_err(bad_value)?;
                let new = new.map(|new| decoder.cells(new, fields)).transpose().map_err(bad_value)?;
                let trigger = Trigger::new(*number, &self.children[child].keys[*number], old, new);
                self.triggers.extend(trigger.map(|trigger| (child.clone(), trigger)));
            }
            decoder.referenced = referenced;
        }

        self.decoders.insert(id.clone(), decoder);
        unlinked.iter().for_each(|child| self.miss(&mut work.store, child));
        Ok(())
    }

    async fn change_index(
        &mut self,
        work: &mut Workspace,
        id: &TableId,
        position: u64,
        rows: [Option<Row>; 2],
    ) -> Result<()> {
        let [old, new] = rows.each_ref().map(Option::as_ref);
        if let Some(build) = self.build.as_mut().filter(|build| build.id == *id) {
            return build.note_change(work, position, [old, new]);
        }
        match self.children.get(id).and_then(|child| child.index.as_ref()) {
            Some(index) => index.change(work, old, new).await,
            None => Ok(()),
        }
    }

    /// The child of the trigger that is to be followed next.
    pub fn next_child(&self) -> Option<&TableId> {
        self.triggers.last().map(|(child, _)| child)
    }

    /// Makes the next change of [`Self::next_child`], and adds it to that table's buffer if it is captured.
    pub async fn follow(
        &mut self,
        work: &mut Workspace,
        buffer: Option<&mut ChangeBuffer>,
        origin: ChangeOrigin,
    ) -> Result<Followed> {
        let Some((id, mut trigger)) = self.triggers.pop() else { return Ok(Followed::Bytes(0)) };
        let Some(child) = self.children.get(&id) else { return Ok(Followed::Bytes(0)) };
        let fits = |index: &&Index| buffer.as_ref().is_none_or(|buffer| index.layout.fits(&buffer.table));
        let Some(index) = child.index.as_ref().filter(fits) else {
            match self.build.as_mut().filter(|build| build.id == id) {
                Some(build) => build.note_trigger(work, origin.position, &trigger)?,
                None => self.drop_index(&mut work.store, &id),
            }
            self.miss_trigger(&mut work.store, &id, &trigger);
            return Ok(Followed::Bytes(1));
        };

        let Some((old, new)) = index.next_change(work, &mut trigger).await? else { return Ok(Followed::Bytes(1)) };
        if !trigger.is_predictable(&child.keys) {
            self.miss(&mut work.store, &id);
            return Ok(Followed::Bytes(1));
        }
        self.triggers.push((id.clone(), trigger));

        if let Some(buffer) = buffer
            && let Some(column) = buffer.push_cells(&old, new.as_ref(), origin)?
        {
            return Ok(Followed::NotBoolean(id, column));
        }
        index.change(work, Some(&old), new.as_ref()).await?;

        let mut unlinked = Vec::new();
        for (grandchild, number) in self.children_of.get(&id).into_iter().flatten() {
            let key = &self.children[grandchild].keys[*number];
            let new_values = new.as_ref().and_then(|new| index.layout.pick(new, &key.referenced));
            match index.layout.pick(&old, &key.referenced) {
                Some(old_values) => {
                    let trigger = Trigger::new(*number, key, old_values, new_values);
                    self.triggers.extend(trigger.map(|trigger| (grandchild.clone(), trigger)));
                }
                None => unlinked.push(grandchild.clone()),
            }
        }
        unlinked.iter().for_each(|grandchild| self.miss(&mut work.store, grandchild));
        Ok(Followed::Bytes(cell::size(&old)))
    }
}

fn damaged(id: &TableId) -> Error {
    Error::new(Code::BadReply, format!("a row event of {id} does not fit its table map"))
}
