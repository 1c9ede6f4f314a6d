# Keeps nothing on a local disk, so `pipeline export --to kubernetes` takes it. S3's keys come from the pod's role.
source:
  type: postgres
  hostname: postgres
  username: cdc
  password: ${PGPASSWORD}
  tables: shop.public.\.*

sink:
  type: kafka
  properties.bootstrap.servers: kafka:9092

pipeline:
  state.dir: s3://lake/state/deployed-orders
