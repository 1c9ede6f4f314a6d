pipeline: ../kinesis-alerts.yaml
given:
  - table: logins
    insert:
      - {user_id: ann, succeeded: false, tried_at: "2026-03-01 10:03:00"}
      - {user_id: bob, succeeded: false, tried_at: "2026-03-01 10:03:30"}
      - {user_id: ann, succeeded: false, tried_at: "2026-03-01 10:04:00"}
      - {user_id: bob, succeeded: false, tried_at: "2026-03-01 10:04:30"}
      - {user_id: bob, succeeded: true, tried_at: "2026-03-01 10:05:00"}
      - {user_id: ann, succeeded: false, tried_at: "2026-03-01 10:06:00"} # the third
      - {user_id: ann, succeeded: false, tried_at: "2026-03-01 10:07:00"} # the same burst
expect:
  - table: login_alerts
    rows:
      - {user_id: ann, tried_at: "2026-03-01 10:06:00", failures: 3}
