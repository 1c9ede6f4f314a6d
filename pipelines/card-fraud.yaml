# An alert at a card's sixth order within a ten-minute window: once, and without waiting for the window's end.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: orders
      topic: orders
      columns: id BIGINT, card STRING, amount DECIMAL(10, 2), placed_at TIMESTAMP(3)

watermark:
  - source-table: orders
    column: placed_at
    delay: 5s
    idle-timeout: 1m
    max-ahead: 1d

window:
  - name: card_alerts
    source-table: orders
    type: tumble
    size: 10m
    group-by: card
    aggregate: COUNT(*) AS orders, SUM(amount) AS total
    having: orders > 5
    emit: first-match
    late-table: late_orders

sink:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
