# The average winning price in each category.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: events
      topic: nexmark
      columns: >-
        Auction ROW<id BIGINT, date_time BIGINT, expires BIGINT, category BIGINT>,
        Bid ROW<auction BIGINT, price BIGINT, date_time BIGINT>

transform:
  - name: auctions
    source-table: events
    filter: Auction IS NOT NULL
    projection: >-
      Auction.id AS id, TO_TIMESTAMP_LTZ(Auction.date_time) AS date_time, TO_TIMESTAMP_LTZ(Auction.expires) AS expires,
      Auction.category AS category
  - name: bids
    source-table: events
    filter: Bid IS NOT NULL
    projection: Bid.auction AS auction, Bid.price AS price, TO_TIMESTAMP_LTZ(Bid.date_time) AS date_time

join:
  - name: valid_bids
    left: auctions
    right: bids
    key: id = auction
    on: bids.date_time BETWEEN auctions.date_time AND expires
    projection: id, category, price

window:
  - name: winning_prices
    source-table: valid_bids
    type: global
    group-by: id, category
    aggregate: MAX(price) AS price
  - name: q4
    source-table: winning_prices
    type: global
    group-by: category
    aggregate: AVG(price) AS avg_price

sink:
  type: print

pipeline:
  acknowledge: [unbounded-state]
