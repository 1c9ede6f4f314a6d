//! Numbers as people and programs write them.

/// A decimal number at a chosen scale.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Scaled {
    /// The digits without their point, cut toward zero.
    pub unscaled: i128,
    /// Whether nothing but zeros was cut.
    pub is_exact: bool,
    /// The same digits, rounded half away from zero.
    pub rounded: i128,
}

const MOST_DIGITS: i64 = 38;

/// Reads `-12.50`, `.5` or `2E+2`. `None` if it is no number, or has over 38 digits at this scale.
pub fn parse_scaled(text: &str, scale: u8) -> Option<Scaled> {
    let (sign, text) = text.strip_prefix('-').map_or((1, text.strip_prefix('+').unwrap_or(text)), |rest| (-1, rest));
    let (mantissa, exponent) = match text.bytes().position(|byte| byte | 0x20 == b'e') {
        Some(at) => (&text[..at], text[at + 1..].parse::<i32>().ok()?),
        None => (text, 0),
    };
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    if whole.is_empty() && fraction.is_empty() {
        return None;
    }
    // How many digits stand before the cut.
    let mut wanted = whole.len() as i64 + i64::from(exponent) + i64::from(scale);
    let mut unscaled = 0i128;
    let mut significant = 0;
    let mut is_exact = true;
    let mut rounds_up = false;
    for digit in whole.bytes().chain(fraction.bytes()).map(|byte| byte.wrapping_sub(b'0')) {
        if digit > 9 {
            return None;
        }
        if wanted > 0 {
            significant += i64::from(significant > 0 || digit > 0);
            unscaled = (significant <= MOST_DIGITS).then(|| unscaled * 10 + i128::from(digit))?;
        } else {
            is_exact &= digit == 0;
            rounds_up |= wanted == 0 && digit >= 5;
        }
        wanted -= 1;
    }
    if wanted > 0 && unscaled != 0 {
        unscaled = (significant + wanted <= MOST_DIGITS).then(|| unscaled * 10i128.pow(wanted as u32))?;
    }
    Some(Scaled { unscaled: sign * unscaled, is_exact, rounded: sign * (unscaled + i128::from(rounds_up)) })
}

/// The unscaled value of `-12.5`, if it has up to 18 digits at this scale, no exponent and nothing to cut.
#[inline]
pub fn parse_short(text: &[u8], scale: u8) -> Option<i64> {
    let (sign, digits) = text.strip_prefix(b"-").map_or((1, text), |rest| (-1, rest));
    let mut unscaled = 0i64;
    let mut point = None;
    for (index, &byte) in digits.iter().enumerate() {
        match byte {
            b'0'..=b'9' => unscaled = unscaled.wrapping_mul(10).wrapping_add((byte - b'0').into()),
            b'.' if point.is_none() => point = Some(index),
            _ => return None,
        }
    }
    let (whole, fraction) = point.map_or((digits.len(), 0), |point| (point, digits.len() - point - 1));
    let padding = usize::from(scale).checked_sub(fraction)?;
    (whole > 0 && whole + usize::from(scale) <= 18).then(|| sign * unscaled * POWERS[padding] as i64)
}

const POWERS: [u128; MOST_DIGITS as usize + 1] = {
    let mut powers = [1; MOST_DIGITS as usize + 1];
    let mut index = 1;
    while index < powers.len() {
        powers[index] = 10 * powers[index - 1];
        index += 1;
    }
    powers
};

/// Whether an unscaled decimal has at most `precision` digits.
#[inline]
pub fn has_precision(unscaled: i128, precision: u8) -> bool {
    POWERS.get(usize::from(precision)).is_none_or(|limit| unscaled.unsigned_abs() < *limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_number_is_read_as_any_other() {
        for text in ["0", "-0.5", "12.", "007.25", "9999999999999999.99", "-123456"] {
            assert_eq!(
                parse_short(text.as_bytes(), 2).map(i128::from),
                parse_scaled(text, 2).map(|number| number.unscaled)
            );
        }
        for text in ["", "-", ".5", "1.005", "1e2", "1.2.3", "99999999999999999", "18446744073709551617"] {
            assert_eq!(parse_short(text.as_bytes(), 2), None, "{text}");
        }
    }

    #[test]
    fn every_spelling_is_scaled_and_a_cut_is_told() {
        let parse = |text| parse_scaled(text, 2).map(|number| (number.unscaled, number.is_exact, number.rounded));
        assert_eq!(parse("12.5"), Some((1250, true, 1250)));
        assert_eq!(parse("+.500"), Some((50, true, 50)));
        assert_eq!(parse("2E+2"), Some((20_000, true, 20_000)));
        assert_eq!(parse("-1.005"), Some((-100, false, -101)));
        assert_eq!(parse("9e-4"), Some((0, false, 0)));
        assert_eq!(parse("0e999999"), Some((0, true, 0)));
        for text in ["", ".", "-", "1e", "1,5", "1e36", "1e99999999999", "0x10", "--1", "1.2.3"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
