//! Decimal numbers of any size, as text.

use std::fmt;

/// No database has a number with more digits on one side of its point.
const LARGEST_EXPONENT: i64 = 200_000;

/// The number is `digits` times ten to the `exponent`. Equal numbers have equal fields.
#[derive(Debug, PartialEq)]
pub struct Number {
    is_negative: bool,
    /// It has no zero at either end, so it is empty for zero.
    digits: String,
    exponent: i64,
}

impl Number {
    /// Reads a number such as `-1.50` or `15e-1`.
    pub fn parse(text: &str) -> Option<Self> {
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let exponent =
            exponent.parse::<i64>().ok().filter(|exponent| exponent.unsigned_abs() <= LARGEST_EXPONENT as u64)?;
        let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let all = [whole, fraction].concat();
        if all.is_empty() || !all.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }

        let significant = all.trim_start_matches('0');
        let digits = significant.trim_end_matches('0');
        if digits.is_empty() {
            return Some(Self { is_negative: false, digits: String::new(), exponent: 0 });
        }
        let exponent = exponent - fraction.len() as i64 + (significant.len() - digits.len()) as i64;
        Some(Self { is_negative: mantissa.starts_with('-'), digits: digits.to_owned(), exponent })
    }

    pub fn to_integer(&self) -> Option<i128> {
        self.fits(38, 0).then(|| self.to_string().parse().ok())?
    }

    pub fn fits(&self, precision: i64, scale: i64) -> bool {
        let whole_digits = self.digits.len() as i64 + self.exponent;
        self.digits.is_empty() || (-self.exponent <= scale && whole_digits <= precision - scale)
    }

    /// Whether the nearest float reads back as the same number.
    pub fn survives_as_float(&self, is_single: bool) -> bool {
        let text = format!(
            "{}{}e{}",
            if self.is_negative { "-" } else { "" },
            if self.digits.is_empty() { "0" } else { &self.digits },
            self.exponent
        );
        let shortest = if is_single {
            text.parse::<f32>().map(|float| format!("{float:e}"))
        } else {
            text.parse::<f64>().map(|float| format!("{float:e}"))
        };
        shortest.is_ok_and(|shortest| Self::parse(&shortest).as_ref() == Some(self))
    }
}

/// Writes the number with no exponent and no needless zero.
impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if self.is_negative { "-" } else { "" };
        let zeros = |count: i64| "0".repeat(count as usize);
        let whole_digits = self.digits.len() as i64 + self.exponent;
        if self.digits.is_empty() {
            f.write_str("0")
        } else if self.exponent >= 0 {
            write!(f, "{sign}{}{}", self.digits, zeros(self.exponent))
        } else if whole_digits <= 0 {
            write!(f, "{sign}0.{}{}", zeros(-whole_digits), self.digits)
        } else {
            let (whole, fraction) = self.digits.split_at(whole_digits as usize);
            write!(f, "{sign}{whole}.{fraction}")
        }
    }
}
