# An alert at a user's third failed login within any five minutes, from an Amazon Kinesis data stream.
source:
  type: kinesis
  aws.region: ${AWS_REGION:-eu-west-1}
  tables:
    - name: logins
      stream: logins
      columns: user_id STRING, succeeded BOOLEAN, tried_at TIMESTAMP(3)

transform:
  - name: failures
    source-table: logins
    filter: NOT succeeded

# Each shard has a watermark. Without a timeout, one that gets no records would hold back every alert.
watermark:
  - source-table: logins
    column: tried_at
    delay: 5s
    idle-timeout: 30s
    advance-when-idle: true

window:
  - name: login_alerts
    source-table: failures
    type: trailing
    size: 5m
    group-by: user_id
    aggregate: COUNT(*) AS failures
    having: failures >= 3
    emit: first-match

sink:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables: login_alerts
