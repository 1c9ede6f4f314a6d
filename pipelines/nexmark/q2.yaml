# The bids on one auction in 123.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: events
      topic: nexmark
      columns: Bid ROW<auction BIGINT, price BIGINT>

transform:
  - name: q2
    source-table: events
    filter: MOD(Bid.auction, 123) = 0
    projection: Bid.auction AS auction, Bid.price AS price

sink:
  type: print
