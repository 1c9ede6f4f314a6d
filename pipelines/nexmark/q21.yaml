# The bids that have a channel id, either by their channel's name or in their URL.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: events
      topic: nexmark
      columns: Bid ROW<auction BIGINT, bidder BIGINT, price BIGINT, channel STRING, url STRING>

transform:
  - name: q21
    source-table: events
    filter: channel_id IS NOT NULL
    projection: >-
      Bid.auction AS auction, Bid.bidder AS bidder, Bid.price AS price, Bid.channel AS channel,
      CASE LOWER(Bid.channel) WHEN 'apple' THEN '0' WHEN 'google' THEN '1' WHEN 'facebook' THEN '2'
      WHEN 'baidu' THEN '3' ELSE REGEXP_EXTRACT(Bid.url, '(&|^)channel_id=([^&]*)', 2) END AS channel_id

sink:
  type: print
