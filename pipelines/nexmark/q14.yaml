# The bids of 1 to 50 million euros, each with its time of day and the number of c's in its extra text.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: events
      topic: nexmark
      columns: Bid ROW<auction BIGINT, bidder BIGINT, price BIGINT, date_time BIGINT, extra STRING>

function:
  - name: count_char
    arguments: text STRING, letter STRING
    expression: CHAR_LENGTH(text) - CHAR_LENGTH(REPLACE(text, letter, ''))

transform:
  - name: bids
    source-table: events
    filter: Bid IS NOT NULL
    projection: >-
      Bid.auction AS auction, Bid.bidder AS bidder, 0.908 * Bid.price AS price,
      TO_TIMESTAMP_LTZ(Bid.date_time) AS date_time, Bid.extra AS extra
  - name: q14
    source-table: bids
    filter: price > 1000000 AND price < 50000000
    projection: >-
      \*,
      CASE WHEN HOUR(date_time) BETWEEN 8 AND 18 THEN 'dayTime'
      WHEN HOUR(date_time) <= 6 OR HOUR(date_time) >= 20 THEN 'nightTime'
      ELSE 'otherTime' END AS bid_time_type,
      count_char(extra, 'c') AS c_counts

sink:
  type: print
