"""A broker in an SQLite file, for the processes of one machine: sqlite://localhost/path/to/file."""

from unimq.adapter import Adapter

adapter = Adapter(
    schemes={"sqlite": 0},
    takes_path=True,
    connection="unimq_sqlite.connection:SqliteConnection",
    server="unimq_sqlite.server:SqliteServer",
    requirement="unimq-sqlite",
)
