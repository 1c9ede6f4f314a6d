//! Values that reach a sink as the server's text, and that Debezium gives another form.

use num_bigint::BigInt;
use pipeline_api::calendar::{self, MICROS_PER_DAY};
use pipeline_api::text;

/// Its digits without the point, and how many stood after that.
pub fn numeric(text: &str) -> Option<(BigInt, i32)> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    Some((format!("{whole}{fraction}").parse().ok()?, fraction.len() as i32))
}

/// With no zeros at its end, even before the point.
pub fn stripped((mut digits, mut scale): (BigInt, i32)) -> (BigInt, i32) {
    if digits == BigInt::ZERO {
        return (digits, 0);
    }
    while &digits % 10 == BigInt::ZERO {
        (digits, scale) = (digits / 10, scale - 1);
    }
    (digits, scale)
}

/// PostgreSQL's `1 year 2 mons -3 days +04:05:06.5` in microseconds, with a month of 30.4375 days.
pub fn interval(text: &str) -> Option<i64> {
    let mut words = text.split(' ');
    let mut micros = 0i64;
    while let Some(word) = words.next() {
        let part = if let Some((hours, rest)) = word.split_once(':') {
            let size = hours.trim_start_matches(['+', '-']).parse::<i64>().ok()?.checked_mul(3_600_000_000)?;
            let size = size.checked_add(calendar::parse_time(format!("00:{rest}").as_bytes())?)?;
            if hours.starts_with('-') { -size } else { size }
        } else {
            let unit = match words.next()?.trim_end_matches('s') {
                "year" => MICROS_PER_DAY * 1461 / 4,
                "mon" => MICROS_PER_DAY * 487 / 16,
                "day" => MICROS_PER_DAY,
                _ => return None,
            };
            word.parse::<i64>().ok()?.checked_mul(unit)?
        };
        micros = micros.checked_add(part)?;
    }
    Some(micros)
}

/// `10:20:30.5+02` as `08:20:30.5Z`.
pub fn zoned_time(text: &str) -> Option<String> {
    let (time, offset) = text.split_at(text.find(['+', '-'])?);
    let micros = calendar::parse_time(time.as_bytes())? - calendar::parse_offset(offset.as_bytes())?;
    let mut spelt = Vec::new();
    text::time(micros.rem_euclid(MICROS_PER_DAY), &mut spelt);
    Some(format!("{}Z", String::from_utf8_lossy(&spelt)))
}

/// `1000000001` with its low byte first, and no zero bytes after the last one that is set.
pub fn bits(text: &str) -> Vec<u8> {
    let mut bytes: Vec<u8> =
        text.as_bytes().rchunks(8).map(|digits| digits.iter().fold(0, |byte, digit| byte << 1 | digit & 1)).collect();
    while bytes.pop_if(|byte| *byte == 0).is_some() {}
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_part_of_an_interval_has_its_own_sign() {
        assert_eq!(interval("1 day -00:00:01.5"), Some(MICROS_PER_DAY - 1_500_000));
        assert_eq!(interval("-1 years +100:00:00"), Some(360_000_000_000 - 31_557_600_000_000));
        assert_eq!((interval("178000000 years"), interval("infinity")), (None, None));
    }
}
