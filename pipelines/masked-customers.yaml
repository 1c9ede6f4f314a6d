# The European customers, with their names masked, under another id.
# The filter needs whole old rows: ALTER TABLE customers REPLICA IDENTITY FULL;
source:
  type: postgres
  hostname: ${PGHOST:-localhost}
  port: ${PGPORT:-5432}
  username: cdc
  password: ${PGPASSWORD}
  tables: shop.public.customers

transform:
  - source-table: public.customers
    projection: \*, HMAC_SHA256(name, '${MASK_KEY:-example}') AS name
    filter: country IN ('DE', 'IT')

route:
  - source-table: public.\.*
    sink-table: europe.<>
    replace-symbol: <>

sink:
  type: iceberg
  catalog.properties.warehouse: ./warehouse/masked-customers

pipeline:
  on-error: dead-letter
  dead-letter-table: europe.dead_letters
