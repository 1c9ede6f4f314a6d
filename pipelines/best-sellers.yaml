# The three products with the most revenue in each hour.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: sales
      topic: sales
      columns: product STRING, amount DECIMAL(10, 2), sold_at TIMESTAMP(3)

watermark:
  - source-table: sales
    column: sold_at
    delay: 5s
    idle-timeout: 1m

window:
  - name: per_product
    source-table: sales
    type: tumble
    size: 1h
    group-by: product
    aggregate: SUM(amount) AS revenue

top:
  - name: best_sellers
    source-table: per_product
    group-by: window_start
    order-by: revenue DESC, product
    limit: 3

sink:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
