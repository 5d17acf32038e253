SELECT 1;

SELECT * FROM customers LIMIT 10;

select count(*) from orders where status = 'open'

SELECT DISTINCT country FROM customers ORDER BY 1;

SELECT c.name, sum(o.total) AS revenue FROM customers c JOIN orders o ON o.customer_id = c.id GROUP BY c.name HAVING sum(o.total) > 100 ORDER BY revenue DESC NULLS LAST;

SELECT c.* FROM customers c LEFT JOIN orders o ON (o.customer_id = c.id) WHERE o.id IS NULL;

-- Revenue by month
SELECT date_trunc('month', created_at) AS month, round(avg(total)::numeric, 2) FROM orders GROUP BY 1;

SELECT * FROM orders WHERE created_at >= now() - interval '7 days' /* last week */;

SELECT extract(year FROM created_at), count(DISTINCT customer_id) FROM orders GROUP BY 1;

SELECT name FROM customers WHERE name ILIKE '%o''brien%' OR email ~ '^\w+@example\.com$';

SELECT id, row_number() OVER (PARTITION BY customer_id ORDER BY created_at DESC) FROM orders;

SELECT sum(total) OVER (ORDER BY id ROWS BETWEEN 6 PRECEDING AND CURRENT ROW) FROM orders;

WITH totals AS (SELECT customer_id, sum(total) AS amount FROM orders GROUP BY 1) SELECT * FROM totals WHERE amount > (SELECT avg(amount) FROM totals);

WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 5) SELECT * FROM numbers;

SELECT id FROM customers EXCEPT SELECT customer_id FROM orders;

(SELECT id FROM orders LIMIT 1) UNION (SELECT id FROM customers LIMIT 1);

SELECT * FROM customers c WHERE NOT EXISTS (SELECT 1 FROM orders WHERE customer_id = c.id);

SELECT CASE WHEN total > 100 THEN 'large' ELSE 'small' END, coalesce(status, 'none') FROM orders;

SELECT count(*) FILTER (WHERE status IN ('open', 'paid')) FROM orders;

SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY total) FROM orders;

SELECT string_agg(name, ', ' ORDER BY name) FROM customers;

SELECT DISTINCT ON (customer_id) * FROM orders ORDER BY customer_id, created_at DESC;

SELECT details->>'coupon', details->'items'->0 FROM orders WHERE details @> '{"gift": true}';

SELECT details #>> '{address,city}' FROM orders;

SELECT e.key, e.value FROM orders o, jsonb_each(o.details) e;

SELECT * FROM orders WHERE id = ANY(ARRAY[1, 2, 3]);

SELECT d.day, count(o.id) FROM generate_series(1, 7) AS d(day) LEFT JOIN orders o ON o.id = d.day GROUP BY d.day;

SELECT c.name, latest.total FROM customers c, LATERAL (SELECT total FROM orders WHERE customer_id = c.id LIMIT 1) latest;

SELECT CAST(total AS numeric(10, 2)), substring(status FROM 1 FOR 3), to_char(created_at, 'YYYY-MM') FROM orders;

SELECT "name" AS "Customer name" FROM public."customers" OFFSET 5 FETCH FIRST 5 ROWS ONLY;

SELECT country, count(*) FROM customers GROUP BY ROLLUP (country);

SELECT * FROM (VALUES (1, 'a'), (2, 'b')) AS pairs (id, label);

SELECT column_name, data_type FROM information_schema.columns WHERE table_name = 'orders';

SELECT relname, pg_size_pretty(pg_total_relation_size(oid)) FROM pg_catalog.pg_class WHERE relkind = 'r';

SELECT * FROM orders WHERE status = 'delete; drop table orders' AND created_at::date = current_date;

SELECT created_at AT TIME ZONE 'Europe/Berlin' FROM orders;

SELECT version();

EXPLAIN SELECT * FROM orders;

EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT * FROM orders WHERE id = 1;

SHOW search_path;

-- MySQL
SELECT `name`, ifnull(`country`, '') FROM `customers` LIMIT 5, 10;

-- MySQL
SELECT date_format(created_at, '%Y-%m'), group_concat(id SEPARATOR ',') FROM orders WHERE created_at > date_sub(now(), INTERVAL 30 DAY) GROUP BY 1;

-- MySQL
SHOW TABLES;

-- MySQL
DESCRIBE orders;

-- SQLite
SELECT strftime('%Y', created_at), json_extract(details, '$.coupon') FROM orders;

-- SQLite
SELECT name FROM sqlite_master WHERE type = 'table';

-- SQLite
PRAGMA table_info(orders);
