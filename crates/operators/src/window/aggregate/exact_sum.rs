//! A running sum of whole numbers or unscaled decimals, from which values can be taken out again.

use pipeline_api::special::DecimalValue;
use pipeline_state::bytes::Cursor;

use crate::cell;

#[derive(Clone, Copy)]
pub struct ExactSum {
    count: i64,
    /// The total wraps around, and `wraps` counts how often.
    total: i128,
    wraps: i32,
    nans: i32,
}

impl ExactSum {
    pub const BYTES: usize = 32;

    /// The sum of one number. With a `sign` of -1, adding it takes that number out.
    #[inline]
    pub fn of(number: i128, sign: i64) -> Self {
        if DecimalValue::from_cell(number).is_nan() {
            Self { count: sign, total: 0, wraps: 0, nans: sign as i32 }
        } else {
            Self { count: sign, total: number * i128::from(sign), wraps: 0, nans: 0 }
        }
    }

    #[inline]
    pub fn read(slot: &[u8]) -> Self {
        let mut slot = Cursor::new(slot);
        Self {
            count: i64::from_le_bytes(slot.array()),
            total: i128::from_le_bytes(slot.array()),
            wraps: i32::from_le_bytes(slot.array()),
            nans: i32::from_le_bytes(slot.array()),
        }
    }

    #[inline]
    pub fn add_to(self, slot: &mut [u8]) {
        let old = Self::read(slot);
        let (total, has_wrapped) = old.total.overflowing_add(self.total);
        let new_wrap = if has_wrapped { self.total.signum() as i32 } else { 0 };
        let wraps = old.wraps.wrapping_add(self.wraps).wrapping_add(new_wrap);
        slot[..8].copy_from_slice(&(old.count + self.count).to_le_bytes());
        slot[8..24].copy_from_slice(&total.to_le_bytes());
        slot[24..28].copy_from_slice(&wraps.to_le_bytes());
        slot[28..32].copy_from_slice(&old.nans.wrapping_add(self.nans).to_le_bytes());
    }

    pub fn put_total(self, is_integer: bool, out: &mut Vec<u8>) {
        if self.put_special(out) {
            return;
        }
        if !is_integer {
            cell::put_wide(self.total, out);
        } else if let Ok(total) = i64::try_from(self.total) {
            cell::put_integer(total, out);
        } else {
            out.push(cell::OVERFLOW);
        }
    }

    /// The mean has `more_digits` after the point than the numbers, and is rounded half away from zero.
    pub fn put_mean(self, more_digits: u8, out: &mut Vec<u8>) {
        if self.put_special(out) {
            return;
        }
        let count = i128::from(self.count);
        let factor = 10i128.pow(more_digits.into());
        let fraction = (2 * (self.total % count) * factor + count * self.total.signum()) / (2 * count);
        match (self.total / count).checked_mul(factor).and_then(|whole| whole.checked_add(fraction)) {
            Some(mean) => cell::put_wide(mean, out),
            None => out.push(cell::OVERFLOW),
        }
    }

    /// Adds the cell of a sum that is NULL, NaN or too large, and returns whether this is one.
    fn put_special(self, out: &mut Vec<u8>) -> bool {
        if self.count <= 0 {
            out.push(cell::NULL);
        } else if self.nans > 0 {
            cell::put_wide(DecimalValue::NaN.to_cell(), out);
        } else if self.wraps != 0 || DecimalValue::from_cell(self.total).is_nan() {
            out.push(cell::OVERFLOW);
        } else {
            return false;
        }
        true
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
}
