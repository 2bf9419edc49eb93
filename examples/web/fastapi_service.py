"""A service that publishes orders and consumes them, within its lifespan.

uvicorn fastapi_service:app
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal

from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel

import unimq
import unimq.aio


class Order(BaseModel):
    id: str
    total: Decimal


invoices: dict[str, Order] = {}


async def write_invoice(message: unimq.Message) -> None:
    order = message.json(Order)
    invoices[order.id] = order


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, object]]:
    async with unimq.aio.connect() as mq:
        orders = mq.topic("orders")
        billing = await orders.group("billing")
        yield {"orders": orders, "consumer": await billing.consume(write_invoice, concurrency=50)}


app = FastAPI(lifespan=lifespan)


@app.post("/orders", status_code=202)
async def place(order: Order, request: Request) -> str:
    return await request.state.orders.publish(order, id=order.id)


@app.get("/invoices")
async def list_invoices() -> list[Order]:
    return list(invoices.values())


@app.get("/ready")
async def ready(request: Request) -> None:
    if not (health := request.state.consumer.health()):
        raise HTTPException(503, health.problem)
