# Revenue per day in Rome, which follows refunds however late they come.
# It needs whole old rows: ALTER TABLE orders REPLICA IDENTITY FULL;
source:
  type: postgres
  hostname: ${PGHOST:-localhost}
  port: ${PGPORT:-5432}
  username: cdc
  password: ${PGPASSWORD}
  tables: shop.public.orders

watermark:
  - source-table: public.orders
    column: placed_at

window:
  - name: daily_revenue
    source-table: public.orders
    type: tumble
    size: 1d
    time-zone: Europe/Rome
    aggregate:
      - COUNT(*) AS orders
      - SUM(amount) FILTER (WHERE status <> 'refunded') AS revenue
    emit: on-change
    allowed-lateness: forever

sink:
  - type: kafka
    properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
    value.format: json
  - type: iceberg
    catalog.properties.warehouse: ./warehouse/daily-revenue
