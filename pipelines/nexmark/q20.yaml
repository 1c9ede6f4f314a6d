# Each bid on an auction of category 10, with that auction.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: events
      topic: nexmark
      columns: >-
        Bid ROW<auction BIGINT, bidder BIGINT, price BIGINT, channel STRING, url STRING, date_time BIGINT,
        extra STRING>,
        Auction ROW<id BIGINT, item_name STRING, description STRING, initial_bid BIGINT, reserve BIGINT,
        date_time BIGINT, expires BIGINT, seller BIGINT, category BIGINT, extra STRING>

transform:
  - name: bids
    source-table: events
    filter: Bid IS NOT NULL
    projection: >-
      Bid.auction AS auction, Bid.bidder AS bidder, Bid.price AS price, Bid.channel AS channel, Bid.url AS url,
      TO_TIMESTAMP_LTZ(Bid.date_time) AS date_time, Bid.extra AS extra
  - name: auctions
    source-table: events
    filter: Auction.category = 10
    projection: >-
      Auction.id AS id, Auction.item_name AS item_name, Auction.description AS description,
      Auction.initial_bid AS initial_bid, Auction.reserve AS reserve, TO_TIMESTAMP_LTZ(Auction.date_time) AS date_time,
      TO_TIMESTAMP_LTZ(Auction.expires) AS expires, Auction.seller AS seller, Auction.category AS category,
      Auction.extra AS extra

join:
  - name: q20
    left: bids
    right: auctions
    key: auction = id
    projection: \* EXCEPT (id)

sink:
  type: print

pipeline:
  acknowledge: [unbounded-state]
