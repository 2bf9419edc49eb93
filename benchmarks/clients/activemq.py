"""ActiveMQ's peers. Each message is persistent and receipted, and has an ID."""

import asyncio
import threading
from urllib.parse import urlsplit

import stomp
import stompman
from measuring import PREFETCH

from clients.base import Client, new_id


class StompPy(Client, stomp.ConnectionListener):
    """As its manual has it, with a receipt for each message and no transaction."""

    def open(self):
        address = urlsplit(self.url)
        self.receipts = threading.Semaphore(0)
        self.connection = stomp.Connection12([(address.hostname, address.port)], auto_decode=False)
        self.connection.set_listener("", self)
        self.connection.connect(wait=True)
        self.callback(self.receipts.acquire)
        self.callback(self.connection.disconnect, receipt="last")

    def on_receipt(self, frame):
        self.receipts.release()

    def send(self, body):
        self.send_all([body])

    def send_all(self, bodies):
        for number, body in enumerate(bodies):
            if number >= PREFETCH:
                self.receipts.acquire()
            self.connection.send(f"/queue/{self.name}", body, persistent="true", receipt=new_id())
        for _ in bodies[:PREFETCH]:
            self.receipts.acquire()

    def on_message(self, frame):
        self.countdown(frame.body)
        self.connection.ack(frame.headers["ack"])
        if not self.countdown.left:
            self.acknowledged.set()

    def receive(self, countdown):
        self.countdown, self.acknowledged = countdown, threading.Event()
        window = {"activemq.prefetchSize": PREFETCH}
        self.connection.subscribe(f"/queue/{self.name}", "1", ack="client-individual", headers=window)
        self.acknowledged.wait()


class Stompman(Client):
    def receive(self, countdown):
        async def handler(frame):
            countdown(frame.body)

        async def main():
            address = urlsplit(self.url)
            server = stompman.ConnectionParameters(address.hostname, address.port, "", "")
            async with stompman.Client(servers=[server]) as client:
                subscription = await client.subscribe(
                    f"/queue/{self.name}",
                    handler,
                    headers={"activemq.prefetchSize": str(PREFETCH)},
                    on_suppressed_exception=print,
                )
                await asyncio.to_thread(countdown.wait)
                await subscription.unsubscribe()

        asyncio.run(main())
