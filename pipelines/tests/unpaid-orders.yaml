pipeline: ../unpaid-orders.yaml
given:
  - table: orders
    insert:
      - {id: 1, amount: 10, placed_at: "2026-03-01 10:00:00"}
      - {id: 2, amount: 20, placed_at: "2026-03-01 10:00:00"}
      - {id: 3, amount: 30, placed_at: "2026-03-01 10:01:00"}
      - {id: 4, amount: 40, placed_at: "2026-03-01 10:20:00"} # still has time
  - table: payments
    insert:
      - {id: 11, order_id: 1, paid_at: "2026-03-01 10:15:00"} # just in time
      - {id: 12, order_id: 2, paid_at: "2026-03-01 10:15:01"}
      - {id: 13, order_id: 9, paid_at: "2026-03-01 10:20:00"}
close-windows: false
expect:
  - table: unpaid_orders
    rows:
      - {order_id: 2, amount: 20}
      - {order_id: 3, amount: 30}
