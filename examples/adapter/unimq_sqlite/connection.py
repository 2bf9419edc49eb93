"""The port, on SQLite."""

import json
import os
import threading
from contextlib import suppress

import unimq
from unimq.port import Connection, Delivery, Depth, Missing
from unimq.record import Record, now_ms
from unimq_sqlite import database

POLL = 0.05
READY = "FROM messages WHERE queue = ? AND reader IS NULL AND due <= ?"


def queue_name(address):
    return f"{address.path}:dead" if address.dead else address.path


def existing(db, address):
    if not db.execute("SELECT 1 FROM queues WHERE name = ?", [address.path]).fetchone():
        raise Missing(f"{address.source} does not exist")
    return queue_name(address)


def encode(record):
    fields = {name: getattr(record, name) for name in Record.__slots__ if name not in ("body", "unreadable")}
    return record.due, json.dumps(fields), record.body


def decode(fields, body):
    return Record(body=body, **json.loads(fields))


class SqliteConnection(Connection):
    def __init__(self, endpoint, deadline):
        super().__init__(endpoint, deadline)
        self._bell = threading.Event()
        self._reader = self._queue = None
        self._ordered = False

    def _transaction(self):
        return database.transaction(f"/{self.endpoint.path}", self.deadline.left)

    def open(self):
        self.ping()

    def ping(self):
        with self._transaction():
            pass

    def declare(self, address):
        if address.kind == "topic":
            return
        topic = address.name if address.kind == "group" else None
        with self._transaction() as db:
            row = [address.path, topic, address.ordered]
            db.execute("INSERT OR IGNORE INTO queues VALUES (?, ?, ?, NULL)", row)
            [ordered] = db.execute("SELECT ordered FROM queues WHERE name = ?", [address.path]).fetchone()
        if ordered != address.ordered:
            raise unimq.ConfigError(f"{address} exists with ordered={bool(ordered)}. Use that, or delete it")

    def delete(self, address):
        if address.kind == "topic":
            return
        names = [queue_name(address), queue_name(address.dead_letters)]
        with self._transaction() as db:
            db.execute("DELETE FROM queues WHERE name IN (?, ?)", names)
            db.execute("DELETE FROM readers WHERE queue IN (?, ?)", names)
            db.execute("DELETE FROM messages WHERE queue IN (?, ?)", names)

    def send(self, address, records):
        rows = [encode(record) for record in records]
        with self._transaction() as db:
            if address.kind == "topic":
                queues = db.execute("SELECT name FROM queues WHERE topic = ?", [address.name]).fetchall()
            else:
                queues = [(existing(db, address),)]
            copies = (queue + row for queue in queues for row in rows)
            db.executemany("INSERT INTO messages (queue, due, fields, body) VALUES (?, ?, ?, ?)", copies)
        return {}

    def count(self, address, wanted):
        with self._transaction() as db:
            database.drop_dead_readers(db)
            [count] = db.execute(f"SELECT count(*) {READY}", [existing(db, address), now_ms()]).fetchone()
        return Depth(count, "at most" if wanted else "exactly")

    def browse(self, address, limit):
        with self._transaction() as db:
            query = f"SELECT fields, body {READY} ORDER BY id LIMIT ?"
            return [decode(*row) for row in db.execute(query, [existing(db, address), now_ms(), limit])]

    def tally(self, address, token):
        with self._transaction() as db:
            return sum(count for (count,) in db.execute("SELECT count FROM tallies WHERE token = ?", [token]))

    def set_tally(self, address, token, count):
        with self._transaction() as db:
            db.execute("DELETE FROM tallies WHERE token = ?", [token])
            if count:
                db.execute("INSERT INTO tallies VALUES (?, ?)", [token, count])

    def subscribe(self, address, prefetch):
        own = address.kind == "broadcast"
        with self._transaction() as db:
            queue = f"{os.urandom(16).hex()}:broadcast" if own else existing(db, address)
            reader = db.execute("INSERT INTO readers VALUES (NULL, ?, ?)", [queue, os.getpid()]).lastrowid
            if own:
                db.execute("INSERT INTO queues VALUES (?, ?, 0, ?)", [queue, address.name, reader])
        self._reader, self._queue, self._ordered = reader, queue, address.ordered and not address.dead

    def fetch(self, prefetch, timeout):
        with self._transaction() as db:
            database.drop_dead_readers(db)
            deliveries = self._take(db, prefetch)
        if not deliveries:
            self._bell.wait(min(timeout, POLL))
            self._bell.clear()
        return deliveries

    def _take(self, db, prefetch):
        readers = [id for (id,) in db.execute("SELECT id FROM readers WHERE queue = ?", [self._queue])]
        if self._reader not in readers:
            raise unimq.Unavailable("the subscription has ended")
        # One reader at a time is the simplest way to keep each order key with one reader.
        if self._ordered and self._reader != min(readers):
            return []
        [held] = db.execute("SELECT count(*) FROM messages WHERE reader = ?", [self._reader]).fetchone()
        query = f"SELECT id, fields, body, redelivered {READY} ORDER BY id LIMIT ?"
        rows = db.execute(query, [self._queue, now_ms(), max(0, prefetch - held)]).fetchall()
        db.executemany("UPDATE messages SET reader = ? WHERE id = ?", [(self._reader, r[0]) for r in rows])
        return [Delivery(decode(fields, body), id, bool(again)) for id, fields, body, again in rows]

    def ack(self, receipts):
        with self._transaction() as db:
            db.executemany("DELETE FROM messages WHERE id = ?", [(id,) for id in receipts])

    def wake(self):
        self._bell.set()

    def close(self):
        if reader := self._reader:
            self._reader = None
            self.deadline.reset(5)
            with suppress(unimq.Unavailable), self._transaction() as db:
                database.drop_reader(db, reader)
