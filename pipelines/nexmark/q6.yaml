# The average of each seller's last eleven winning bids.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: events
      topic: nexmark
      columns: >-
        Auction ROW<id BIGINT, date_time BIGINT, expires BIGINT, seller BIGINT>,
        Bid ROW<auction BIGINT, price BIGINT, date_time BIGINT>

transform:
  - name: auctions
    source-table: events
    filter: Auction IS NOT NULL
    projection: >-
      Auction.id AS id, TO_TIMESTAMP_LTZ(Auction.date_time) AS date_time, TO_TIMESTAMP_LTZ(Auction.expires) AS expires,
      Auction.seller AS seller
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
    projection: id, seller, price, bids.date_time AS date_time

top:
  - name: winning_bids
    source-table: valid_bids
    group-by: id
    order-by: price DESC, date_time
    limit: 1
    projection: id, seller, price, date_time
    primary-keys: id
  - name: latest_wins
    source-table: winning_bids
    group-by: seller
    order-by: date_time DESC, id DESC
    limit: 11

window:
  - name: q6
    source-table: latest_wins
    type: global
    group-by: seller
    aggregate: AVG(price) AS avg_price

sink:
  type: print

pipeline:
  acknowledge: [unbounded-state]
