# Each bid with the first three folders of its URL.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: events
      topic: nexmark
      columns: Bid ROW<auction BIGINT, bidder BIGINT, price BIGINT, channel STRING, url STRING>

transform:
  - name: q22
    source-table: events
    filter: Bid IS NOT NULL
    projection: >-
      Bid.auction AS auction, Bid.bidder AS bidder, Bid.price AS price, Bid.channel AS channel,
      SPLIT_INDEX(Bid.url, '/', 3) AS dir1,
      SPLIT_INDEX(Bid.url, '/', 4) AS dir2,
      SPLIT_INDEX(Bid.url, '/', 5) AS dir3

sink:
  type: print
