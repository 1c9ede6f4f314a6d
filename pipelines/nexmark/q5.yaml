# Every two seconds, the auctions with the most bids in the last ten.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: events
      topic: nexmark
      columns: Bid ROW<auction BIGINT, date_time BIGINT>

transform:
  - name: bids
    source-table: events
    filter: Bid IS NOT NULL
    projection: Bid.auction AS auction, TO_TIMESTAMP_LTZ(Bid.date_time) AS date_time

watermark:
  - source-table: bids
    column: date_time
    delay: 4s

window:
  - name: counts
    source-table: bids
    type: hop
    size: 10s
    slide: 2s
    group-by: auction
    aggregate: COUNT(*) AS num
  - name: highest
    source-table: counts
    type: tumble
    size: 2s
    aggregate: MAX(num) AS max_num

join:
  - name: q5
    left: counts
    right: highest
    key: window_end, num = max_num
    projection: auction, num

sink:
  type: print
