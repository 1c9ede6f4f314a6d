//! A sum of doubles from which values can be taken out again with no trace, however far apart their sizes are.

use pipeline_state::bytes::Cursor;

use super::float_sum::FloatCounts;

/// Every finite double is a whole multiple of 2^-1074 below 2^1024. The rest is room for 2^77 of them, and the sign.
const LIMBS: usize = 34;
const LEAST_EXPONENT: i32 = -1074;

#[derive(Clone, Copy)]
pub struct WideSum {
    counts: FloatCounts,
    /// The total is one long number in two's complement, with its least limb first.
    limbs: [u64; LIMBS],
}

impl WideSum {
    pub const BYTES: usize = FloatCounts::BYTES + 8 * LIMBS;

    /// The sum of one number. With a `sign` of -1, adding it takes that number out.
    pub fn of(number: f64, sign: i64) -> Self {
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
        Self { counts: FloatCounts::of(number, sign), limbs }
    }

    pub fn read(slot: &[u8]) -> Self {
        let mut slot = Cursor::new(slot);
        Self { counts: FloatCounts::read(&mut slot), limbs: std::array::from_fn(|_| u64::from_le_bytes(slot.array())) }
    }

    pub fn add_to(self, slot: &mut [u8]) {
        self.counts.add_to(slot);
        let stored_limbs = slot[FloatCounts::BYTES..].as_chunks_mut::<8>().0;
        let mut carry = false;
        for (stored, limb) in stored_limbs.iter_mut().zip(self.limbs) {
            let (sum, next_carry) = u64::from_le_bytes(*stored).carrying_add(limb, carry);
            *stored = sum.to_le_bytes();
            carry = next_carry;
        }
    }

    pub fn put(self, is_mean: bool, out: &mut Vec<u8>) {
        self.counts.put(is_mean, |divisor| self.quotient(divisor), out);
    }

    /// The total divided by `divisor`. It is infinite if no double is that large.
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
        // The power is applied in two steps, since the whole of it may not be a double.
        let size = leading as f64 / divisor * 2f64.powi(exponent / 2) * 2f64.powi(exponent - exponent / 2);
        if is_negative { -size } else { size }
    }
}

fn negate(limbs: &mut [u64; LIMBS]) {
    let mut carry = true;
    for limb in limbs {
        (*limb, carry) = (!*limb).overflowing_add(carry.into());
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
