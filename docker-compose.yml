# The servers that the files in pipelines/ expect, for people who have Docker. Nothing else in the project needs it.
#
#   docker compose up -d
#   PGPASSWORD=cdc pipeline run pipelines/orders-to-kafka.yaml
services:
  postgres:
    image: postgres:17
    command: [postgres, -c, wal_level=logical]
    environment:
      POSTGRES_DB: shop
      POSTGRES_PASSWORD: postgres
    volumes:
      - ./pipelines/shop.sql:/docker-entrypoint-initdb.d/shop.sql:ro
    ports:
      - 127.0.0.1:5432:5432

  mysql:
    image: mysql:8.4
    command: [--binlog-row-metadata=FULL, --gtid-mode=ON, --enforce-gtid-consistency=ON]
    environment:
      MYSQL_ROOT_PASSWORD: root
    volumes:
      - ./pipelines/mysql-shop.sql:/docker-entrypoint-initdb.d/shop.sql:ro
    ports:
      - 127.0.0.1:3306:3306

  # The image's defaults are one broker that advertises localhost:9092.
  kafka:
    image: apache/kafka:4.1.0
    ports:
      - 127.0.0.1:9092:9092
