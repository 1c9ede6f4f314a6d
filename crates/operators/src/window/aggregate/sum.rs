//! Running sums, from which values can be taken out again.

use pipeline_api::special::DecimalValue;

use pipeline_state::bytes::Cursor;
use super::cell;

/// Of whole numbers or unscaled decimals.
#[derive(Clone, Copy)]
pub struct ExactSum {
    count: i64,
    /// It wraps around, and `wraps` counts how often.
    total: i128,
    wraps: i32,
    nans: i32,
}

impl ExactSum {
    pub const BYTES: usize = 32;

    #[inline]
    pub fn of(number: i128, sign: i64) -> Self {
        let (total, nans) =
            if DecimalValue::from_cell(number).is_nan() { (0, sign as i32) } else { (number * i128::from(sign), 0) };
        Self { count: sign, total, wraps: 0, nans }
    }

    #[inline]
    pub fn read(slot: &[u8]) -> Self {
        let mut slot = Cursor(slot);
        let count = i64::from_le_bytes(slot.array());
        let total = i128::from_le_bytes(slot.array());
        Self { count, total, wraps: i32::from_le_bytes(slot.array()), nans: i32::from_le_bytes(slot.array()) }
    }

    #[inline]
    pub fn add_to(self, slot: &mut [u8]) {
        let old = Self::read(slot);
        let (total, has_wrapped) = old.total.overflowing_add(self.total);
        let wraps =
            old.wraps.wrapping_add(self.wraps).wrapping_add(if has_wrapped { self.total.signum() as i32 } else { 0 });
        slot[..8].copy_from_slice(&(old.count + self.count).to_le_bytes());
        slot[8..24].copy_from_slice(&total.to_le_bytes());
        slot[24..28].copy_from_slice(&wraps.to_le_bytes());
        slot[28..32].copy_from_slice(&old.nans.wrapping_add(self.nans).to_le_bytes());
    }

    /// `None` if it is too large.
    fn put(self, out: &mut Vec<u8>, put: impl FnOnce(&mut Vec<u8>) -> Option<()>) {
        if self.count <= 0 {
            out.push(cell::NULL);
        } else if self.nans > 0 {
            cell::put_wide(DecimalValue::NaN.to_cell(), out);
        } else if self.wraps != 0 || DecimalValue::from_cell(self.total).is_nan() || put(out).is_none() {
            out.push(cell::OVERFLOW);
        }
    }

    pub fn put_total(self, is_integer: bool, out: &mut Vec<u8>) {
        self.put(out, |out| {
            if is_integer {
                cell::put_integer(self.total.try_into().ok()?, out)
            } else {
                cell::put_wide(self.total, out)
            }
            Some(())
        });
    }

    /// With `more_digits` after the point, rounded half away from zero.
    pub fn put_mean(self, more_digits: u8, out: &mut Vec<u8>) {
        self.put(out, |out| {
            let count = i128::from(self.count);
            let factor = 10i128.pow(more_digits.into());
            let fraction = (2 * (self.total % count) * factor + count * self.total.signum()) / (2 * count);
            cell::put_wide((self.total / count).checked_mul(factor)?.checked_add(fraction)?, out);
            Some(())
        });
    }
}

/// It keeps what each addition rounds off, so that taking a large value out leaves the small ones.
#[derive(Clone, Copy)]
pub struct FloatSum {
    /// All values, then those that are NaN, infinite and negatively infinite.
    counts: [i64; 4],
    total: f64,
    error: f64,
}

impl FloatSum {
    pub const BYTES: usize = 48;

    pub fn of(number: f64, sign: i64) -> Self {
        let counts = [true, number.is_nan(), number == f64::INFINITY, number == f64::NEG_INFINITY];
        let total = if number.is_finite() { number * sign as f64 } else { 0.0 };
        Self { counts: counts.map(|holds| if holds { sign } else { 0 }), total, error: 0.0 }
    }

    pub fn read(slot: &[u8]) -> Self {
        let mut slot = Cursor(slot);
        let counts = [(); 4].map(|()| i64::from_le_bytes(slot.array()));
        Self { counts, total: f64::from_le_bytes(slot.array()), error: f64::from_le_bytes(slot.array()) }
    }

    pub fn add_to(self, slot: &mut [u8]) {
        let old = Self::read(slot);
        let counts: [i64; 4] = std::array::from_fn(|index| old.counts[index] + self.counts[index]);
        // Knuth's two-sum.
        let total = old.total + self.total;
        let added = total - old.total;
        let error = old.error + self.error + ((old.total - (total - added)) + (self.total - added));
        let sums = if counts[0] == 0 { [0.0; 2] } else { [total, error] };
        slot[..32].copy_from_slice(counts.map(i64::to_le_bytes).as_flattened());
        slot[32..48].copy_from_slice(sums.map(f64::to_le_bytes).as_flattened());
    }

    pub fn put(self, is_mean: bool, out: &mut Vec<u8>) {
        let total = self.total + self.error;
        match self.counts.map(|count| count > 0) {
            [false, ..] => out.push(cell::NULL),
            [_, true, _, _] | [_, _, true, true] => cell::put_float(f64::NAN, out),
            [_, _, true, _] => cell::put_float(f64::INFINITY, out),
            [_, _, _, true] => cell::put_float(f64::NEG_INFINITY, out),
            _ if !total.is_finite() => out.push(cell::OVERFLOW),
            _ => cell::put_float(if is_mean { total / self.counts[0] as f64 } else { total }, out),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exact_sum_overflows_only_while_it_is_too_large() {
        let mut slot = [0; ExactSum::BYTES];
        let large = 9 * 10i128.pow(37);
        let mut add = |number, sign| {
            let mut out = Vec::new();
            ExactSum::of(number, sign).add_to(&mut slot);
            ExactSum::read(&slot).put_total(false, &mut out);
            (out != [cell::OVERFLOW]).then(|| cell::as_exact(&out))
        };
        assert_eq!(
            [1, 1, 1, 1, -1, -1, -1].map(|sign| add(large, sign)),
            [Some(large), None, None, None, None, None, Some(large)]
        );
        assert_eq!(
            [1, -1].map(|sign| add(DecimalValue::NaN.to_cell(), sign)),
            [Some(DecimalValue::NaN.to_cell()), Some(large)]
        );
    }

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
