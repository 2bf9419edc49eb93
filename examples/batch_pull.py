"""Batch pull: drain a peak into a database at the database's own pace."""

import sqlite3
from contextlib import closing

import unimq

with unimq.connect() as mq, closing(sqlite3.connect(":memory:")) as database:
    database.execute("CREATE TABLE clicks (id TEXT PRIMARY KEY, page INTEGER)")
    clicks = mq.queue("example.clicks")
    clicks.publish_many({"page": number % 10} for number in range(5000))

    while batch := clicks.receive(2000, timeout=1):
        with database:
            rows = [(message.id, message.json()["page"]) for message in batch]
            database.executemany("INSERT OR IGNORE INTO clicks VALUES (?, ?)", rows)
        # Only after the commit: a crash before this brings the batch back.
        for message in batch:
            message.ack()

    print("stored", *database.execute("SELECT count(*) FROM clicks").fetchone(), "clicks")
