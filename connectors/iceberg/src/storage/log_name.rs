//! How the log names a file.

/// Other engines put partition values in a data file's path, as `email=VALUE/`, and the log must show no row's value.
pub fn log_name(path: &str) -> String {
    let masked = |segment: &str| match segment.split_once('=') {
        Some((name, _)) => format!("{name}=..."),
        None => segment.to_owned(),
    };
    path.split('/').map(masked).collect::<Vec<_>>().join("/")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partition_values_are_left_out() {
        let path = "s3://lake/shop/users/data/email=ann%40example.com/day=2026-01-01/0.parquet";
        assert_eq!(log_name(path), "s3://lake/shop/users/data/email=.../day=.../0.parquet");
    }
}
