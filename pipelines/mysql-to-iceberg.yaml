# A MySQL table, kept equal in a local Iceberg warehouse. A column that is dropped there stays here.
source:
  type: mysql
  hostname: ${MYSQL_HOST:-localhost}
  port: ${MYSQL_TCP_PORT:-3306}
  username: cdc
  password: ${MYSQL_PWD}
  tables: shop.orders

sink:
  type: iceberg
  catalog.properties.warehouse: ./warehouse/mysql-to-iceberg
  exclude.schema.changes: [drop.column]
