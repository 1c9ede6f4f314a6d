# Three failed logins or more, and then one that succeeds, all within five minutes.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: logins
      topic: logins
      columns: account STRING, address STRING, ok BOOLEAN, tried_at TIMESTAMP(3)

watermark:
  - source-table: logins
    column: tried_at
    delay: 5s
    idle-timeout: 1m
    advance-when-idle: true

pattern:
  - name: takeovers
    source-table: logins
    group-by: account
    match: F{3,} S
    within: 5m
    define: {F: NOT ok, S: ok}
    measures: COUNT(F.ok) AS failures, S.address AS address, S.tried_at AS entered_at

sink:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
