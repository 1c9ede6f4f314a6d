//! Writes a [run](super::run).

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::Path;

use super::filter::{self, KeyHash};
use super::frames;
use super::run::{HEADER, IndexEntry, StoredRun};
use crate::bytes::{Key, put_sized};

/// A lookup reads and searches a whole block.
const BLOCK_BYTES: usize = 2048;
/// A large state has more filters than the cache holds, and a lookup then reads a whole segment. So segments are small.
const BLOCKS_PER_SEGMENT: usize = 32;

/// A frame that is being filled.
#[derive(Default)]
struct Pending {
    first_key: Key,
    bytes: Vec<u8>,
}

pub struct RunWriter {
    name: String,
    out: BufWriter<File>,
    length: u64,
    block: Pending,
    /// The index of the current segment's blocks.
    segment: Pending,
    segment_blocks: usize,
    segment_keys: Vec<KeyHash>,
    /// The index of the segments.
    index: Vec<u8>,
    last_key: Vec<u8>,
}

impl RunWriter {
    pub fn create(folder: &Path, name: &str) -> io::Result<Self> {
        Ok(Self {
            name: name.to_owned(),
            out: BufWriter::with_capacity(256 << 10, frames::create(folder, name, HEADER)?),
            length: HEADER.len() as u64,
            block: Pending::default(),
            segment: Pending::default(),
            segment_blocks: 0,
            segment_keys: Vec::new(),
            index: Vec::new(),
            last_key: Vec::new(),
        })
    }

    /// The keys must come in order, each once.
    pub fn add(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        if self.block.bytes.is_empty() {
            self.block.first_key = Key::from_slice(key);
        }
        put_sized(&mut self.block.bytes, key);
        put_sized(&mut self.block.bytes, value);
        self.segment_keys.push(KeyHash::of(key));
        key.clone_into(&mut self.last_key);

        if self.block.bytes.len() >= BLOCK_BYTES {
            self.end_block()?;
            if self.segment_blocks >= BLOCKS_PER_SEGMENT {
                self.end_segment()?;
            }
        }
        Ok(())
    }

    fn write(&mut self, frame: Pending) -> io::Result<IndexEntry> {
        let offset = self.length;
        self.length += frames::write_frame(&mut self.out, &frame.bytes)?;
        Ok(IndexEntry { first_key: frame.first_key, offset, length: (self.length - offset) as u32 })
    }

    fn end_block(&mut self) -> io::Result<()> {
        if self.block.bytes.is_empty() {
            return Ok(());
        }
        let next = Pending { first_key: Key::new(), bytes: Vec::with_capacity(2 * BLOCK_BYTES) };
        let block = std::mem::replace(&mut self.block, next);
        let entry = self.write(block)?;
        entry.put(&mut self.segment.bytes);
        if self.segment_blocks == 0 {
            self.segment.first_key = entry.first_key;
        }
        self.segment_blocks += 1;
        Ok(())
    }

    fn end_segment(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.segment_blocks) == 0 {
            return Ok(());
        }
        let Pending { first_key, bytes: blocks } = std::mem::take(&mut self.segment);
        let mut bytes = Vec::new();
        put_sized(&mut bytes, &filter::build(&self.segment_keys));
        bytes.extend(blocks);
        self.segment_keys.clear();
        self.write(Pending { first_key, bytes })?.put(&mut self.index);
        Ok(())
    }

    /// Returns the file too, which has not been synced.
    pub fn finish(mut self) -> io::Result<(StoredRun, File)> {
        self.end_block()?;
        self.end_segment()?;
        let mut last = Pending::default();
        put_sized(&mut last.bytes, &self.last_key);
        last.bytes.append(&mut self.index);
        let index = self.write(last)?.offset;
        Ok((StoredRun { file: self.name, length: self.length, index }, self.out.into_inner()?))
    }
}
