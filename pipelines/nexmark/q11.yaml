# The number of bids in each session of a bidder, which ten seconds of silence end.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: events
      topic: nexmark
      columns: Bid ROW<bidder BIGINT, date_time BIGINT>

transform:
  - name: bids
    source-table: events
    filter: Bid IS NOT NULL
    projection: Bid.bidder AS bidder, TO_TIMESTAMP_LTZ(Bid.date_time) AS date_time

watermark:
  - source-table: bids
    column: date_time
    delay: 4s

window:
  - name: q11
    source-table: bids
    type: session
    gap: 10s
    group-by: bidder
    aggregate: COUNT(*) AS bid_count

sink:
  type: print
