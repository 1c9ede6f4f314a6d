pipeline: ../best-sellers.yaml
given:
  - table: sales
    insert:
      - {product: tea, amount: 5, sold_at: "2026-03-01 10:01:00"}
      - {product: jam, amount: 7, sold_at: "2026-03-01 10:10:00"}
      - {product: oil, amount: 9, sold_at: "2026-03-01 10:20:00"}
      - {product: rye, amount: 2, sold_at: "2026-03-01 10:30:00"}
      - {product: tea, amount: 5, sold_at: "2026-03-01 10:59:00"}
      - {product: rye, amount: 90, sold_at: "2026-03-01 11:01:00"} # its hour has not ended
close-windows: false
expect:
  - table: best_sellers
    rows:
      - {rank: 1, product: tea, revenue: 10}
      - {rank: 2, product: oil, revenue: 9}
      - {rank: 3, product: jam, revenue: 7}
