# A copy of the shop for analysts, in another PostgreSQL database. Names are masked, and can still be counted and joined.
source:
  type: postgres
  hostname: ${PGHOST:-localhost}
  port: ${PGPORT:-5432}
  username: cdc
  password: ${PGPASSWORD}
  tables: shop.public.orders, shop.public.customers

transform:
  - source-table: public.customers
    projection: \*, HMAC_SHA256(name, '${MASK_KEY:-example}') AS name

sink:
  type: postgres
  hostname: ${SINK_HOST:-localhost}
  port: ${SINK_PORT:-5432}
  username: ${SINK_USER:-replica}
  password: ${SINK_PASSWORD:-}
  database: ${SINK_DATABASE:-replica}
