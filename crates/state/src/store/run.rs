//! A file of entries in the order of their keys, which never changes once it is whole.
//!
//! After the line `pipeline-run 1` come [frames](super::frames) of three kinds. A *block* has entries: a key and a value,
//! each after its length. An empty value removes the key. A *segment* follows some dozens of blocks, and has the filter of
//! their keys and then their index. The last frame has the run's last key, and then the index of the segments. An index
//! gives each frame's first key, its offset in 64 bits and its length in 32.
//!
//! Only the last frame always stays in memory, and the segments share a cache.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use pipeline_api::Result;
use quick_cache::Weighter;
use serde::{Deserialize, Serialize};

use super::filter::{self, KeyHash};
use super::frames::{self, FRAME_HEADER_BYTES};
use crate::bytes::{Cursor, Key, Value, put_sized};

pub const HEADER: &[u8] = b"pipeline-run 1\n";

/// A run as a checkpoint names it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredRun {
    pub file: String,
    pub length: u64,
    /// Where its last frame starts.
    pub index: u64,
}

/// One line of an index.
pub struct IndexEntry {
    pub first_key: Key,
    pub offset: u64,
    pub length: u32,
}

impl IndexEntry {
    pub fn put(&self, out: &mut Vec<u8>) {
        put_sized(out, &self.first_key);
        out.extend_from_slice(&self.offset.to_be_bytes());
        out.extend_from_slice(&self.length.to_be_bytes());
    }

    fn read_all(mut bytes: Cursor) -> Vec<Self> {
        let mut entries = Vec::new();
        while !bytes.is_empty() {
            let first_key = Key::from_slice(bytes.sized());
            entries.push(Self {
                first_key,
                offset: u64::from_be_bytes(bytes.array()),
                length: u32::from_be_bytes(bytes.array()),
            });
        }
        entries
    }
}

/// The frame of an index that would have `key`, or the first if the key comes before all.
#[inline]
fn place_of(index: &[IndexEntry], key: &[u8]) -> usize {
    index.partition_point(|entry| entry.first_key[..] <= *key).saturating_sub(1)
}

pub struct Segment {
    filter: Vec<u8>,
    blocks: Vec<IndexEntry>,
}

#[derive(Clone)]
pub struct SegmentBytes;

impl Weighter<(u64, usize), Arc<Segment>> for SegmentBytes {
    fn weight(&self, _: &(u64, usize), segment: &Arc<Segment>) -> u64 {
        let keys: usize = segment.blocks.iter().map(|block| block.first_key.len()).sum();
        (segment.filter.len() + size_of_val(&segment.blocks[..]) + keys) as u64
    }
}

/// The segments of a store's runs, by the run's number and the segment's.
pub type SegmentCache = quick_cache::sync::Cache<(u64, usize), Arc<Segment>, SegmentBytes>;

pub struct Run {
    pub stored: StoredRun,
    path: PathBuf,
    file: File,
    number: u64,
    segments: Vec<IndexEntry>,
    last_key: Key,
}

impl Run {
    pub fn open(folder: &Path, stored: StoredRun) -> Result<Self> {
        static OPENED_RUNS: AtomicU64 = AtomicU64::new(0);

        let path = folder.join(&stored.file);
        let failed = |cause| frames::read_error(&path, cause);
        let mut file = File::open(&path).map_err(failed)?;
        frames::read_header(&mut file, HEADER).map_err(failed)?;

        let number = OPENED_RUNS.fetch_add(1, Ordering::Relaxed);
        let mut run = Self { stored, path, file, number, segments: Vec::new(), last_key: Key::new() };
        let mut frame = Vec::new();
        run.read_frame(run.stored.index, run.stored.length.saturating_sub(run.stored.index) as u32, &mut frame)?;
        let mut bytes = Cursor::new(&frame[FRAME_HEADER_BYTES..]);
        run.last_key = Key::from_slice(bytes.sized());
        run.segments = IndexEntry::read_all(bytes);
        Ok(run)
    }

    pub fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    /// Reads a frame with its header.
    fn read_frame(&self, offset: u64, length: u32, frame: &mut Vec<u8>) -> Result<()> {
        frame.resize(length as usize, 0);
        let read = self.file.read_exact_at(frame, offset).and_then(|()| frames::check_frame(frame));
        read.map_err(|cause| frames::read_error(&self.path, cause))
    }

    fn segment(&self, place: usize, cache: Option<&SegmentCache>) -> Result<Arc<Segment>> {
        if let Some(segment) = cache.and_then(|cache| cache.get(&(self.number, place))) {
            return Ok(segment);
        }
        let IndexEntry { offset, length, .. } = self.segments[place];
        let mut frame = Vec::new();
        self.read_frame(offset, length, &mut frame)?;
        let mut bytes = Cursor::new(&frame[FRAME_HEADER_BYTES..]);
        let segment = Arc::new(Segment { filter: bytes.sized().to_vec(), blocks: IndexEntry::read_all(bytes) });
        if let Some(cache) = cache {
            cache.insert((self.number, place), segment.clone());
        }
        Ok(segment)
    }

    /// Frees the run's part of the cache.
    pub fn leave(&self, cache: &SegmentCache) {
        for place in 0..self.segments.len() {
            cache.remove(&(self.number, place));
        }
    }

    /// The segment that may have the key, unless the run certainly lacks it.
    #[inline]
    pub fn segment_with(&self, key: &[u8], hash: KeyHash, cache: &SegmentCache) -> Result<Option<Arc<Segment>>> {
        if *key > self.last_key[..] || self.segments.first().is_none_or(|first| *key < first.first_key[..]) {
            return Ok(None);
        }
        let segment = self.segment(place_of(&self.segments, key), Some(cache))?;
        Ok(filter::may_contain(&segment.filter, hash).then_some(segment))
    }

    /// Returns `None` if the run knows nothing of the key. An empty value means that the key has been removed.
    pub fn get(&self, key: &[u8], hash: KeyHash, cache: &SegmentCache) -> Result<Option<Value>> {
        let Some(segment) = self.segment_with(key, hash, cache)? else { return Ok(None) };
        let Some(block) = segment.blocks.get(place_of(&segment.blocks, key)) else { return Ok(None) };
        let mut frame = Vec::new();
        self.read_frame(block.offset, block.length, &mut frame)?;

        let mut entries = Cursor::new(&frame[FRAME_HEADER_BYTES..]);
        while !entries.is_empty() {
            let (found, value) = (entries.sized(), entries.sized());
            if found >= key {
                return Ok((found == key).then(|| Value::from_slice(value)));
            }
        }
        Ok(None)
    }

    /// A cursor at the first key from `from` on. Returns `None` if the run has no such key with this prefix for certain.
    pub fn cursor<'a>(
        &'a self,
        prefix: &[u8],
        from: &[u8],
        cache: Option<&'a SegmentCache>,
    ) -> Result<Option<RunCursor<'a>>> {
        let Some(first) = self.segments.first() else { return Ok(None) };
        if *from > self.last_key[..] || (first.first_key[..] > *prefix && !first.first_key.starts_with(prefix)) {
            return Ok(None);
        }
        let segment_place = place_of(&self.segments, from);
        let segment = self.segment(segment_place, cache)?;
        let next_block = place_of(&segment.blocks, from);
        let mut cursor = RunCursor {
            run: self,
            cache,
            segment_place,
            segment,
            next_block,
            block: Vec::new(),
            key: 0..0,
            value: 0..0,
        };
        cursor.advance()?;
        while cursor.entry().is_some_and(|(key, _)| key < from) {
            cursor.advance()?;
        }
        Ok(Some(cursor))
    }
}

pub struct RunCursor<'a> {
    run: &'a Run,
    cache: Option<&'a SegmentCache>,
    segment_place: usize,
    segment: Arc<Segment>,
    next_block: usize,
    /// The frame of the current block. It is empty after the last.
    block: Vec<u8>,
    key: std::ops::Range<usize>,
    value: std::ops::Range<usize>,
}

impl RunCursor<'_> {
    #[inline]
    pub fn entry(&self) -> Option<(&[u8], &[u8])> {
        if self.block.is_empty() {
            None
        } else {
            Some((&self.block[self.key.clone()], &self.block[self.value.clone()]))
        }
    }

    #[inline]
    pub fn advance(&mut self) -> Result<()> {
        let mut start = self.value.end;
        if start >= self.block.len() {
            self.read_next_block()?;
            start = FRAME_HEADER_BYTES.min(self.block.len());
        }
        let mut entry = Cursor::new(&self.block[start..]);
        for range in [&mut self.key, &mut self.value] {
            let length = entry.sized().len();
            let end = self.block.len() - entry.rest().len();
            *range = end - length..end;
        }
        Ok(())
    }

    fn read_next_block(&mut self) -> Result<()> {
        if self.next_block >= self.segment.blocks.len() && self.segment_place + 1 < self.run.segments.len() {
            self.segment_place += 1;
            self.segment = self.run.segment(self.segment_place, self.cache)?;
            self.next_block = 0;
        }
        match self.segment.blocks.get(self.next_block) {
            Some(block) => self.run.read_frame(block.offset, block.length, &mut self.block)?,
            None => self.block.clear(),
        }
        self.next_block += 1;
        Ok(())
    }
}
