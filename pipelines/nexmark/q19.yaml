# The ten highest bids on each auction.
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

top:
  - name: q19
    source-table: bids
    group-by: auction
    order-by: price DESC
    limit: 10

sink:
  type: print
