# An outbox table: each row that the application inserts becomes one event, on the topic that the row names.
source:
  type: postgres
  hostname: ${PGHOST:-localhost}
  port: ${PGPORT:-5432}
  username: cdc
  password: ${PGPASSWORD}
  tables: shop.public.outbox

transform:
  - source-table: public.outbox
    projection: id, type, aggregate_id, payload, 'events.' || aggregate_type AS topic

sink:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  topic-column: topic
  key-column: aggregate_id
  value-column: payload
  header-columns: id, type
