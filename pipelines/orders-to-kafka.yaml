# The same tables to two sinks, exactly once to each: every change of orders to Kafka, and all current rows to Iceberg.
source:
  type: postgres
  hostname: ${PGHOST:-localhost}
  port: ${PGPORT:-5432}
  username: cdc
  password: ${PGPASSWORD}
  tables: shop.public.orders, shop.public.customers

sink:
  - type: kafka
    properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
    tables: public.orders
  - type: iceberg
    catalog.properties.warehouse: ./warehouse/orders-to-kafka
