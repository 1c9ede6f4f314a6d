-- The small shop of the first tutorial. `make sandbox` loads it into a database named shop.
CREATE ROLE cdc LOGIN PASSWORD 'cdc';

CREATE TABLE customers (
    id    integer PRIMARY KEY,
    name  text NOT NULL,
    email text NOT NULL
);

CREATE TABLE orders (
    id          integer PRIMARY KEY,
    customer_id integer NOT NULL REFERENCES customers,
    status      text NOT NULL,
    amount      numeric(10, 2) NOT NULL
);

INSERT INTO customers VALUES (1, 'Corner Bakery', 'bakery@example.com'), (2, 'Harbour Cafe', 'cafe@example.com');
INSERT INTO orders VALUES (1, 1, 'paid', 19.90), (2, 1, 'new', 5.00), (3, 2, 'new', 42.50);
ANALYZE;
