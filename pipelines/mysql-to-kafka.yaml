# Every table of a MySQL database to a topic of its own, including tables that are created later.
source:
  type: mysql
  hostname: ${MYSQL_HOST:-localhost}
  port: ${MYSQL_TCP_PORT:-3306}
  username: cdc
  password: ${MYSQL_PWD}
  tables: shop.\.*

sink:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
