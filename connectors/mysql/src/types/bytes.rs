/// Reads the binlog's little-endian numbers and strings. `None` means that the bytes ran out.
#[derive(Debug, Clone, Copy)]
pub struct ByteReader<'a>(pub &'a [u8]);

impl<'a> ByteReader<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    pub fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    /// Of up to 8 bytes.
    pub fn number(&mut self, length: usize) -> Option<u64> {
        self.take(length).map(little_endian)
    }

    /// A number whose first byte tells its length.
    pub fn packed(&mut self) -> Option<usize> {
        let number = match self.byte()? {
            252 => self.number(2)?,
            253 => self.number(3)?,
            254 => self.number(8)?,
            small => small.into(),
        };
        number.try_into().ok()
    }

    pub fn packed_bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.packed()?;
        self.take(length)
    }

    /// Bytes that follow their length, which takes `width` bytes.
    pub fn counted(&mut self, width: usize) -> Option<&'a [u8]> {
        let length = self.number(width)?;
        self.take(length as usize)
    }
}

pub fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

pub fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}
