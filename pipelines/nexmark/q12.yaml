# The number of each bidder's bids in each ten seconds of the clock.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: events
      topic: nexmark
      columns: Bid ROW<bidder BIGINT>

transform:
  - name: bids
    source-table: events
    filter: Bid IS NOT NULL
    projection: Bid.bidder AS bidder

window:
  - name: q12
    source-table: bids
    type: tumble
    size: 10s
    time: processing
    group-by: bidder
    aggregate: COUNT(*) AS bid_count

sink:
  type: print
