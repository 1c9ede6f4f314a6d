# Each auction with its winning bid.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: events
      topic: nexmark
      columns: >-
        Auction ROW<id BIGINT, item_name STRING, description STRING, initial_bid BIGINT, reserve BIGINT,
        date_time BIGINT, expires BIGINT, seller BIGINT, category BIGINT, extra STRING>,
        Bid ROW<auction BIGINT, bidder BIGINT, price BIGINT, date_time BIGINT, extra STRING>

transform:
  - name: auctions
    source-table: events
    filter: Auction IS NOT NULL
    projection: >-
      Auction.id AS id, Auction.item_name AS item_name, Auction.description AS description,
      Auction.initial_bid AS initial_bid, Auction.reserve AS reserve, TO_TIMESTAMP_LTZ(Auction.date_time) AS date_time,
      TO_TIMESTAMP_LTZ(Auction.expires) AS expires, Auction.seller AS seller, Auction.category AS category,
      Auction.extra AS extra
  - name: bids
    source-table: events
    filter: Bid IS NOT NULL
    projection: >-
      Bid.auction AS auction, Bid.bidder AS bidder, Bid.price AS price, TO_TIMESTAMP_LTZ(Bid.date_time) AS date_time,
      Bid.extra AS extra

join:
  - name: valid_bids
    left: auctions
    right: bids
    key: id = auction
    on: bids.date_time BETWEEN auctions.date_time AND expires

top:
  - name: q9
    source-table: valid_bids
    group-by: id
    order-by: price DESC, bids_date_time
    limit: 1
    projection: \* EXCEPT (rank)
    primary-keys: id

sink:
  type: print

pipeline:
  acknowledge: [unbounded-state]
