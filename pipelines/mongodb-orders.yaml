# A MongoDB shop in Iceberg. Orders get typed columns, and a table of their lines. Customers arrive as whole documents.
source:
  type: mongodb
  uri: ${MONGODB_URI:-mongodb://localhost:27017}
  username: cdc
  password: ${MONGODB_PASSWORD}
  tables:
    - name: shop.orders
      columns: >-
        _id STRING,
        status STRING,
        placed_at TIMESTAMP_LTZ,
        customer ROW<name STRING, country STRING>,
        lines ARRAY<ROW<sku STRING, qty INT, price DECIMAL(10, 2)>>
    - shop.customers

transform:
  - name: shop.order_lines
    source-table: shop.orders
    unnest: lines AS line
    projection: _id AS order_id, line.sku AS sku, line.qty AS qty, line.qty * line.price AS amount
    primary-keys: order_id, sku

sink:
  type: iceberg
  catalog.properties.warehouse: ./warehouse
  # By default a sink would leave out the orders, since a named transform reads them.
  tables: shop.\.*
