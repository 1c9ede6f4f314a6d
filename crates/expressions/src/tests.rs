//! Compiles and evaluates expressions from their text.

use std::sync::Arc;

use arrow_array::{ArrayRef, Decimal128Array, Int32Array, RecordBatch, StringArray, TimestampMicrosecondArray};
use pipeline_core::special::DecimalValue;
use pipeline_core::text;
use pipeline_options::{Place, Written};

use crate::{Scope, SqlError, Zone, functions, parse_columns, parse_expression, parse_projection};

const COLUMNS: &str = "n INT, s STRING, d DECIMAL(10, 2), t TIMESTAMP_LTZ(3)";

fn scope() -> Scope {
    Scope::new(Zone::parse("europe/rome").unwrap(), &parse_columns(COLUMNS).unwrap())
}

fn message(error: &SqlError) -> String {
    let written =
        Written { text: String::new(), place: Place { line: 1, column: 1 }, is_expanded: false, is_unresolved: false };
    let problem = error.problem("x", &written);
    format!("{}; {}", problem.message, problem.fix.unwrap())
}

/// Returns the values for an ordinary row, a row of NULLs and a row of extremes, with `!` and the cause where one fails.
fn evaluate(sql: &str) -> Vec<String> {
    let scope = scope();
    let columns: Vec<ArrayRef> = vec![
        Arc::new(Int32Array::from(vec![Some(7), None, Some(i32::MAX)])),
        Arc::new(StringArray::from(vec![Some("Añb"), None, Some("secret")])),
        Arc::new(
            Decimal128Array::from(vec![Some(-1250), None, Some(DecimalValue::NaN.to_cell())])
                .with_precision_and_scale(10, 2)
                .unwrap(),
        ),
        Arc::new(
            TimestampMicrosecondArray::from(vec![Some(1_774_742_400_250_000), None, Some(i64::MAX)])
                .with_timezone("+00:00"),
        ),
    ];
    let compiled = parse_expression(sql)
        .and_then(|syntax| scope.compile(&syntax))
        .unwrap_or_else(|error| panic!("{}", message(&error)));
    scope.clock.tick();
    let evaluated = compiled.evaluate(&RecordBatch::try_new(scope.arrow(), columns).unwrap()).unwrap();
    assert_eq!(*evaluated.values.data_type(), compiled.ty.arrow(), "{sql}");
    let show = |row| match evaluated.failures.iter().find(|(failed, _)| *failed == row) {
        Some((_, cause)) => format!("!{cause}"),
        None => text::value(&compiled.ty, &evaluated.values, row),
    };
    (0..3).map(show).collect()
}

fn refusal(sql: &str) -> String {
    message(&parse_expression(sql).and_then(|syntax| scope().compile(&syntax)).expect_err(sql))
}

/// Each line is an expression and its value for the ordinary row, in which `t` is 2026-03-29 01:00:00.25 in Rome.
const CASES: &str = r#"
    n = 7 AND n <> 8 AND d < 0 AND d = -12.5 AND n BETWEEN 7 AND 9.5 AND n IN (1, 7) AND s NOT IN ('a') => true
    t > '2026-03-29 01:00:00' AND t < TIMESTAMP '2026-03-29 01:00:01' AND CAST(t AS DATE) < '2026-03-29 00:00:01' => true
    n NOT IN (1, NULL) => NULL
    d <> CAST(-13 AS DECIMAL(38, 0)) AND d > CAST(-13 AS DECIMAL(38, 0)) AND d NOT IN (CAST(-13 AS DECIMAL(38, 0))) => true
    d < 99999999999999999999999999999999999999 AND n * 1000000 > CAST(0.5 AS DECIMAL(38, 37)) => true
    COALESCE(d, CAST(n AS DECIMAL(38, 0))) => -12.50
    (n > 1) IS TRUE AND (NULL > 1) IS NOT FALSE AND n IS NOT NULL AND n IS DISTINCT FROM NULL => true
    s LIKE 'A_b' AND s NOT LIKE 'A' AND 'a\b' LIKE 'a\b' AND '5%' LIKE '5!%' ESCAPE '!' AND REGEXP(s, '^A') => true
    0e0 = -0e0 => true
    -n / 2 * 10 + n % 4 => -27
    d * 2 + 0.125 => -24.875
    d / 3 => -4.166666
    -d => 12.50
    n / 2e0 => 3.5
    ABS(d) || ABS(-n) || CEIL(d) || CEILING(2.1) || FLOOR(d) || FLOOR(2.5e0) || CEIL(n) => 12.507-123-132.07
    ROUND(d, 0) || ' ' || ROUND(1.005e0, 2) || ' ' || ROUND(1250, -2) || ' ' || ROUND(9.99, 1) || ' ' || ROUND(d, 5) => -13 1.01 1300 10.0 -12.50
    CONCAT(UPPER(s), lower(s), CHAR_LENGTH(s), CHAR_LENGTH(UUID()), REPLACE(s, 'ñ', '')) => AÑBañb336Ab
    TRIM('  a ') || TRIM(LEADING 'x' FROM 'xbx') || LTRIM(' c') || RTRIM('d!', '!') || BTRIM('-e-', '-') => abxcde
    SUBSTR(s, 2) || SUBSTR(s, 0, 1) || SUBSTR(s, -2, 1) || SUBSTR(s, 9) || SUBSTR(s, -9) || SUBSTRING(s FROM 3 FOR 5) => ñbAñb
    REGEXP_REPLACE('a1b22', '\d+', '$1') => a$1b$1
    NOW() = CURRENT_TIMESTAMP AND CAST(LOCALTIMESTAMP AS DATE) = CURRENT_DATE AND LOCALTIME = CURRENT_TIME => true
    UNIX_TIMESTAMP() > 1700000000 => true
    DATE_FORMAT(t, 'yyyy-MM-dd''T''HH:mm:ss.SSS XXX z VV') => 2026-03-29T01:00:00.250 +01:00 CET Europe/Rome
    DATE_FORMAT(t, 'EEE EEEE d MMM MMMM yy h:mm a D Q w') => Sun Sunday 29 Mar March 26 1:00 AM 88 1 13
    DATE_FORMAT(DATE '2024-02-09', 'yyyyMMdd') || DATE_FORMAT(TIME '13:05:00', ' KK kk') => 20240209 01 13
    DATE_FORMAT_TZ(t, 'Asia/Tokyo') || DATE_FORMAT_TZ(TIMESTAMP '2020-01-01 05:00:00', ' HH', 'GMT+02:00') => 2026-03-29 09:00:00 05
    TO_DATE('2024-02-29') || TO_DATE('9 feb 2024', 'd MMM yyyy') || TO_DATE('20240301', 'yyyyMMdd') => 2024-02-292024-02-092024-03-01
    TO_TIMESTAMP('2024-02-29 13:01:02') => 2024-02-29 13:01:02
    TO_TIMESTAMP('01/02/24 12:30:00.5 AM', 'dd/MM/yy hh:mm:ss.SSS a') => 2024-02-01 00:30:00.5
    TO_TIMESTAMP_LTZ(1500) => 1970-01-01 00:00:01.5Z
    TO_TIMESTAMP_LTZ(n, 0) => 1970-01-01 00:00:07Z
    TO_TIMESTAMP_LTZ('2026-03-29 02:30:00.000') => 2026-03-29 01:30:00Z
    TO_TIMESTAMP_LTZ('2026-10-25 02:30', 'yyyy-MM-dd HH:mm', 'Europe/Rome') => 2026-10-25 00:30:00Z
    TO_TIMESTAMP_LTZ('2026-01-01T00:00-05:00', 'yyyy-MM-dd''T''HH:mmXXX') => 2026-01-01 05:00:00Z
    FROM_UNIXTIME(n) || FROM_UNIXTIME(0, ' yyyy') || ' ' || UNIX_TIMESTAMP('1970-01-01 01:00:09') => 1970-01-01 01:00:07 1970 9
    TIMESTAMPADD(DAY, 1, t) => 2026-03-29 23:00:00.25Z
    TIMESTAMPADD(HOUR, 24, t) => 2026-03-30 00:00:00.25Z
    TIMESTAMPADD(MONTH, 1, DATE '2024-01-31') || DATE_ADD('2024-02-28 10:00:00', 2) => 2024-02-292024-03-01
    TIMESTAMPDIFF(MINUTE, t, TIMESTAMP '2026-03-29 03:01:00') => 60
    TIMESTAMPDIFF(MONTH, DATE '2024-01-31', DATE '2024-03-30') || TIMESTAMP_DIFF('YEAR', DATE '2024-03-01', DATE '2022-03-02') => 1-1
    CASE n WHEN 1 THEN 'a' WHEN 7 THEN 'b' END || CASE WHEN n < 0 THEN 1 ELSE 2.5 END || IF(n > 0, 'y', 'n') => b2.5y
    COALESCE(NULL, NULLIF(n, 7), IFNULL(n, 1 / (n - 7))) => 7
    CAST('2.9' AS INT) || CAST(' 1.005' AS DECIMAL(5, 2)) || CAST(d AS TINYINT) || CAST(d AS DECIMAL) || CAST(d AS DOUBLE) => 21.01-12-13-12.5
    CAST(n AS BOOLEAN) AND CAST('TRUE' AS BOOLEAN) AND CAST(d AS BOOLEAN) AND CAST(TRUE AS DECIMAL(3, 1)) = 1 => true
    CAST(t AS VARCHAR(3)) || CAST('2024-01-01T08:00' AS TIMESTAMP) => 2026-03-29T01:00:00.252024-01-01T08:00:00
    TRY_CAST(s AS INT) => NULL
    CAST(PARSE_JSON('{"a": [1, {"b": "x\n"}]}')['a'][2]['b'] AS STRING) = 'x' || SUBSTR(JSON_VALUE('"\n"', '$'), 1) => true
    PARSE_JSON('{"a": 1, "a": [2]}', TRUE)['a'] => [2]
    TRY_PARSE_JSON('{"a": 1, "a": 2}') => NULL
    JSON_VALUE('{"a b": [{"c": 12345678901234567890.10}]}', '$."a b"[0].c') => 12345678901234567890.10
    COALESCE(JSON_VALUE('{"a": {}}', '$.a'), JSON_VALUE(s, '$.a'), JSON_VALUE('{"a": null}', '$.a')) => NULL
    MOD(-n, 4) || ' ' || MOD(d, 5) || ' ' || POWER(n, 2) || ' ' || SQRT(6.25) || ' ' || LN(EXP(0)) || ' ' || LOG10(1000) => -3 -2.50 49.0 2.5 0.0 3.0
    GREATEST(n, 2.5, d) || ' ' || LEAST(n, 2.5, d) || GREATEST(s, 'B') || LEAST(CAST(t AS DATE), '2030-01-01') => 7.00 -12.50B2026-03-29
    COALESCE(GREATEST(n, NULL), LEAST(NULL, n)) => NULL
    CONCAT_WS('-', s, NULL, n, '') || LEFT(s, 2) || RIGHT(s, 2) || LEFT(s, -1) || REPEAT(s, 2) || REPEAT(s, -1) => Añb-7-AññbAñbAñb
    LPAD(s, 8, 'ñx') || RPAD(s, 4, '.') || LPAD(s, 2, '.') || LPAD(s, 4) => ñxñxñAñbAñb.Añ Añb
    COALESCE(LPAD(s, -1, '.'), RPAD(s, 5, '')) => NULL
    POSITION('b' IN s) || INSTR(s, 'x') || LOCATE('ñ', s) || LOCATE('b', s || s, 4) || LOCATE('A', s, 9) => 30260
    STARTSWITH(s, 'Añ') AND ENDSWITH(s, 'b') AND NOT STARTSWITH(s, '%') => true
    SPLIT_INDEX('a,,c', ',', 0) || SPLIT_INDEX('a,,c', ',', 1) || SPLIT_INDEX('a, c', ', ', 1) => ac
    COALESCE(SPLIT_INDEX(s, ',', 1), SPLIT_INDEX(s, ',', -1), SPLIT_INDEX('', ',', 0)) => NULL
    REGEXP_EXTRACT('id=12;x=3', '(\w+)=(\d+)') || REGEXP_EXTRACT('id=12;x=3', '(\w+)=(\d+)', 2) => id=1212
    COALESCE(REGEXP_EXTRACT(s, 'x'), REGEXP_EXTRACT(s, 'A(x)?', 1)) => NULL
    TO_BASE64(s) || FROM_BASE64('QcOxYg') || TO_BASE64(FROM_BASE64_BINARY('/w==')) => QcOxYg==Añb/w==
    CONCAT_WS(' ', YEAR(t), QUARTER(t), MONTH(t), WEEK(t), DAYOFYEAR(t), DAYOFMONTH(t), DAYOFWEEK(t), HOUR(t), MINUTE(t), SECOND(t)) => 2026 1 3 13 88 29 1 1 0 0
    EXTRACT(WEEK FROM DATE '2027-01-01') || EXTRACT(MINUTE FROM TIME '13:05:09') || EXTRACT(DOW FROM DATE '1969-12-31') => 5354
    t + INTERVAL '1' DAY - INTERVAL '30' MINUTE => 2026-03-29 22:30:00.25Z
    INTERVAL 1 MONTH + DATE '2024-01-31' => 2024-02-29
    FLOOR(t TO DAY) => 2026-03-28 23:00:00Z
    CEIL(t TO DAY) => 2026-03-29 22:00:00Z
    CEIL(t TO HOUR) => 2026-03-29 01:00:00Z
    FLOOR(TO_TIMESTAMP_LTZ('2026-10-25T02:30+01:00', 'yyyy-MM-dd''T''HH:mmXXX') TO HOUR) => 2026-10-25 01:00:00Z
    CONCAT_WS(' ', FLOOR(DATE '2026-03-29' TO WEEK), FLOOR(DATE '2026-05-09' TO QUARTER), CEIL(DATE '2026-01-01' TO YEAR), CEIL(DATE '2026-12-02' TO MONTH)) => 2026-03-23 2026-04-01 2026-01-01 2027-01-01
    FLOOR(TIMESTAMP '1969-12-31 23:59:59.5' TO MINUTE) => 1969-12-31 23:59:00
    JSON_QUERY('{"a": {"b": [1.10, 2]}}', '$.a.b') || COALESCE(JSON_QUERY('{"a": 1}', '$.a'), '-') => [1.10, 2]-
    CAST(ARRAY[ROW(n, s), NULL] AS JSON) || CAST(NAMED_STRUCT('a', MAP('k', ARRAY[NULL])) AS JSON) => [{"n":7,"s":"Añb"},null]{"a":{"k":[null]}}
    NAMED_STRUCT('a', ARRAY[1, n])['a'][2] || MAP('k', s)['k'] || COALESCE(ARRAY[1][2], CARDINALITY(MAP('k', 1))) => 7Añb1
    ARRAY_CONTAINS(ARRAY[1, n], 7) AND ARRAY_POSITION(ARRAY[1, n], 7) = 2 AND ARRAY_POSITION(ARRAY[1], 2) = 0 => true
    ARRAY_JOIN(ARRAY_SLICE(ARRAY_REVERSE(ARRAY_SORT(ARRAY_DISTINCT(SPLIT('b,c,b,a', ',')))), 2), '-') => b-a
    MAP_KEYS(MAP('k', n))[1] || MAP_VALUES(MAP('k', n))[1] || CAST(MAP_ENTRIES(MAP('k', n)) AS JSON) => k7[{"key":"k","value":7}]
    JSON_OBJECT('a', n, 'b', NULL, 'c', PARSE_JSON('[1]')) => {"a":7,"b":null,"c":[1]}
    UPPER(JSON_OBJECT('a', s)['a']) || (JSON_OBJECT('a', s)['a'] LIKE 'A%') || JSON_VALUE(JSON_OBJECT('a', s)['a'], '$') => AÑBtrueAñb
    MD5('abc') => 900150983cd24fb0d6963f7d28e17f72
    SHA256('abc') => ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad
    HMAC_SHA256('what do ya want for nothing?', 'Jefe') => 5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843
"#;

#[test]
fn every_function_and_operator_gives_its_value() {
    for (sql, expected) in CASES.trim().lines().map(|line| line.trim().split_once(" => ").unwrap()) {
        assert_eq!(evaluate(sql)[0], expected, "{sql}");
        assert!(Scope::open(Zone::UTC).compile(&parse_expression(sql).unwrap()).is_ok(), "{sql} with no table");
    }
    let manual = include_str!("../../../docs/reference/expressions.md");
    for name in functions::registry::names() {
        assert!(
            CASES.to_uppercase().contains(name) && manual.contains(name),
            "{name} needs a case, and a line in the manual"
        );
    }
}

#[test]
fn null_gives_null_and_a_bad_row_fails_alone_without_showing_its_value() {
    for (sql, first, last) in [
        ("n + 1", "8", "!the result overflows its type"),
        ("10 / (n - 2147483647)", "0", "!division by zero"),
        ("CAST(n AS SMALLINT)", "7", "!the value does not fit the type that it is cast to"),
        ("CAST(n AS DECIMAL(5, 0))", "7", "!the value does not fit the type that it is cast to"),
        ("CAST(REPLACE(s, 'Añb', '1') AS INT)", "1", "!the text is not a number that fits"),
        ("d * 0", "0.00", "!a decimal is NaN"),
        ("DATE_FORMAT(t, 'yyyy')", "2026", "!the date is not within the years 1 to 9999"),
        ("n < 100 AND n + 1 > 0", "true", "false"),
        ("LPAD(s, n, '0')", "0000Añb", "!the text would become over 16 MiB longer"),
        ("REPEAT('a', n)", "aaaaaaa", "!the text would become over 16 MiB longer"),
        ("FROM_BASE64(s)", "!the text is not base64", "!the text is not base64"),
        ("SQRT(-n)", "NaN", "NaN"),
        ("POWER(n - 7, -1)", "!the result overflows its type", "4.656612890424627e-10"),
        ("LN(n - n)", "-Infinity", "-Infinity"),
        ("YEAR(t)", "2026", "!the date is not within the years 1 to 9999"),
        ("GREATEST(n, 9)", "9", "2147483647"),
        ("s || '!'", "Añb!", "secret!"),
    ] {
        assert_eq!(evaluate(sql), [first, "NULL", last], "{sql}");
    }
}

#[test]
fn an_error_is_named_with_a_way_to_fix_it() {
    for (sql, words) in [
        ("S = 'a'", "unknown column `S` in `x`; did you mean `s`?"),
        ("s = \"a\"", "put a string in single quotes"),
        ("uper(s)", "unknown function `uper` in `x`; did you mean `UPPER`?"),
        ("n > 1 AND s > 5", "STRING does not go with INT: `s > 5`"),
        ("UPPER(n)", "STRING is needed, and INT is given: `UPPER(n)`"),
        ("SUBSTR(s)", "write SUBSTR(text, start[, length])"),
        ("n AND TRUE", "a condition is needed"),
        ("DATE_FORMAT(t, 'yyyy-MM-ddTHH')", "a letter that is none of yuYQqMLwDdEaHkKhmsSXxZzV: `yyyy-MM-ddTHH`"),
        ("t > '2024-02-30'", "not a date or a timestamp"),
        ("CAST(n AS TIMESTAMP)", "TO_TIMESTAMP_LTZ"),
        ("CAST(n AS BIGNIT)", "did you mean `BIGINT`?"),
        ("2147483647 + 1", "overflows"),
        ("n > 1 -- large AND n < 9\n", "comment runs to the end"),
        ("n >", "ends too early"),
        ("s = 'a", "a quote is not closed"),
        ("t + INTERVAL '1 day'", "write INTERVAL '90' MINUTE"),
        ("n + INTERVAL '1' DAY", "a date or a timestamp is needed"),
        ("INTERVAL '1' DAY", "write t + INTERVAL '3' DAY"),
        ("EXTRACT(YEAR FROM TIME '10:00:00')", "a date or a timestamp is needed"),
        ("EXTRACT(CENTURY FROM t)", "unknown part of a time `CENTURY`"),
        ("DATE_TRUNC('day', t)", "write FLOOR(time TO unit)"),
        ("REGEXP_EXTRACT(s, '(a)', 2)", "no such group"),
        ("ARRAY[n] || ARRAY[n]", "this joins text, and not arrays"),
        ("SQRT(s)", "a number is needed"),
        ("n IN (SELECT 1)", "not supported"),
    ] {
        assert!(refusal(sql).contains(words), "{}", refusal(sql));
    }
    assert!(message(&parse_projection(r"\*, n + 1").unwrap_err()).contains("no name is given to `n + 1`"));
}

#[test]
fn deep_and_long_expressions_are_refused() {
    // The binary compiles on its main thread, whose stack is this large.
    let refuse = || {
        assert!(refusal(&format!("{}n{}", "(".repeat(5000), ")".repeat(5000))).contains("nested over 100"));
        assert!(refusal(&format!("n{}", " + n".repeat(5000))).contains("nested over 100"));
        assert!(refusal(&format!("{}TRUE", "NOT ".repeat(5000))).contains("nested over 100"));
        assert!(refusal(&format!("{}n", "- ".repeat(5000))).contains("nested over 100"));
        assert!(refusal(&"n + ".repeat(500_000)).contains("over 20000 words"));
        assert!(refusal(&format!("{}n{}", "COALESCE(".repeat(60), ", 1)".repeat(60))).contains("too many steps"));
        assert!(refusal(&format!("{}n +", "POSITION(".repeat(45))).contains("not valid SQL"));
        assert_eq!(evaluate(&format!("d{}", " + d".repeat(98)))[0], "-1237.50");
    };
    std::thread::Builder::new().stack_size(8 << 20).spawn(refuse).unwrap().join().unwrap();
}
