//! A sum of doubles from which values can be taken out again with no trace, however far apart their sizes are.

use super::cell;

/// Every finite double is a whole multiple of 2^-1074 below 2^1024. The rest is room for 2^77 of them, and the sign.
const LIMBS: usize = 34;
const LEAST_EXPONENT: i32 = -1074;
const COUNTS: usize = 4;

/// The total is one long number in two's complement, least limb first.
#[derive(Clone, Copy)]
pub struct WideSum {
    /// All values, then those that are NaN, infinite and negatively infinite.
    counts: [i64; COUNTS],
    limbs: [u64; LIMBS],
}

fn negate(limbs: &mut [u64; LIMBS]) {
    let mut carry = true;
    for limb in limbs {
        (*limb, carry) = (!*limb).overflowing_add(carry.into());
    }
}

impl WideSum {
    pub const BYTES: usize = 8 * (COUNTS + LIMBS);

    pub fn of(number: f64, sign: i64) -> Self {
        let counts = [true, number.is_nan(), number == f64::INFINITY, number == f64::NEG_INFINITY];
        let mut limbs = [0; LIMBS];
        if number.is_finite() {
            let exponent = (number.to_bits() >> 52 & 0x7ff) as usize;
            let fraction = number.to_bits() & ((1 << 52) - 1);
            let mantissa = if exponent == 0 { fraction } else { fraction | 1 << 52 };
            let shift = exponent.saturating_sub(1);
            let shifted = u128::from(mantissa) << (shift % 64);
            limbs[shift / 64] = shifted as u64;
            limbs[shift / 64 + 1] = (shifted >> 64) as u64;
            if number.is_sign_negative() != (sign < 0) {
                negate(&mut limbs);
            }
        }
        Self { counts: counts.map(|holds| if holds { sign } else { 0 }), limbs }
    }

    pub fn read(slot: &[u8]) -> Self {
        let words = slot.as_chunks::<8>().0;
        Self {
            counts: std::array::from_fn(|index| i64::from_le_bytes(words[index])),
            limbs: std::array::from_fn(|index| u64::from_le_bytes(words[COUNTS + index])),
        }
    }

    pub fn add_to(self, slot: &mut [u8]) {
        let (counts, limbs) = slot.as_chunks_mut::<8>().0.split_at_mut(COUNTS);
        for (word, count) in counts.iter_mut().zip(self.counts) {
            *word = (i64::from_le_bytes(*word) + count).to_le_bytes();
        }
        let mut carry = false;
        for (word, limb) in limbs.iter_mut().zip(self.limbs) {
            let sum;
            (sum, carry) = u64::from_le_bytes(*word).carrying_add(limb, carry);
            *word = sum.to_le_bytes();
        }
    }

    /// The total divided by `divisor`, which is infinite if no double is that large.
    fn quotient(mut self, divisor: f64) -> f64 {
        let is_negative = self.limbs[LIMBS - 1] >> 63 == 1;
        if is_negative {
            negate(&mut self.limbs);
        }
        let top = self.limbs.iter().rposition(|limb| *limb != 0).unwrap_or(0).max(1);
        // The lowest bit stands for all that is cut off, so that a tie is rounded the right way.
        let has_more = self.limbs[..top - 1].iter().any(|limb| *limb != 0);
        let leading = u128::from(self.limbs[top]) << 64 | u128::from(self.limbs[top - 1]) | u128::from(has_more);
        let exponent = LEAST_EXPONENT + 64 * (top as i32 - 1);
        // In two steps, since the whole power may not be a double.
        let size = leading as f64 / divisor * 2f64.powi(exponent / 2) * 2f64.powi(exponent - exponent / 2);
        if is_negative { -size } else { size }
    }

    pub fn put(self, is_mean: bool, out: &mut Vec<u8>) {
        match self.counts.map(|count| count > 0) {
            [false, ..] => out.push(cell::NULL),
            [_, true, _, _] | [_, _, true, true] => cell::put_float(f64::NAN, out),
            [_, _, true, _] => cell::put_float(f64::INFINITY, out),
            [_, _, _, true] => cell::put_float(f64::NEG_INFINITY, out),
            _ => match self.quotient(if is_mean { self.counts[0] as f64 } else { 1.0 }) {
                result if result.is_finite() => cell::put_float(result, out),
                _ => out.push(cell::OVERFLOW),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_comes_and_goes_leaves_the_sum_of_the_rest() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut number = || loop {
            match f64::from_bits(random.u64(..)) {
                number if number.is_finite() => return number,
                _ => {}
            }
        };
        for _ in 0..2000 {
            let first = number();
            let second = number();
            let passing = [number(), number(), f64::MAX, f64::MAX, 5e-324];
            let mut slot = [0; WideSum::BYTES];
            for value in passing.into_iter().chain([first, second]) {
                WideSum::of(value, 1).add_to(&mut slot);
            }
            for value in passing {
                WideSum::of(value, -1).add_to(&mut slot);
            }
            assert_eq!(WideSum::read(&slot).quotient(1.0), first + second, "{first:e} + {second:e}");
        }
    }
}
