"""A throwaway broker for tests. It is down while its file has another name."""

import os
import shutil
import tempfile
from urllib.parse import quote

import unimq
from unimq.testing import Options, Server
from unimq_sqlite import database


class SqliteServer(Server):
    def __init__(self, options):
        super().__init__(options)
        self._folder = tempfile.mkdtemp()
        self._up, self._down = f"{self._folder}/broker", f"{self._folder}/down"
        self.url = f"sqlite://localhost{quote(self._up)}"

    def start(self):
        if self.options != Options():
            raise unimq.Unsupported("an SQLite broker has no credentials, TLS or settings")
        database.create(self._up)

    def kill(self):
        if os.path.exists(self._up):
            with database.transaction(self._up, 30):
                os.rename(self._up, self._down)

    def restart(self):
        self.kill()
        with database.transaction(self._down, 30) as db:
            for (reader,) in db.execute("SELECT id FROM readers").fetchall():
                database.drop_reader(db, reader)
        os.rename(self._down, self._up)

    def stop(self):
        shutil.rmtree(self._folder, ignore_errors=True)
