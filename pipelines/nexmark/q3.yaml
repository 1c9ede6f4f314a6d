# The auctions of category 10 whose sellers live in Oregon, Idaho or California.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: events
      topic: nexmark
      columns: >-
        Auction ROW<id BIGINT, seller BIGINT, category BIGINT>,
        Person ROW<id BIGINT, name STRING, city STRING, state STRING>

transform:
  - name: auctions
    source-table: events
    filter: Auction.category = 10
    projection: Auction.id AS id, Auction.seller AS seller, Auction.category AS category
  - name: persons
    source-table: events
    filter: UPPER(Person.state) IN ('OR', 'ID', 'CA')
    projection: Person.id AS id, Person.name AS name, Person.city AS city, Person.state AS state

join:
  - name: q3
    left: auctions
    right: persons
    key: seller = id
    projection: name, city, state, auctions.id AS id

sink:
  type: print

pipeline:
  acknowledge: [unbounded-state]
