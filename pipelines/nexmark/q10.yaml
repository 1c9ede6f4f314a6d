# Every bid, in files that are partitioned by day and minute.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: events
      topic: nexmark
      columns: Bid ROW<auction BIGINT, bidder BIGINT, price BIGINT, date_time BIGINT, extra STRING>

transform:
  - name: q10
    source-table: events
    filter: Bid IS NOT NULL
    projection: >-
      Bid.auction AS auction, Bid.bidder AS bidder, Bid.price AS price,
      TO_TIMESTAMP_LTZ(Bid.date_time) AS date_time, Bid.extra AS extra,
      DATE_FORMAT(TO_TIMESTAMP_LTZ(Bid.date_time), 'yyyy-MM-dd') AS dt,
      DATE_FORMAT(TO_TIMESTAMP_LTZ(Bid.date_time), 'HH:mm') AS hm
    partition-keys: dt, hm

sink:
  type: iceberg
  catalog.properties.warehouse: ./warehouse
