//! Durations as the pipeline file and the command line write them.

use std::time::Duration;

/// Reads a duration as Flink does: a whole number, and then a unit in any letter case. With no unit it is in milliseconds.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = unit.trim_start();
    let singular = unit.strip_suffix('s').filter(|word| word.len() > 2).unwrap_or(unit);
    let nanos: u64 = match singular {
        "ns" | "nano" | "nanosecond" => 1,
        "µs" | "us" | "micro" | "microsecond" => 1_000,
        "" | "ms" | "milli" | "millisecond" => 1_000_000,
        "s" | "sec" | "second" => 1_000_000_000,
        "m" | "min" | "minute" => 60_000_000_000,
        "h" | "hour" => 3_600_000_000_000,
        "d" | "day" => 86_400_000_000_000,
        _ => return None,
    };
    number.parse::<u64>().ok()?.checked_mul(nanos).map(Duration::from_nanos)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_take_flinks_spellings() {
        for (text, millis) in [("250", 250), ("10 s", 10_000), ("2MIN", 120_000), ("3 seconds", 3000), ("5ms", 5)] {
            assert_eq!(parse_duration(text), Some(Duration::from_millis(millis)), "{text}");
        }
        for text in ["1.5s", "-1s", "1m30s", "s", "99999999999999999999d"] {
            assert_eq!(parse_duration(text), None, "{text}");
        }
    }
}
