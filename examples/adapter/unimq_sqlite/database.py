"""The file, and what its errors mean."""

import os
import sqlite3
import threading
from contextlib import closing, contextmanager, suppress
from urllib.parse import quote

import unimq

SCHEMA = """
CREATE TABLE queues (name TEXT PRIMARY KEY, topic TEXT, ordered INTEGER, owner INTEGER);
CREATE TABLE readers (id INTEGER PRIMARY KEY AUTOINCREMENT, queue TEXT, pid INTEGER);
CREATE TABLE tallies (token TEXT PRIMARY KEY, count INTEGER);
CREATE TABLE messages (
    id INTEGER PRIMARY KEY AUTOINCREMENT, queue TEXT, due INTEGER, fields TEXT, body BLOB,
    reader INTEGER, redelivered INTEGER DEFAULT 0
);
CREATE INDEX by_queue ON messages (queue, reader);
CREATE INDEX by_reader ON messages (reader) WHERE reader IS NOT NULL;
"""

# A child forked during a transaction would wait for ever for its parent's lock.
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def create(path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(SCHEMA)


@contextmanager
def transaction(path, timeout):
    try:
        with _lock, closing(sqlite3.connect(f"file:{quote(path)}?mode=rw", timeout, uri=True)) as db, db:
            db.execute("PRAGMA synchronous = OFF")  # survives a crash, but not a power cut
            db.execute("BEGIN IMMEDIATE")
            yield db
    except sqlite3.Error as error:
        raise unimq.Unavailable(f"cannot use {path}: {error}") from None


def drop_reader(db, reader):
    """Return what it held, and remove its broadcast queue."""
    db.execute("DELETE FROM readers WHERE id = ?", [reader])
    db.execute("UPDATE messages SET reader = NULL, redelivered = 1 WHERE reader = ?", [reader])
    db.execute("DELETE FROM messages WHERE queue IN (SELECT name FROM queues WHERE owner = ?)", [reader])
    db.execute("DELETE FROM queues WHERE owner = ?", [reader])


def drop_dead_readers(db):
    """A real broker would see their sockets close."""
    for reader, pid in db.execute("SELECT id, pid FROM readers").fetchall():
        try:
            with suppress(PermissionError):
                os.kill(pid, 0)
        except ProcessLookupError:
            drop_reader(db, reader)
