"""A loopback TCP relay between clients and a server, which can cut, freeze or drop one direction."""

import asyncio
import math
import re
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from unimq.adapter import find_adapter

_HOST = "127.0.0.1"
#: A server may send its clients on to another of its ports, which must be relayed too.
_REFERRAL = re.compile(rb'"127\.0\.0\.1:(\d{5})"')


class Relay:
    def __init__(self, url):
        parts = urlsplit(url)
        self._loop = asyncio.new_event_loop()
        self._ports = {}
        self._servers = []
        self._writers = set()
        self._dropping = set()
        self._bytes_left = math.inf
        self._pipes = {"requests": set(), "replies": set()}
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        ports = [self._run(self._listen(endpoint.port)) for endpoint in find_adapter(url)[1]]
        login = parts.netloc[: parts.netloc.rfind("@") + 1]
        #: The part of `url` that lists them.
        self.hosts = ",".join(f"{_HOST}:{port}" for port in ports)
        self.url = parts._replace(netloc=login + self.hosts).geturl()

    def cut(self):
        """Reset the open connections. New ones work."""
        self._call(lambda: [writer.transport.abort() for writer in list(self._writers)])

    def freeze(self):
        """Pass nothing, on old connections or new, until `thaw`."""
        self._call(self._flowing.clear)

    def freeze_after(self, size):
        """Freeze once clients have sent that many more bytes."""
        self._call(lambda: setattr(self, "_bytes_left", size))

    @property
    def frozen(self):
        return not self._flowing.is_set()

    def thaw(self):
        self._call(self._flowing.set)

    def drop(self, direction):
        """Lose the "requests" or the "replies" of the open connections. New ones work."""
        self._call(lambda: self._dropping.update(self._pipes[direction]))

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _call(self, action):
        async def call():
            action()

        self._run(call())

    async def _listen(self, target):
        if target not in self._ports:
            listener = socket.create_server((_HOST, 0))
            self._ports[target] = listener.getsockname()[1]
            self._servers.append(
                await asyncio.start_server(lambda *ends: self._serve(target, *ends), sock=listener)
            )
        return self._ports[target]

    async def _serve(self, target, from_client, to_client):
        writers = {to_client}
        with suppress(OSError, asyncio.CancelledError):
            from_server, to_server = await asyncio.open_connection(_HOST, target)
            writers.add(to_server)
            self._writers |= writers
            await asyncio.gather(
                self._pipe("requests", from_client, to_server), self._pipe("replies", from_server, to_client)
            )
        for writer in writers:
            writer.transport.abort()
        self._writers -= writers

    async def _pipe(self, direction, reader, writer):
        self._pipes[direction].add(reader)
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                self._bytes_left -= len(data) * (direction == "requests")
                if self._bytes_left < 0:
                    self._bytes_left = math.inf
                    self._flowing.clear()
                await self._flowing.wait()
                if reader in self._dropping:
                    continue
                for port in set(_REFERRAL.findall(data)) if direction == "replies" else ():
                    data = data.replace(b':%s"' % port, b':%d"' % await self._listen(int(port)))
                writer.write(data)
                await writer.drain()
        await self._flowing.wait()
        self._pipes[direction].discard(reader)
        writer.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        async def stop():
            for server in self._servers:
                server.close()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        self._run(stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
