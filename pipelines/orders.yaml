# A shop's tables in PostgreSQL, kept equal in a local Iceberg warehouse. `make demo` runs it.
source:
  type: postgres
  hostname: ${PGHOST:-localhost}
  port: ${PGPORT:-5432}
  username: cdc
  password: ${PGPASSWORD}
  tables: shop.public.orders, shop.public.customers

sink:
  type: iceberg
  catalog.properties.warehouse: ./warehouse

pipeline:
  checkpoint.interval: 2s
