pipeline: ../order-bursts.yaml
given:
  - table: orders
    insert:
      - {id: 1, card: A, placed_at: "2026-03-01 10:07:00"}
      - {id: 2, card: A, placed_at: "2026-03-01 10:08:00"}
      - {id: 2, card: A, placed_at: "2026-03-01 10:08:00"} # sent twice
      - {id: 3, card: A, placed_at: "2026-03-01 10:09:00"}
      - {id: 4, card: A, placed_at: "2026-03-01 10:11:00"}
      - {id: 5, card: A, placed_at: "2026-03-01 10:12:00"}
      - {id: 6, card: A, placed_at: "2026-03-01 10:13:00"} # no tumbling window of ten minutes has six
      - {id: 7, card: A, placed_at: "2026-03-01 10:14:00"} # the same burst
expect:
  - table: bursts
    rows:
      - {id: 6, card: A, orders: 6}
