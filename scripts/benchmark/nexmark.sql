-- The queries of pipelines/nexmark in Flink SQL. Each follows a line with its name, and ends at a blank line.
-- nexmark.py declares the views persons, auctions and bids, the table side_input, and the sinks.

-- q0
SELECT auction, bidder, price, date_time, extra FROM bids

-- q1
SELECT auction, bidder, 0.908 * price AS price, date_time, extra FROM bids

-- q2
SELECT auction, price FROM bids WHERE MOD(auction, 123) = 0

-- q3
SELECT p.name, p.city, p.state, a.id
FROM auctions a JOIN persons p ON a.seller = p.id
WHERE a.category = 10 AND UPPER(p.state) IN ('OR', 'ID', 'CA')

-- q4
SELECT category, AVG(price) AS avg_price
FROM (
    SELECT a.category, MAX(b.price) AS price
    FROM auctions a JOIN bids b ON a.id = b.auction AND b.date_time BETWEEN a.date_time AND a.expires
    GROUP BY a.id, a.category)
GROUP BY category

-- q5
WITH counts AS (
    SELECT window_start, window_end, window_time, auction, COUNT(*) AS num
    FROM TABLE(HOP(TABLE bids, DESCRIPTOR(date_time), INTERVAL '2' SECOND, INTERVAL '10' SECOND))
    GROUP BY window_start, window_end, window_time, auction),
highest AS (SELECT window_start, window_end, MAX(num) AS max_num FROM counts GROUP BY window_start, window_end)
SELECT c.auction, c.num
FROM counts c JOIN highest h ON c.window_start = h.window_start AND c.window_end = h.window_end AND c.num = h.max_num

-- q7
WITH highest AS (
    SELECT window_time, MAX(price) AS max_price
    FROM TABLE(TUMBLE(TABLE bids, DESCRIPTOR(date_time), INTERVAL '10' SECOND))
    GROUP BY window_start, window_end, window_time)
SELECT b.auction, b.bidder, b.price, b.date_time, b.extra
FROM bids b JOIN highest h ON b.price = h.max_price
    AND b.date_time BETWEEN h.window_time - INTERVAL '9.999' SECOND AND h.window_time + INTERVAL '0.001' SECOND

-- q8
WITH new_persons AS (
    SELECT window_start, window_end, id, name
    FROM TABLE(TUMBLE(TABLE persons, DESCRIPTOR(date_time), INTERVAL '10' SECOND))
    GROUP BY window_start, window_end, id, name),
sellers AS (
    SELECT window_start, window_end, seller
    FROM TABLE(TUMBLE(TABLE auctions, DESCRIPTOR(date_time), INTERVAL '10' SECOND))
    GROUP BY window_start, window_end, seller)
SELECT p.id, p.name, p.window_start
FROM new_persons p JOIN sellers s ON p.id = s.seller AND p.window_start = s.window_start AND p.window_end = s.window_end

-- q9
SELECT id, item_name, description, initial_bid, reserve, date_time, expires, seller, category, extra,
    auction, bidder, price, bids_date_time, bids_extra
FROM (
    SELECT a.*, b.auction, b.bidder, b.price, b.date_time AS bids_date_time, b.extra AS bids_extra,
        ROW_NUMBER() OVER (PARTITION BY a.id ORDER BY b.price DESC, b.date_time) AS place
    FROM auctions a JOIN bids b ON a.id = b.auction AND b.date_time BETWEEN a.date_time AND a.expires)
WHERE place = 1

-- q10
SELECT auction, bidder, price, date_time, extra,
    DATE_FORMAT(date_time, 'yyyy-MM-dd') AS dt, DATE_FORMAT(date_time, 'HH:mm') AS hm
FROM bids

-- q11
SELECT bidder, COUNT(*) AS bid_count,
    SESSION_START(date_time, INTERVAL '10' SECOND) AS window_start,
    SESSION_END(date_time, INTERVAL '10' SECOND) AS window_end
FROM bids
GROUP BY bidder, SESSION(date_time, INTERVAL '10' SECOND)

-- q12
WITH clocked AS (SELECT bidder, PROCTIME() AS arrival FROM bids)
SELECT bidder, COUNT(*) AS bid_count, window_start, window_end
FROM TABLE(TUMBLE(TABLE clocked, DESCRIPTOR(arrival), INTERVAL '10' SECOND))
GROUP BY bidder, window_start, window_end

-- q13
SELECT b.auction, b.bidder, b.price, b.date_time, s.`value`
FROM (SELECT *, MOD(auction, 10000) AS side_key FROM bids) b
JOIN side_input FOR SYSTEM_TIME AS OF b.date_time AS s ON b.side_key = s.`key`

-- q14
SELECT auction, bidder, 0.908 * price AS price, date_time, extra,
    CASE WHEN HOUR(date_time) BETWEEN 8 AND 18 THEN 'dayTime'
        WHEN HOUR(date_time) <= 6 OR HOUR(date_time) >= 20 THEN 'nightTime'
        ELSE 'otherTime' END AS bid_time_type,
    CHAR_LENGTH(extra) - CHAR_LENGTH(REPLACE(extra, 'c', '')) AS c_counts
FROM bids
WHERE 0.908 * price > 1000000 AND 0.908 * price < 50000000

-- q15
SELECT DATE_FORMAT(date_time, 'yyyy-MM-dd') AS `day`,
    COUNT(*) AS total_bids,
    COUNT(*) FILTER (WHERE price < 10000) AS rank1_bids,
    COUNT(*) FILTER (WHERE price >= 10000 AND price < 1000000) AS rank2_bids,
    COUNT(*) FILTER (WHERE price >= 1000000) AS rank3_bids,
    COUNT(DISTINCT bidder) AS total_bidders,
    COUNT(DISTINCT bidder) FILTER (WHERE price < 10000) AS rank1_bidders,
    COUNT(DISTINCT bidder) FILTER (WHERE price >= 10000 AND price < 1000000) AS rank2_bidders,
    COUNT(DISTINCT bidder) FILTER (WHERE price >= 1000000) AS rank3_bidders,
    COUNT(DISTINCT auction) AS total_auctions,
    COUNT(DISTINCT auction) FILTER (WHERE price < 10000) AS rank1_auctions,
    COUNT(DISTINCT auction) FILTER (WHERE price >= 10000 AND price < 1000000) AS rank2_auctions,
    COUNT(DISTINCT auction) FILTER (WHERE price >= 1000000) AS rank3_auctions
FROM bids
GROUP BY DATE_FORMAT(date_time, 'yyyy-MM-dd')

-- q16
SELECT channel, DATE_FORMAT(date_time, 'yyyy-MM-dd') AS `day`, MAX(DATE_FORMAT(date_time, 'HH:mm')) AS `minute`,
    COUNT(*) AS total_bids,
    COUNT(*) FILTER (WHERE price < 10000) AS rank1_bids,
    COUNT(*) FILTER (WHERE price >= 10000 AND price < 1000000) AS rank2_bids,
    COUNT(*) FILTER (WHERE price >= 1000000) AS rank3_bids,
    COUNT(DISTINCT bidder) AS total_bidders,
    COUNT(DISTINCT bidder) FILTER (WHERE price < 10000) AS rank1_bidders,
    COUNT(DISTINCT bidder) FILTER (WHERE price >= 10000 AND price < 1000000) AS rank2_bidders,
    COUNT(DISTINCT bidder) FILTER (WHERE price >= 1000000) AS rank3_bidders,
    COUNT(DISTINCT auction) AS total_auctions,
    COUNT(DISTINCT auction) FILTER (WHERE price < 10000) AS rank1_auctions,
    COUNT(DISTINCT auction) FILTER (WHERE price >= 10000 AND price < 1000000) AS rank2_auctions,
    COUNT(DISTINCT auction) FILTER (WHERE price >= 1000000) AS rank3_auctions
FROM bids
GROUP BY channel, DATE_FORMAT(date_time, 'yyyy-MM-dd')

-- q17
SELECT auction, DATE_FORMAT(date_time, 'yyyy-MM-dd') AS `day`,
    COUNT(*) AS total_bids,
    COUNT(*) FILTER (WHERE price < 10000) AS rank1_bids,
    COUNT(*) FILTER (WHERE price >= 10000 AND price < 1000000) AS rank2_bids,
    COUNT(*) FILTER (WHERE price >= 1000000) AS rank3_bids,
    MIN(price) AS min_price, MAX(price) AS max_price, AVG(price) AS avg_price, SUM(price) AS sum_price
FROM bids
GROUP BY auction, DATE_FORMAT(date_time, 'yyyy-MM-dd')

-- q18
SELECT auction, bidder, price, channel, url, date_time, extra
FROM (SELECT *, ROW_NUMBER() OVER (PARTITION BY bidder, auction ORDER BY date_time DESC) AS place FROM bids)
WHERE place = 1

-- q19
SELECT *
FROM (SELECT *, ROW_NUMBER() OVER (PARTITION BY auction ORDER BY price DESC) AS place FROM bids)
WHERE place <= 10

-- q20
SELECT b.*, a.item_name, a.description, a.initial_bid, a.reserve, a.date_time AS auctions_date_time, a.expires,
    a.seller, a.category, a.extra AS auctions_extra
FROM bids b JOIN auctions a ON b.auction = a.id
WHERE a.category = 10

-- q21
SELECT *
FROM (
    SELECT auction, bidder, price, channel,
        CASE LOWER(channel) WHEN 'apple' THEN '0' WHEN 'google' THEN '1' WHEN 'facebook' THEN '2' WHEN 'baidu' THEN '3'
            ELSE REGEXP_EXTRACT(url, '(&|^)channel_id=([^&]*)', 2) END AS channel_id
    FROM bids)
WHERE channel_id IS NOT NULL

-- q22
SELECT auction, bidder, price, channel,
    SPLIT_INDEX(url, '/', 3) AS dir1, SPLIT_INDEX(url, '/', 4) AS dir2, SPLIT_INDEX(url, '/', 5) AS dir3
FROM bids
