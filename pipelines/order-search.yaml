# A search index of orders, in OpenSearch or Elasticsearch. Each document has an order with its customer and its lines.
# The lines need whole old rows: ALTER TABLE order_lines REPLICA IDENTITY FULL;
source:
  type: postgres
  hostname: ${PGHOST:-localhost}
  port: ${PGPORT:-5432}
  username: cdc
  password: ${PGPASSWORD}
  tables: shop.public.orders, shop.public.customers, shop.public.order_lines

window:
  - name: lines
    source-table: public.order_lines
    type: global
    group-by: order_id
    aggregate: ARRAY_AGG(ROW(sku, quantity)) AS items

join:
  - name: with_customer
    type: left
    left: public.orders
    right: public.customers
    key: customer_id = id
    projection: orders.id, status, amount, ROW(name, country) AS customer
  - name: order_documents
    type: left
    left: with_customer
    right: lines
    key: id = order_id
    projection: id, status, amount, customer, items

sink:
  type: elasticsearch
  hosts: ${SEARCH_HOSTS:-http://localhost:9200}
