# The shop's orders and customers in Apache Paimon, with a partition for each month's orders.
# Paimon's compaction job must run beside it: see docs/reference/paimon.md.
# A delete must tell its order's month: ALTER TABLE orders REPLICA IDENTITY FULL;
source:
  type: postgres
  hostname: ${PGHOST:-localhost}
  port: ${PGPORT:-5432}
  username: cdc
  password: ${PGPASSWORD}
  tables: shop.public.orders, shop.public.customers

transform:
  - source-table: public.orders
    projection: \*, DATE_FORMAT(placed_at, 'yyyy-MM') AS placed_in
    primary-keys: id, placed_in
    partition-keys: placed_in

sink:
  type: paimon
  catalog.properties.warehouse: ${PAIMON_WAREHOUSE:-./warehouse}
  table.properties.bucket: 2
