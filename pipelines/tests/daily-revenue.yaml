# The columns come from daily-revenue.schema.json, which `pipeline schema` wrote.
pipeline: ../daily-revenue.yaml
given:
  - table: public.orders
    insert:
      - {id: 1, customer_id: 1, status: paid, amount: 10, placed_at: "2026-03-28 22:30:00Z"}
      - {id: 2, customer_id: 1, status: paid, amount: 20, placed_at: "2026-03-28 23:30:00Z"}
      - {id: 3, customer_id: 2, status: paid, amount: 40, placed_at: "2026-03-29 21:30:00Z"}
      - {id: 4, customer_id: 2, status: paid, amount: 80, placed_at: "2026-04-20 12:00:00Z"}
  - update: {status: refunded}
    where: {id: 2}
  - delete: {id: 4}
expect:
  - table: daily_revenue
    rows:
      - {window_start: "2026-03-28 00:00:00+01", window_end: "2026-03-29 00:00:00+01", orders: 1, revenue: 10}
      # The day on which clocks go forward has 23 hours.
      - {window_start: "2026-03-29 00:00:00+01", window_end: "2026-03-30 00:00:00+02", orders: 2, revenue: 40}
