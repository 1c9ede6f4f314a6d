//! A Bloom filter of keys, in blocks of one cache line. Runs store it, so its layout and its hash must never change.

const BLOCK_BYTES: usize = 64;
const BITS_PER_KEY: usize = 12;
const BITS_SET: u32 = 6;

#[derive(Clone, Copy)]
pub struct KeyHash(u128);

impl KeyHash {
    #[inline]
    pub fn of(key: &[u8]) -> Self {
        Self(xxhash_rust::xxh3::xxh3_128(key))
    }

    /// The bytes of a filter of this length that stand for the key, each with its bit.
    #[inline]
    fn bits(self, filter_bytes: usize) -> impl Iterator<Item = (usize, u8)> {
        let block = (((self.0 >> 96) as usize * (filter_bytes / BLOCK_BYTES)) >> 32) * BLOCK_BYTES;
        (0..BITS_SET).map(move |number| {
            let bit = (self.0 >> (9 * number)) as usize % (8 * BLOCK_BYTES);
            (block + bit / 8, 1 << (bit % 8))
        })
    }
}

pub fn build(keys: &[KeyHash]) -> Vec<u8> {
    let mut filter = vec![0; (keys.len() * BITS_PER_KEY / 8 + 1).next_multiple_of(BLOCK_BYTES)];
    for key in keys {
        for (byte, bit) in key.bits(filter.len()) {
            filter[byte] |= bit;
        }
    }
    filter
}

#[inline]
pub fn may_contain(filter: &[u8], key: KeyHash) -> bool {
    key.bits(filter.len()).all(|(byte, bit)| filter.get(byte).is_none_or(|found| found & bit != 0))
}
