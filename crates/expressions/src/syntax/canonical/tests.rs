//! Released state holds digests of these texts. If a test here fails, fix the writer and not the test.

use crate::{Syntax, parse_expression};

/// Each line is an expression and its canonical text.
const EXPRESSIONS: &str = r#"
    n => `n`
    `a b` => `a b`
    "Name" => `Name`
    `a``b` => `a``b`
    orders . id => orders.id
    `orders`."id" => `orders`."id"
    tags [ n+1 ] => `tags`[`n` + 1]
    orders.tags[1] => `orders`.`tags`[1]
    parse_json(s)['a'][2] => PARSE_JSON(`s`)['a'][2]
    ( ( n /* note */ ) ) => ((`n`))

    null => NULL
    TRUE or False => true OR false
    007 + 1.50 + 1.5E3 + 2e-1 + 5L => 007 + 1.50 + 1.5E3 + 2e-1 + 5L
    '' => ''
    'it''s' => 'it''s'
    'a''''b' => 'a''b'
    'a''''''b' => 'a''''b'
    'a\''b' => 'a\'b'
    'a\''''b' => 'a\''b'
    'ñ "x" \n' => 'ñ "x" \n'
    date '2024-02-29' => DATE '2024-02-29'
    time '13:05:00' => TIME '13:05:00'
    timestamp(3) '2024-02-29 13:05:00' => TIMESTAMP(3) '2024-02-29 13:05:00'
    {d '2024-02-29'} => {d '2024-02-29'}
    {t '13:05:00'} => {t '13:05:00'}
    {ts '2024-02-29 13:05:00'} => {ts '2024-02-29 13:05:00'}

    extract( dayofyear from t ) => EXTRACT(DOY FROM `t`)
    floor(t to hour) < ceil(t to week) => FLOOR(`t` TO HOUR) < CEIL(`t` TO WEEK)
    t + interval 3 days - interval '+2' hour(2) => `t` + INTERVAL '3' DAY - INTERVAL '2' HOUR
    position('a' in s) => POSITION('a' IN `s`)

    - n + + n - - 1 => -`n` + +`n` - -1
    a*b/c%d||e => `a` * `b` / `c` % `d` || `e`
    not a and b or c => NOT `a` AND `b` OR `c`
    a=1 or a==1 or a!=1 or a<>1 => `a` = 1 OR `a` = 1 OR `a` <> 1 OR `a` <> 1
    a<1 or a<=1 or a>1 or a>=1 => `a` < 1 OR `a` <= 1 OR `a` > 1 OR `a` >= 1
    a is null or a is not null => `a` IS NULL OR `a` IS NOT NULL
    a is true or a is not true => `a` IS TRUE OR `a` IS NOT TRUE
    a is false or a is not false => `a` IS FALSE OR `a` IS NOT FALSE
    a is unknown or a is not unknown => `a` IS UNKNOWN OR `a` IS NOT UNKNOWN
    a is distinct from b => `a` IS DISTINCT FROM `b`
    a is not distinct from b => `a` IS NOT DISTINCT FROM `b`
    a in(1,b) or a not in(2) => `a` IN (1, `b`) OR `a` NOT IN (2)
    a between 1 and b or a not between 2 and 3 => `a` BETWEEN 1 AND `b` OR `a` NOT BETWEEN 2 AND 3
    s like 'a%' or s not like p escape '!' => `s` LIKE 'a%' OR `s` NOT LIKE `p` ESCAPE '!'
    s like p escape "!" => `s` LIKE `p` ESCAPE "!"

    case n when 1 then a when 2 then b end => CASE `n` WHEN 1 THEN `a` WHEN 2 THEN `b` END
    case when a then 1 else 2 end => CASE WHEN `a` THEN 1 ELSE 2 END
    cast(n as int) => CAST(`n` AS INT)
    try_cast(n as int) => TRY_CAST(`n` AS INT)
    safe_cast(n as int) => SAFE_CAST(`n` AS INT)
    n :: int => `n`::INT

    coalesce( a,b ) => COALESCE(`a`, `b`)
    now( ) => NOW()
    current_timestamp => CURRENT_TIMESTAMP
    timestampadd(day,1,t) => TIMESTAMPADD(`day`, 1, `t`)
    ceil(n) + ceiling(n) + floor(n) => CEIL(`n`) + CEILING(`n`) + FLOOR(`n`)
    substr(s,1) || substring(s,1,n) => SUBSTR(`s`, 1) || SUBSTRING(`s`, 1, `n`)
    substring(s from 1 for n) || substr(s from 2) => SUBSTRING(`s` FROM 1 FOR `n`) || SUBSTR(`s` FROM 2)
    trim(s) || trim('x' from s) || trim(both s) => TRIM(`s`) || TRIM('x' FROM `s`) || TRIM(BOTH `s`)
    trim(leading c from s) || trim(trailing c from s) => TRIM(LEADING `c` FROM `s`) || TRIM(TRAILING `c` FROM `s`)
    {fn upper(s)} => {fn UPPER(`s`)}
    count(*) => COUNT(*)
    count(distinct n) + sum(all n) => COUNT(DISTINCT `n`) + SUM(ALL `n`)
    sum(n) filter(where paid) => SUM(`n`) FILTER (WHERE `paid`)
    abs(n) ignore nulls => ABS(`n`) IGNORE NULLS
    abs(n) within group (order by a desc nulls last,b) => ABS(`n`) WITHIN GROUP (ORDER BY `a` DESC NULLS LAST, `b`)
"#;

/// Each line is a type and its canonical text.
const TYPES: &str = "
    boolean => BOOLEAN
    bool => BOOL
    tinyint => TINYINT
    smallint => SMALLINT
    int (11) => INT(11)
    integer => INTEGER
    bigint => BIGINT
    real => REAL
    float => FLOAT
    float(24) => FLOAT(24)
    double => DOUBLE
    double  precision => DOUBLE PRECISION
    decimal => DECIMAL
    decimal(10, 2) => DECIMAL(10,2)
    dec(5) => DEC(5)
    numeric(38, 0) => NUMERIC(38,0)
    string => STRING
    text => TEXT
    text(9) => TEXT(9)
    char => CHAR
    char(3 octets) => CHAR(3 OCTETS)
    varchar(3) => VARCHAR(3)
    varchar(3 characters) => VARCHAR(3 CHARACTERS)
    varchar(max) => VARCHAR(MAX)
    bytes => BYTES
    binary(4) => BINARY(4)
    varbinary => VARBINARY
    varbinary(4) => VARBINARY(4)
    varbinary(max) => VARBINARY(MAX)
    date => DATE
    time(3) => TIME(3)
    timestamp => TIMESTAMP
    timestamp(3) with time zone => TIMESTAMP(3) WITH TIME ZONE
    timestamp without time zone => TIMESTAMP WITHOUT TIME ZONE
    timestamptz(6) => TIMESTAMPTZ(6)
    TIMESTAMP_LTZ => TIMESTAMP_LTZ
    timestamp_ltz (3) => timestamp_ltz(3)
    array< decimal(5, 2) > => ARRAY<DECIMAL(5,2)>
";

fn cases(table: &str) -> impl Iterator<Item = (&str, &str)> {
    table.lines().map(str::trim).filter(|line| !line.is_empty()).map(|line| line.split_once(" => ").unwrap())
}

fn canonical(sql: &str) -> String {
    parse_expression(sql).unwrap_or_else(|error| panic!("{sql}: {error:?}")).canonical()
}

#[test]
fn every_form_of_expression_keeps_its_text() {
    for (sql, expected) in cases(EXPRESSIONS) {
        assert_eq!(canonical(sql), expected, "{sql}");
    }
}

#[test]
fn every_type_keeps_its_text() {
    for (ty, expected) in cases(TYPES) {
        assert_eq!(canonical(&format!("cast(n as {ty})")), format!("CAST(`n` AS {expected})"));
    }
}

#[test]
fn built_expressions_keep_their_text() {
    assert_eq!(Syntax::column("n").only_if(Syntax::truth()).canonical(), "IF(true, `n`, NULL)");
}
