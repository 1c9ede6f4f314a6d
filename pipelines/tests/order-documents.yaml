pipeline: ../order-documents.yaml
tables:
  - {name: public.customers, columns: "id INT, name STRING, country STRING", primary-keys: id}
  - {name: public.orders, columns: "id BIGINT, customer_id INT, status STRING, amount DECIMAL(10, 2)", primary-keys: id}
  - {name: public.order_lines, columns: "order_id BIGINT, sku STRING, quantity INT", primary-keys: "order_id, sku"}
given:
  - table: public.orders
    insert:
      - {id: 1, customer_id: 7, status: new, amount: 30}
  - table: public.order_lines
    insert:
      - {order_id: 1, sku: A, quantity: 2}
      - {order_id: 1, sku: B, quantity: 1}
      - {order_id: 1, sku: C, quantity: 5}
  - delete: {order_id: 1, sku: B}
  - table: public.customers
    insert:
      - {id: 7, name: Customer 7, country: IT}
  - update: {country: DE}
    where: {id: 7}
expect:
  - table: order_documents
    rows:
      - id: 1
        status: new
        customer: {name: Customer 7, country: DE}
        items: [{sku: A, quantity: 2}, {sku: C, quantity: 5}]
