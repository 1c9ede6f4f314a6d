pipeline: ../card-fraud.yaml
given:
  - table: orders
    insert:
      - {id: 1, card: C-1, amount: 10, placed_at: "2026-03-01 10:01:00"}
      - {id: 2, card: C-1, amount: 10, placed_at: "2026-03-01 10:02:00"}
      - {id: 3, card: C-2, amount: 99, placed_at: "2026-03-01 10:02:30"}
  - partition: 1
    insert:
      - {id: 4, card: C-1, amount: 10, placed_at: "2026-03-01 10:03:00"}
      - {id: 5, card: C-1, amount: 10, placed_at: "2026-03-01 10:04:00"}
  - partition: 2
    insert:
      - {id: 6, card: C-1, amount: 10, placed_at: "2026-03-01 10:05:00"}
      - {id: 7, card: C-1, amount: 10, placed_at: "2026-03-01 10:06:00"} # the sixth
      - {id: 8, card: C-1, amount: 10, placed_at: "2026-03-01 10:07:00"}
  - {partition: 0, insert: {id: 9, card: C-3, amount: 1, placed_at: "2026-03-01 10:10:05"}}
  - {partition: 1, insert: {id: 10, card: C-3, amount: 1, placed_at: "2026-03-01 10:10:05"}}
  # The third partition has not shown 10:10:05 yet, so this is on time.
  - {partition: 0, insert: {id: 11, card: C-2, amount: 1, placed_at: "2026-03-01 10:08:30"}}
  - {partition: 2, insert: {id: 12, card: C-3, amount: 1, placed_at: "2026-03-01 10:10:05"}}
  - {partition: 0, insert: {id: 13, card: C-2, amount: 1, placed_at: "2026-03-01 10:08:40"}}
close-windows: false
expect:
  - table: card_alerts
    changes:
      - insert: {window_start: "2026-03-01 10:00:00", card: C-1, orders: 6, total: 60}
  - table: late_orders
    rows:
      - {id: 13}
