# Each bidder's last bid on each auction.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: events
      topic: nexmark
      columns: >-
        Bid ROW<auction BIGINT, bidder BIGINT, price BIGINT, channel STRING, url STRING, date_time BIGINT, extra STRING>

transform:
  - name: bids
    source-table: events
    filter: Bid IS NOT NULL
    projection: >-
      Bid.auction AS auction, Bid.bidder AS bidder, Bid.price AS price, Bid.channel AS channel, Bid.url AS url,
      TO_TIMESTAMP_LTZ(Bid.date_time) AS date_time, Bid.extra AS extra

watermark:
  - source-table: bids
    column: date_time
    delay: 4s

deduplicate:
  - name: q18
    source-table: bids
    key: bidder, auction
    keep: last

sink:
  type: print
