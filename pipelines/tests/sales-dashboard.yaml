pipeline: ../sales-dashboard.yaml
given:
  - table: orders
    insert:
      - {id: 1, country: it, amount: 10.50, placed_at: "2026-03-01 10:00:10"}
      - {id: 2, country: IT, amount: 4.50, placed_at: "2026-03-01 10:00:50"}
      - {id: 3, country: DE, amount: 20, placed_at: "2026-03-01 10:01:20"}
      - {id: 4, country: DE, amount: 1, placed_at: "2026-03-01 10:06:05"}
close-windows: false
expect:
  - table: orders_per_minute
    rows:
      - {window_start: "2026-03-01 10:00:00", country: IT, orders: 2}
      - {window_start: "2026-03-01 10:01:00", country: DE, orders: 1}
  - table: recent_revenue
    rows:
      - {window_end: "2026-03-01 10:01:00", revenue: 15}
      - {window_end: "2026-03-01 10:02:00", revenue: 35}
      - {window_end: "2026-03-01 10:03:00", revenue: 35}
      - {window_end: "2026-03-01 10:04:00", revenue: 35}
      - {window_end: "2026-03-01 10:05:00", revenue: 35}
      - {window_end: "2026-03-01 10:06:00", revenue: 20}
