-- The shop that the MySQL examples read. Run it as root, on a server with GTIDs and binlog_row_metadata = FULL.
CREATE DATABASE shop;
CREATE USER cdc IDENTIFIED BY 'cdc';
GRANT SELECT ON shop.* TO cdc;
GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO cdc;

CREATE TABLE shop.orders (
    id        bigint AUTO_INCREMENT PRIMARY KEY,
    status    enum('new', 'paid', 'shipped', 'refunded') NOT NULL DEFAULT 'new',
    amount    decimal(10, 2) NOT NULL,
    placed_at timestamp(3) NOT NULL DEFAULT CURRENT_TIMESTAMP(3)
);

INSERT INTO shop.orders (amount)
WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 1000)
SELECT 5 + n % 97 FROM numbers;
