pipeline: ../account-takeover.yaml
given:
  - table: logins
    insert:
      - {account: A, address: 192.0.2.1, ok: false, tried_at: "2026-03-01 10:00:00"} # too long before the success
      - {account: B, address: 192.0.2.2, ok: false, tried_at: "2026-03-01 10:03:00"}
      - {account: A, address: 192.0.2.1, ok: false, tried_at: "2026-03-01 10:04:00"}
      - {account: A, address: 192.0.2.1, ok: false, tried_at: "2026-03-01 10:04:10"}
      - {account: B, address: 192.0.2.2, ok: false, tried_at: "2026-03-01 10:04:15"}
      - {account: A, address: 192.0.2.1, ok: false, tried_at: "2026-03-01 10:04:20"}
      - {account: B, address: 192.0.2.2, ok: true, tried_at: "2026-03-01 10:05:00"} # only two failures
      - {account: A, address: 192.0.2.9, ok: true, tried_at: "2026-03-01 10:06:00"}
expect:
  - table: takeovers
    rows:
      - {account: A, failures: 3, address: 192.0.2.9}
