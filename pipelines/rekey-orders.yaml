# Writes the orders to a topic that is keyed by card, so that sharded-spend.yaml finds all of a card's in one partition.
# This one can run as shards too.
source:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  tables:
    - name: orders
      topic: orders
      columns: id BIGINT, card STRING NOT NULL, amount DECIMAL(10, 2), placed_at TIMESTAMP(3)

sink:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}
  topic: orders_by_card
  topic.creation.partitions: 6
  value.format: json
  key-column: card
