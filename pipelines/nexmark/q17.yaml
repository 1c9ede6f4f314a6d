# The number of bids and their prices, for each auction and day.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: events
      topic: nexmark
      columns: Bid ROW<auction BIGINT, price BIGINT, date_time BIGINT>

transform:
  - name: bids
    source-table: events
    filter: Bid IS NOT NULL
    projection: Bid.auction AS auction, Bid.price AS price, TO_TIMESTAMP_LTZ(Bid.date_time) AS date_time

window:
  - name: q17
    source-table: bids
    type: global
    group-by: auction, DATE_FORMAT(date_time, 'yyyy-MM-dd') AS day
    aggregate: >-
      COUNT(*) AS total_bids,
      COUNT(*) FILTER (WHERE price < 10000) AS rank1_bids,
      COUNT(*) FILTER (WHERE price >= 10000 AND price < 1000000) AS rank2_bids,
      COUNT(*) FILTER (WHERE price >= 1000000) AS rank3_bids,
      MIN(price) AS min_price, MAX(price) AS max_price, AVG(price) AS avg_price, SUM(price) AS sum_price

sink:
  type: print
