# Spend per card and hour, from the topic that rekey-orders.yaml writes. Run it with `--shard 0/3`, `1/3` and `2/3`.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: orders
      topic: orders_by_card
      columns: card STRING, amount DECIMAL(10, 2), placed_at TIMESTAMP(3)
      key.fields: card

watermark:
  - source-table: orders
    column: placed_at
    # Re-keying mixes the first topic's partitions, so this covers how far those are apart.
    delay: 10m

window:
  - name: card_spend
    source-table: orders
    type: tumble
    size: 1h
    group-by: card
    aggregate: COUNT(*) AS orders, SUM(amount) AS spend
    late-table: late_card_orders

sink:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
