# The orders that have no payment within fifteen minutes.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: orders
      topic: orders
      columns: id BIGINT, amount DECIMAL(10, 2), placed_at TIMESTAMP(3)
    - name: payments
      topic: payments
      columns: id BIGINT, order_id BIGINT, paid_at TIMESTAMP(3)

watermark:
  - source-table: orders
    column: placed_at
    delay: 5s
    idle-timeout: 1m
  - source-table: payments
    column: paid_at
    delay: 5s
    idle-timeout: 1m

join:
  - name: unpaid_orders
    type: left
    left: orders
    right: payments
    key: id = order_id
    after: 15m
    projection: orders.id AS order_id, amount, placed_at
    filter: payments.id IS NULL

sink:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
