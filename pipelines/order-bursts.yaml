# More than five orders of one card in any ten minutes, with one alert for each burst.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: orders
      topic: orders
      columns: id BIGINT, card STRING, placed_at TIMESTAMP(3)

watermark:
  - source-table: orders
    column: placed_at
    delay: 5s
    idle-timeout: 1m
    advance-when-idle: true

# The producer may send an order twice.
deduplicate:
  - name: once
    source-table: orders
    key: id
    ttl: 1h

window:
  - name: bursts
    source-table: once
    type: trailing
    size: 10m
    group-by: card
    aggregate: COUNT(*) AS orders
    having: orders > 5
    emit: first-match

sink:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
