# Orders per minute and country, and the revenue of the last five minutes, every minute.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: orders
      topic: orders
      columns: id BIGINT, country STRING, amount DECIMAL(10, 2), placed_at TIMESTAMP(3)

watermark:
  - source-table: orders
    column: placed_at
    delay: 5s
    idle-timeout: 1m

window:
  - name: orders_per_minute
    source-table: orders
    type: tumble
    size: 1m
    group-by: UPPER(country) AS country
    aggregate: COUNT(*) AS orders
  - name: recent_revenue
    source-table: orders
    type: hop
    size: 5m
    slide: 1m
    aggregate: SUM(amount) AS revenue

sink:
  type: print
