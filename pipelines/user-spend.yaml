# Spend per user per ten minutes, kept current in an upsert topic and in Iceberg. The event time is an epoch number.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: purchases
      topic: purchases
      columns: user_id BIGINT, amount DECIMAL(10, 2), epoch_ms BIGINT

transform:
  - source-table: purchases
    projection: user_id, amount, TO_TIMESTAMP_LTZ(epoch_ms, 3) AS paid_at

watermark:
  - source-table: purchases
    column: paid_at
    delay: 5s
    idle-timeout: 1m

window:
  - name: user_spend
    source-table: purchases
    type: tumble
    size: 10m
    group-by: user_id
    aggregate: SUM(amount) AS spend
    emit: on-change
    allowed-lateness: 1h

sink:
  - type: kafka
    properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
    value.format: json
  - type: iceberg
    catalog.properties.warehouse: ./warehouse/user-spend
