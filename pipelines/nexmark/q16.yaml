# The bids, bidders and auctions of each channel and day, in all and in three ranges of price.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: events
      topic: nexmark
      columns: Bid ROW<auction BIGINT, bidder BIGINT, price BIGINT, channel STRING, date_time BIGINT>

transform:
  - name: bids
    source-table: events
    filter: Bid IS NOT NULL
    projection: >-
      Bid.auction AS auction, Bid.bidder AS bidder, Bid.price AS price, Bid.channel AS channel,
      TO_TIMESTAMP_LTZ(Bid.date_time) AS date_time

window:
  - name: q16
    source-table: bids
    type: global
    group-by: channel, DATE_FORMAT(date_time, 'yyyy-MM-dd') AS day
    aggregate: >-
      MAX(DATE_FORMAT(date_time, 'HH:mm')) AS minute,
      COUNT(*) AS total_bids,
      COUNT(*) FILTER (WHERE price < 10000) AS rank1_bids,
      COUNT(*) FILTER (WHERE price >= 10000 AND price < 1000000) AS rank2_bids,
      COUNT(*) FILTER (WHERE price >= 1000000) AS rank3_bids,
      COUNT(DISTINCT bidder) AS total_bidders,
      COUNT(DISTINCT bidder) FILTER (WHERE price < 10000) AS rank1_bidders,
      COUNT(DISTINCT bidder) FILTER (WHERE price >= 10000 AND price < 1000000) AS rank2_bidders,
      COUNT(DISTINCT bidder) FILTER (WHERE price >= 1000000) AS rank3_bidders,
      COUNT(DISTINCT auction) AS total_auctions,
      COUNT(DISTINCT auction) FILTER (WHERE price < 10000) AS rank1_auctions,
      COUNT(DISTINCT auction) FILTER (WHERE price >= 10000 AND price < 1000000) AS rank2_auctions,
      COUNT(DISTINCT auction) FILTER (WHERE price >= 1000000) AS rank3_auctions

sink:
  type: print
