# Each bid with the value that a side table has for its auction.
source:
  - name: nexmark
    type: kafka
    properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
    tables:
      - name: events
        topic: nexmark
        columns: Bid ROW<auction BIGINT, bidder BIGINT, price BIGINT, date_time BIGINT>
  - name: side
    type: file
    tables:
      - name: side_input
        path: ${NEXMARK_SIDE_INPUT:-side_input.csv}
        format: csv
        columns: key BIGINT, value STRING

transform:
  - name: bids
    source-table: events
    filter: Bid IS NOT NULL
    projection: >-
      Bid.auction AS auction, Bid.bidder AS bidder, Bid.price AS price, TO_TIMESTAMP_LTZ(Bid.date_time) AS date_time,
      MOD(Bid.auction, 10000) AS side_key

join:
  - name: q13
    left: bids
    right: side_input
    key: side_key = key
    as-of: arrival
    projection: auction, bidder, price, date_time, value

sink:
  type: print
