pipeline: ../priced-events.yaml
tables:
  - {name: public.prices, columns: "sku STRING, price DECIMAL(10, 2), valid_from TIMESTAMP_LTZ", primary-keys: sku}
given:
  - table: public.prices
    insert:
      - {sku: A, price: 10, valid_from: "2026-03-01T09:00:00Z"}
  - update: {price: 12, valid_from: "2026-03-01T10:00:00Z"}
    where: {sku: A}
  - table: purchases
    insert:
      - {id: 1, sku: A, quantity: 2, bought_at: "2026-03-01T09:59:00Z"}
      - {id: 2, sku: A, quantity: 2, bought_at: "2026-03-01T10:01:00Z"}
      - {id: 3, sku: B, quantity: 1, bought_at: "2026-03-01T10:02:00Z"}
expect:
  - table: priced_purchases
    rows:
      - {id: 1, amount: 20}
      - {id: 2, amount: 24}
      - {id: 3, amount: null}
