# The highest bids of each ten seconds.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: events
      topic: nexmark
      columns: Bid ROW<auction BIGINT, bidder BIGINT, price BIGINT, date_time BIGINT, extra STRING>

transform:
  - name: bids
    source-table: events
    filter: Bid IS NOT NULL
    projection: >-
      Bid.auction AS auction, Bid.bidder AS bidder, Bid.price AS price, TO_TIMESTAMP_LTZ(Bid.date_time) AS date_time,
      Bid.extra AS extra

watermark:
  - source-table: bids
    column: date_time
    delay: 4s

window:
  - name: highest
    source-table: bids
    type: tumble
    size: 10s
    aggregate: MAX(price) AS max_price

join:
  - name: q7
    left: bids
    right: highest
    key: price = max_price
    before: 1ms   # A bid at the very end of a window also counts for that window.
    after: 10s
    projection: auction, bidder, price, date_time, extra

sink:
  type: print
