//! The numbers, strings and bitmaps of which the binlog is made.

/// Reads little-endian numbers and strings from the front of a slice. `None` means that the bytes have run out.
#[derive(Debug, Clone, Copy)]
pub struct ByteReader<'a> {
    rest: &'a [u8],
}

impl<'a> ByteReader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }

    /// The bytes that have not been read yet.
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    pub fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..length)
    }

    pub fn byte(&mut self) -> Option<u8> {
        self.rest.split_off_first().copied()
    }

    /// Reads an unsigned number of up to 8 bytes.
    pub fn number(&mut self, length: usize) -> Option<u64> {
        self.take(length).map(little_endian)
    }

    /// Reads a number whose first byte tells its length.
    pub fn packed_number(&mut self) -> Option<usize> {
        let number = match self.byte()? {
            252 => self.number(2)?,
            253 => self.number(3)?,
            254 => self.number(8)?,
            small => small.into(),
        };
        number.try_into().ok()
    }

    /// Reads bytes that follow their length, which is a packed number.
    pub fn packed_bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.packed_number()?;
        self.take(length)
    }

    /// Reads bytes that follow their length, which takes `prefix_bytes` bytes.
    pub fn prefixed_bytes(&mut self, prefix_bytes: usize) -> Option<&'a [u8]> {
        let length = self.number(prefix_bytes)?;
        self.take(length as usize)
    }

    /// Reads one bit for each of `count` columns.
    #[inline]
    pub fn bitmap(&mut self, count: usize) -> Option<Bitmap<'a>> {
        self.take(count.div_ceil(8)).map(Bitmap)
    }
}

/// One bit for each column, from the lowest bit of the first byte on.
pub struct Bitmap<'a>(&'a [u8]);

impl Bitmap<'_> {
    /// `column` must be less than the count that the bitmap was read with.
    #[inline]
    pub fn is_set(&self, column: usize) -> bool {
        (self.0[column / 8] >> (column % 8)) & 1 == 1
    }
}

#[inline]
pub fn little_endian(bytes: &[u8]) -> u64 {
    match *bytes {
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        [a, b, c, d, e, f, g, h] => u64::from_le_bytes([a, b, c, d, e, f, g, h]),
        _ => bytes.iter().rev().fold(0, |number, &byte| (number << 8) | u64::from(byte)),
    }
}

pub fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| (number << 8) | u64::from(byte))
}
