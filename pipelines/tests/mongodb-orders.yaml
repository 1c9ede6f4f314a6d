pipeline: ../mongodb-orders.yaml
tables:
  - name: shop.orders
    columns: >-
      _id STRING, status STRING, placed_at TIMESTAMP_LTZ, customer ROW<name STRING, country STRING>,
      lines ARRAY<ROW<sku STRING, qty INT, price DECIMAL(10, 2)>>
    primary-keys: _id
given:
  - table: shop.orders
    insert:
      - _id: 65f1c0de0000000000000001
        status: new
        customer: {name: Ada, country: IT}
        lines: [{sku: pen, qty: 2, price: 1.50}, {sku: ink, qty: 1, price: 4.00}]
  - update: {status: paid, lines: [{sku: pen, qty: 3, price: 1.50}]} # the ink is taken out
    where: {_id: 65f1c0de0000000000000001}
expect:
  - table: shop.orders
    rows:
      - {_id: 65f1c0de0000000000000001, status: paid}
  - table: shop.order_lines
    rows:
      - {order_id: 65f1c0de0000000000000001, sku: pen, qty: 3, amount: 4.50}
