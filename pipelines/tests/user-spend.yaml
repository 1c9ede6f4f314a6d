pipeline: ../user-spend.yaml
given:
  - table: purchases
    insert:
      - {user_id: 7, amount: 5, epoch_ms: 1772359260000} # 10:01
      - {user_id: 7, amount: 8, epoch_ms: 1772360100000} # 10:15
      - {user_id: 7, amount: 2.50, epoch_ms: 1772359500000} # 10:05, within the allowed lateness
expect:
  - table: user_spend
    changes:
      - insert: {window_start: "2026-03-01 10:00:00Z", user_id: 7, spend: 5}
      - insert: {window_start: "2026-03-01 10:10:00Z", user_id: 7, spend: 8}
      - update: {window_start: "2026-03-01 10:00:00Z", user_id: 7, spend: 7.50}
