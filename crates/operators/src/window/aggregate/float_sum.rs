//! A running sum of doubles, and the counts that every such sum keeps beside its total.

use pipeline_state::bytes::Cursor;

use crate::cell;

/// How many values a sum has, and how many of them no total can hold.
#[derive(Clone, Copy)]
pub struct FloatCounts {
    all: i64,
    nans: i64,
    infinities: i64,
    negative_infinities: i64,
}

impl FloatCounts {
    pub const BYTES: usize = 32;

    pub fn of(number: f64, sign: i64) -> Self {
        Self {
            all: sign,
            nans: sign * i64::from(number.is_nan()),
            infinities: sign * i64::from(number == f64::INFINITY),
            negative_infinities: sign * i64::from(number == f64::NEG_INFINITY),
        }
    }

    pub fn read(slot: &mut Cursor) -> Self {
        Self {
            all: i64::from_le_bytes(slot.array()),
            nans: i64::from_le_bytes(slot.array()),
            infinities: i64::from_le_bytes(slot.array()),
            negative_infinities: i64::from_le_bytes(slot.array()),
        }
    }

    pub fn add_to(self, slot: &mut [u8]) {
        let changes = [self.all, self.nans, self.infinities, self.negative_infinities];
        for (count, change) in slot.as_chunks_mut::<8>().0.iter_mut().zip(changes) {
            *count = (i64::from_le_bytes(*count) + change).to_le_bytes();
        }
    }

    /// Adds the cell of the sum or the mean. `quotient` divides the total of the finite values by its argument.
    pub fn put(self, is_mean: bool, quotient: impl FnOnce(f64) -> f64, out: &mut Vec<u8>) {
        if self.all <= 0 {
            out.push(cell::NULL);
        } else if self.nans > 0 || (self.infinities > 0 && self.negative_infinities > 0) {
            cell::put_float(f64::NAN, out);
        } else if self.infinities > 0 {
            cell::put_float(f64::INFINITY, out);
        } else if self.negative_infinities > 0 {
            cell::put_float(f64::NEG_INFINITY, out);
        } else {
            match quotient(if is_mean { self.all as f64 } else { 1.0 }) {
                result if result.is_finite() => cell::put_float(result, out),
                _ => out.push(cell::OVERFLOW),
            }
        }
    }
}

/// The sum keeps what each addition rounds off, so that taking a large value out leaves the small ones.
#[derive(Clone, Copy)]
pub struct FloatSum {
    counts: FloatCounts,
    total: f64,
    rounded_off: f64,
}

impl FloatSum {
    pub const BYTES: usize = FloatCounts::BYTES + 16;

    /// The sum of one number. With a `sign` of -1, adding it takes that number out.
    pub fn of(number: f64, sign: i64) -> Self {
        let total = if number.is_finite() { number * sign as f64 } else { 0.0 };
        Self { counts: FloatCounts::of(number, sign), total, rounded_off: 0.0 }
    }

    pub fn read(slot: &[u8]) -> Self {
        let mut slot = Cursor::new(slot);
        Self {
            counts: FloatCounts::read(&mut slot),
            total: f64::from_le_bytes(slot.array()),
            rounded_off: f64::from_le_bytes(slot.array()),
        }
    }

    pub fn add_to(self, slot: &mut [u8]) {
        let old = Self::read(slot);
        // This is Knuth's two-sum.
        let total = old.total + self.total;
        let added = total - old.total;
        let rounded_off = old.rounded_off + self.rounded_off + ((old.total - (total - added)) + (self.total - added));

        let is_empty = old.counts.all + self.counts.all == 0;
        let sums = if is_empty { [0.0; 2] } else { [total, rounded_off] };
        self.counts.add_to(slot);
        slot[FloatCounts::BYTES..Self::BYTES].copy_from_slice(sums.map(f64::to_le_bytes).as_flattened());
    }

    pub fn put(self, is_mean: bool, out: &mut Vec<u8>) {
        self.counts.put(is_mean, |divisor| (self.total + self.rounded_off) / divisor, out);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_float_that_is_taken_out_leaves_no_trace() {
        let mut slot = [0; FloatSum::BYTES];
        let mut out = Vec::new();
        for (number, sign) in [(0.25, 1), (1e30, 1), (f64::NAN, 1), (1e30, -1), (f64::NAN, -1)] {
            FloatSum::of(number, sign).add_to(&mut slot);
        }
        FloatSum::read(&slot).put(false, &mut out);
        assert_eq!(cell::as_float(&out), 0.25);
    }
}
