"""RabbitMQ's peers. Each message is persistent, mandatory and confirmed, and has an ID."""

import asyncio

import aio_pika
import kombu
import pika
import redis
from measuring import PREFETCH
from pika.adapters.select_connection import IOLoop

from clients.base import Client, new_id


class Kombu(Client):
    def open(self):
        self.connection = kombu.Connection(self.url, transport_options={"confirm_publish": True})
        self.producer = self.enter_context(self.connection).Producer()

    def send(self, body):
        self.producer.publish(
            body, routing_key=self.name, delivery_mode=2, mandatory=True, message_id=new_id()
        )

    def handle(self, message, countdown):
        countdown(message.body)

    def receive(self, countdown):
        def on_message(message):
            self.handle(message, countdown)
            message.ack()

        queue = kombu.Queue(self.name, no_declare=True)
        with self.connection.Consumer(queue, on_message=on_message, prefetch_count=PREFETCH):
            while countdown.left:
                self.connection.drain_events()


class KombuWithDedup(Kombu):
    """As a team would write it: claim the ID, handle, and mark it done."""

    def __init__(self, url, name, dedup):
        super().__init__(url, name)
        self.redis = self.enter_context(redis.Redis.from_url(dedup, single_connection_client=True))

    def handle(self, message, countdown):
        key = message.properties["message_id"]
        if self.redis.set(key, "claimed", nx=True, ex=10):
            countdown(message.body)
            self.redis.set(key, 1, ex=86_400)


class AioPika(Client):
    """As many tasks as the others' window, each awaiting one confirmation at a time."""

    def open(self):
        self.run = self.enter_context(asyncio.Runner()).run
        connection = self.run(aio_pika.connect(self.url))
        self.callback(lambda: self.run(connection.close()))

        async def exchange():
            return (await connection.channel()).default_exchange

        self.exchange = self.run(exchange())

    def send_all(self, bodies):
        async def task():
            for body in shared:
                await self.exchange.publish(aio_pika.Message(body, delivery_mode=2), self.name)

        async def tasks():
            await asyncio.gather(*(task() for _ in range(PREFETCH)))

        shared = iter(bodies)
        self.run(tasks())


class Pika(Client):
    """`SelectConnection` on the caller's thread, tuned by hand: a sliding window, and no hand-off."""

    window = 1000

    def open(self):
        self.loop, self.sent, self.confirmed, ready = IOLoop(), 0, 0, []
        self.loop.activate_poller()
        connection = pika.SelectConnection(pika.URLParameters(self.url), custom_ioloop=self.loop)
        self.turn_until(lambda: connection.is_open)
        self.channel = connection.channel()
        self.turn_until(lambda: self.channel.is_open)
        self.channel.confirm_delivery(self.on_confirm, callback=ready.append)
        self.turn_until(lambda: ready)
        self.callback(self.loop.close)
        self.callback(self.turn_until, lambda: connection.is_closed)
        self.callback(connection.close)

    def turn_until(self, done):
        while not done():
            self.loop.poll()
            self.loop.process_timeouts()

    def on_confirm(self, frame):
        assert isinstance(frame.method, pika.spec.Basic.Ack)
        self.confirmed = max(self.confirmed, frame.method.delivery_tag)

    def send(self, body):
        self.send_all([body])

    def send_all(self, bodies):
        for body in bodies:
            if self.sent - self.confirmed >= self.window:
                self.turn_until(lambda: self.sent - self.confirmed < self.window)
            properties = pika.BasicProperties(delivery_mode=2, message_id=new_id())
            self.channel.basic_publish("", self.name, body, properties, mandatory=True)
            self.sent += 1
        self.turn_until(lambda: self.confirmed == self.sent)

    def receive(self, countdown):
        def on_message(channel, method, properties, body):
            countdown(body)
            channel.basic_ack(method.delivery_tag)

        self.channel.basic_qos(prefetch_count=PREFETCH)
        self.channel.basic_consume(self.name, on_message)
        self.turn_until(lambda: not countdown.left)
