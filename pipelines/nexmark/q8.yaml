# The people who registered and opened an auction in the same ten seconds.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: events
      topic: nexmark
      columns: >-
        Person ROW<id BIGINT, name STRING, date_time BIGINT>,
        Auction ROW<seller BIGINT, date_time BIGINT>

transform:
  - name: persons
    source-table: events
    filter: Person IS NOT NULL
    projection: Person.id AS id, Person.name AS name, TO_TIMESTAMP_LTZ(Person.date_time) AS date_time
  - name: auctions
    source-table: events
    filter: Auction IS NOT NULL
    projection: Auction.seller AS seller, TO_TIMESTAMP_LTZ(Auction.date_time) AS date_time

watermark:
  - source-table: persons, auctions
    column: date_time
    delay: 4s

window:
  - name: new_persons
    source-table: persons
    type: tumble
    size: 10s
    group-by: id, name
  - name: sellers
    source-table: auctions
    type: tumble
    size: 10s
    group-by: seller

join:
  - name: q8
    left: new_persons
    right: sellers
    key: id = seller, window_start
    projection: id, name, new_persons.window_start AS window_start

sink:
  type: print
