pipeline: ../reporting-replica.yaml
tables:
  - name: public.customers
    columns: id INT, name STRING, country STRING
    primary-keys: id
  - name: public.orders
    columns: id INT, customer_id INT
    primary-keys: id
given:
  - table: public.customers
    insert:
      - {id: 1, name: Ada, country: IT}
  - table: public.orders
    insert:
      - {id: 7, customer_id: 1}
expect:
  - table: public.customers
    rows:
      - {id: 1, country: IT, name: 19f90d7dd40db5b2d1529922df795cc8a0fd6f1d95a2ce83364ac1bfa2b3b099}
  - table: public.orders
    rows:
      - {id: 7, customer_id: 1}
