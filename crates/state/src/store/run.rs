//! A file of entries in the order of their keys, which never changes once it is whole.
//!
//! After the line `pipeline-run 1` come [frames](super::frames) of three kinds. A *block* has entries: a key and a value,
//! each after its length. An empty value removes the key. A *segment* follows some dozens of blocks, and has the filter of
//! their keys and then their index. The last frame has the run's last key, and then the index of the segments. An index
//! gives each frame's first key, its offset in 64 bits and its length in 32.
//!
//! The last frame, which is about a thousandth of the file, stays in memory. So does the range of each map's keys. The
//! segments share a cache.

use std::fs::File;
use std::ops::{Range, RangeInclusive};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use pipeline_api::Result;
use quick_cache::Weighter;
use serde::{Deserialize, Serialize};

use super::filter::{self, KeyHash};
use super::frames::{self, FRAME_HEADER_BYTES};
use crate::bytes::{Cursor, Key, Value, compare, put_sized};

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
        let lines = std::iter::from_fn(|| IndexLine::read(&mut bytes));
        lines
            .map(|IndexLine { first_key, offset, length }| Self { first_key: first_key.into(), offset, length })
            .collect()
    }
}

/// An [`IndexEntry`] within its frame.
struct IndexLine<'a> {
    first_key: &'a [u8],
    offset: u64,
    length: u32,
}

impl<'a> IndexLine<'a> {
    #[inline]
    fn read(bytes: &mut Cursor<'a>) -> Option<Self> {
        (!bytes.is_empty()).then(|| Self {
            first_key: bytes.sized(),
            offset: u64::from_be_bytes(bytes.array()),
            length: u32::from_be_bytes(bytes.array()),
        })
    }
}

/// The last frame of an index whose first key `is_early`, or the first if there is none.
#[inline]
fn last_place(index: &[IndexEntry], is_early: impl Fn(&[u8]) -> bool) -> usize {
    index.partition_point(|entry| is_early(&entry.first_key)).saturating_sub(1)
}

/// A segment's frame as it was read. Most are read only for their filter, and unparsed more of them fit in the cache.
pub struct Segment {
    frame: Vec<u8>,
    /// Where in the frame the filter is. The index follows it.
    filter: Range<usize>,
}

impl Segment {
    fn new(frame: Vec<u8>) -> Self {
        let mut bytes = Cursor::new(&frame[FRAME_HEADER_BYTES..]);
        let length = bytes.sized().len();
        let end = frame.len() - bytes.rest().len();
        Self { frame, filter: end - length..end }
    }

    /// The block whose line of the index starts at `line`, and where the next line starts.
    #[inline]
    fn block_at(&self, line: usize) -> Option<(IndexLine<'_>, usize)> {
        let mut bytes = Cursor::new(&self.frame[line..]);
        Some((IndexLine::read(&mut bytes)?, self.frame.len() - bytes.rest().len()))
    }

    /// Where the line starts of the last block whose first key `is_early`, or of the first block.
    fn last_line(&self, is_early: impl Fn(&[u8]) -> bool) -> usize {
        let mut last = self.filter.end;
        let mut line = self.filter.end;
        while let Some((_, next)) = self.block_at(line).filter(|(block, _)| is_early(block.first_key)) {
            (last, line) = (line, next);
        }
        last
    }
}

#[derive(Clone)]
pub struct SegmentBytes;

impl Weighter<(u64, usize), Arc<Segment>> for SegmentBytes {
    fn weight(&self, _: &(u64, usize), segment: &Arc<Segment>) -> u64 {
        (segment.frame.len() + 2 * size_of::<Segment>()) as u64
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
    /// The first and the last key of each of its maps, in order. A map's new keys, such as ids and times, often come after
    /// all of its old ones, and a search for those then reads nothing.
    spans: Vec<RangeInclusive<Key>>,
}

impl Run {
    pub fn open(folder: &Path, stored: StoredRun) -> Result<Self> {
        static OPENED_RUNS: AtomicU64 = AtomicU64::new(0);

        let path = folder.join(&stored.file);
        let failed = |cause| frames::read_error(&path, cause);
        let mut file = File::open(&path).map_err(failed)?;
        frames::read_header(&mut file, HEADER).map_err(failed)?;

        let number = OPENED_RUNS.fetch_add(1, Ordering::Relaxed);
        let mut run = Self { stored, path, file, number, segments: Vec::new(), spans: Vec::new() };
        let mut frame = Vec::new();
        run.read_frame(run.stored.index, run.stored.length.saturating_sub(run.stored.index) as u32, &mut frame)?;
        let mut bytes = Cursor::new(&frame[FRAME_HEADER_BYTES..]);
        let _last_key = bytes.sized();
        run.segments = IndexEntry::read_all(bytes);
        run.spans = run.find_spans()?;
        Ok(run)
    }

    /// The keys of one map have the same first byte.
    fn find_spans(&self) -> Result<Vec<RangeInclusive<Key>>> {
        let mut spans = Vec::new();
        let mut next_first = self.segments.first().map(|segment| segment.first_key.clone());
        while let Some(first) = next_first {
            let is_within = |key: &[u8]| key.first() <= first.first();
            let mut cursor = self.cursor_at_last_block(is_within, None)?;
            let mut last = first.clone();
            while let Some((key, _)) = cursor.entry().filter(|(key, _)| is_within(key)) {
                last = Key::from_slice(key);
                cursor.advance()?;
            }
            next_first = cursor.entry().map(|(key, _)| Key::from_slice(key));
            spans.push(first..=last);
        }
        Ok(spans)
    }

    /// The first key of the span that has `key`, or of the one after it.
    #[inline]
    fn start_of_span(&self, key: &[u8]) -> Option<&[u8]> {
        let place = self.spans.partition_point(|span| compare(span.end(), key).is_lt());
        self.spans.get(place).map(|span| &span.start()[..])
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
        let segment = Arc::new(Segment::new(frame));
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
        if self.start_of_span(key).is_none_or(|start| compare(key, start).is_lt()) {
            return Ok(None);
        }
        let segment = self.segment(last_place(&self.segments, |first| compare(first, key).is_le()), Some(cache))?;
        Ok(filter::may_contain(&segment.frame[segment.filter.clone()], hash).then_some(segment))
    }

    /// Returns `None` if the run knows nothing of the key. An empty value means that the key has been removed.
    pub fn get(&self, key: &[u8], hash: KeyHash, cache: &SegmentCache) -> Result<Option<Value>> {
        let Some(segment) = self.segment_with(key, hash, cache)? else { return Ok(None) };
        let line = segment.last_line(|first| compare(first, key).is_le());
        let Some((block, _)) = segment.block_at(line) else { return Ok(None) };
        let mut frame = Vec::new();
        self.read_frame(block.offset, block.length, &mut frame)?;

        let mut entries = Cursor::new(&frame[FRAME_HEADER_BYTES..]);
        while !entries.is_empty() {
            let (found, value) = (entries.sized(), entries.sized());
            if compare(found, key).is_ge() {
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
        if self.start_of_span(from).is_none_or(|start| start > prefix && !start.starts_with(prefix)) {
            return Ok(None);
        }
        let mut cursor = self.cursor_at_last_block(|key| compare(key, from).is_le(), cache)?;
        while cursor.entry().is_some_and(|(key, _)| compare(key, from).is_lt()) {
            cursor.advance()?;
        }
        Ok(Some(cursor))
    }

    /// A cursor at the start of the last block whose first key `is_early`, or of the first block. The run must have one.
    fn cursor_at_last_block<'a>(
        &'a self,
        is_early: impl Fn(&[u8]) -> bool + Copy,
        cache: Option<&'a SegmentCache>,
    ) -> Result<RunCursor<'a>> {
        let segment_place = last_place(&self.segments, is_early);
        let segment = self.segment(segment_place, cache)?;
        let next_block = segment.last_line(is_early);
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
        Ok(cursor)
    }
}

pub struct RunCursor<'a> {
    run: &'a Run,
    cache: Option<&'a SegmentCache>,
    segment_place: usize,
    segment: Arc<Segment>,
    /// Where its line starts in the segment.
    next_block: usize,
    /// The frame of the current block. It is empty after the last.
    block: Vec<u8>,
    key: Range<usize>,
    value: Range<usize>,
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
        if self.next_block == self.segment.frame.len() && self.segment_place + 1 < self.run.segments.len() {
            self.segment_place += 1;
            self.segment = self.run.segment(self.segment_place, self.cache)?;
            self.next_block = self.segment.filter.end;
        }
        let Some((block, next)) = self.segment.block_at(self.next_block) else {
            self.block.clear();
            return Ok(());
        };
        self.next_block = next;
        self.run.read_frame(block.offset, block.length, &mut self.block)
    }
}
