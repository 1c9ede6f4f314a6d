# Each purchase on a Kafka topic, with the price that a PostgreSQL table had at the time of that purchase.
source:
  - name: web
    type: kafka
    properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
    tables:
      - name: purchases
        topic: purchases
        columns: id BIGINT, sku STRING, quantity INT, bought_at TIMESTAMP_LTZ
  - name: shop
    type: postgres
    hostname: ${PGHOST:-localhost}
    port: ${PGPORT:-5432}
    username: cdc
    password: ${PGPASSWORD}
    tables: shop.public.prices

watermark:
  - source-table: purchases
    column: bought_at
    delay: 5s
  # Prices seldom change, and a purchase must not wait for the next change.
  - source-table: public.prices
    column: valid_from
    idle-timeout: 5s

join:
  - name: priced_purchases
    type: left
    left: purchases
    right: public.prices
    key: sku
    as-of: event
    projection: id, purchases.sku, quantity, quantity * price AS amount, bought_at

sink:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  value.format: json
