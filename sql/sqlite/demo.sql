-- name: shop
CREATE TABLE product (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, price NUMERIC(10,2), stock INTEGER);
CREATE TABLE sale (receipt TEXT NOT NULL PRIMARY KEY, product_id INTEGER NOT NULL REFERENCES product, quantity INTEGER);
INSERT INTO product VALUES (1, 'Tea', 3.50, 10), (2, 'Coffee', 4.25, 20);

-- name: shop1
INSERT INTO sale VALUES ('A-1', 1, 3);
UPDATE product SET stock = stock - 3, price = 3.75 WHERE id = 1;

-- name: shop2
INSERT INTO sale VALUES ('B-1', 1, 4);
UPDATE product SET stock = stock - 4, price = 3.95, name = 'Green tea' WHERE id = 1;

-- name: result
SELECT name, price, stock, (SELECT COUNT(*) FROM sale WHERE product_id = product.id) FROM product ORDER BY id;
