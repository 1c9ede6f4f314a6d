-- The same rows and changes as postgres.sql.
CREATE TABLE orders (
    id          bigint PRIMARY KEY,
    customer_id int NOT NULL,
    card        varchar(19) NOT NULL,
    status      varchar(12) NOT NULL,
    country     varchar(2) NOT NULL,
    amount      decimal(10, 2) NOT NULL,
    quantity    smallint NOT NULL,
    gift        boolean NOT NULL,
    note        varchar(200),
    placed_at   datetime(6) NOT NULL
);

CREATE PROCEDURE add_orders(lo bigint, hi bigint)
BEGIN
    INSERT INTO orders
    WITH RECURSIVE ids (i) AS (SELECT lo UNION ALL SELECT i + 1 FROM ids WHERE i < hi)
    SELECT i, i * 7919 % 100003, concat('4000-0000-', lpad(i * 104729 % 50021, 9, '0')),
           elt(1 + i * 31 % 97 % 4, 'new', 'paid', 'shipped', 'delivered'),
           elt(1 + i * 17 % 89 % 5, 'IT', 'VN', 'TH', 'DE', 'US'),
           i * 15485863 % 99991 / 100, 1 + i % 7, i % 11 = 0,
           if(i % 10 > 0, concat('ref ', md5(i)), NULL),
           timestamp '2026-01-01 00:00:00' + INTERVAL i * 10007 MICROSECOND
    FROM ids;
END;

CREATE PROCEDURE fill(n bigint)
BEGIN
    DECLARE lo bigint DEFAULT 1;
    WHILE lo <= n DO
        CALL add_orders(lo, least(lo + 999, n));
        SET lo = lo + 1000;
    END WHILE;
END;

CREATE PROCEDURE churn(n bigint, t bigint)
BEGIN
    DECLARE k bigint DEFAULT 0;
    WHILE k < t DO
        START TRANSACTION;
        CALL add_orders(n + 5 * k + 1, n + 5 * k + 5);
        UPDATE orders SET status = 'refunded', amount = amount + 1
        WHERE id IN (1 + (5 * k) * 7368787 % n, 1 + (5 * k + 1) * 7368787 % n,
                     1 + (5 * k + 2) * 7368787 % n, 1 + (5 * k + 3) * 7368787 % n);
        DELETE FROM orders WHERE id = 1 + (5 * k + 4) * 7368787 % n;
        COMMIT;
        SET k = k + 1;
    END WHILE;
END;

-- Runs t transactions of m updates each, scattered over distinct rows of the n. Needs t * m <= n.
CREATE PROCEDURE amend(n bigint, t bigint, m bigint)
BEGIN
    DECLARE k bigint DEFAULT 0;
    WHILE k < t * m DO
        IF k % m = 0 THEN START TRANSACTION; END IF;
        UPDATE orders SET status = 'refunded', amount = amount + 1 WHERE id = 1 + k * 7368787 % n;
        SET k = k + 1;
        IF k % m = 0 THEN COMMIT; END IF;
    END WHILE;
END;
