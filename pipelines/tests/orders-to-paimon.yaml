pipeline: ../orders-to-paimon.yaml
tables:
  - name: public.orders
    columns: id BIGINT, placed_at TIMESTAMP_LTZ
    primary-keys: id
  - name: public.customers
    columns: id INT, name STRING
    primary-keys: id
given:
  - table: public.orders
    insert:
      - {id: 1, placed_at: "2031-05-31 23:59:59Z"}
      - {id: 2, placed_at: "2031-06-01 00:00:00Z"}
  - table: public.customers
    insert:
      - {id: 7, name: Ada}
expect:
  - table: public.orders
    rows:
      - {id: 1, placed_at: "2031-05-31 23:59:59Z", placed_in: 2031-05}
      - {id: 2, placed_at: "2031-06-01 00:00:00Z", placed_in: 2031-06}
  - table: public.customers
    rows:
      - {id: 7, name: Ada}
