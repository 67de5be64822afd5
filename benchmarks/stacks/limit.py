"""The least client work: pre-encoded frames on a bare socket, no validation, no inbox and no receipts.

It still waits for confirms before it deletes, and commits before it acknowledges.
"""

import json
import select
import socket
import struct
import time

import pika
import psycopg
from pika import frame, spec

from benchmarks import tally
from benchmarks.job import TYPE, plain

from .textbook import fill, job, prepare

__all__ = ["consumer", "fill", "prepare", "relay"]

BATCH = 1000
METHOD, BODY = 1, 3
FRAME = struct.Struct(">BHI")
ACK = struct.pack(">I", spec.Basic.Ack.INDEX)
TAKE = "DELETE FROM outbox WHERE id > %s AND id <= %s RETURNING id, body"
UPSERT = tally.upsert_many("%({})b")


class Wire:
    """An AMQP connection with channel 1 open."""

    def __init__(self):
        address = pika.URLParameters(job.broker_url)
        self.socket = socket.create_connection((address.host, address.port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.buffer = b""
        self.socket.sendall(frame.ProtocolHeader().marshal())
        self.receive()
        login = f"\0{address.credentials.username}\0{address.credentials.password}"
        self.call(spec.Connection.StartOk({}, "PLAIN", login), channel=0)
        self.send(spec.Connection.TuneOk(channel_max=1, frame_max=131072, heartbeat=0), channel=0)
        self.call(spec.Connection.Open(address.virtual_host), channel=0)
        self.call(spec.Channel.Open())

    def send(self, method, channel=1):
        self.socket.sendall(frame.Method(channel, method).marshal())

    def call(self, method, channel=1):
        self.send(method, channel)
        self.receive()

    def receive(self, wanted=METHOD):
        """Wait for bytes, and return the payloads of the whole frames of one type among them."""
        received = self.socket.recv(1 << 18)
        if not received:
            raise ConnectionError("the broker closed the connection")
        data, start, payloads = self.buffer + received, 0, []
        while start + FRAME.size <= len(data):
            kind, _, size = FRAME.unpack_from(data, start)
            end = start + FRAME.size + size
            if end >= len(data):
                break
            if kind == wanted:
                payloads.append(data[start + FRAME.size : end])
            start = end + 1
        self.buffer = data[start:]
        return payloads


def relay():
    database = psycopg.connect(plain(job.producer_url))
    wire = Wire()
    wire.call(spec.Confirm.Select())
    method = frame.Method(1, spec.Basic.Publish(exchange=job.namespace, routing_key=TYPE, mandatory=True))
    properties = spec.BasicProperties(delivery_mode=2)
    heads = [
        method.marshal() + frame.Header(1, size, properties).marshal() + FRAME.pack(BODY, 1, size)
        for size in range(400)
    ]
    sent = 0
    while rows := database.execute(
        TAKE, [job.start + sent, job.start + sent + BATCH], binary=True
    ).fetchall():
        wire.socket.sendall(b"".join([heads[len(body)] + body + b"\xce" for _, body in sorted(rows)]))
        waiting = set(range(sent + 1, sent + len(rows) + 1))
        while waiting:
            for payload in wire.receive():
                if not payload.startswith(ACK):
                    raise ConnectionError(f"expected a confirm, got {payload!r}")
                tag, multiple = struct.unpack_from(">Q?", payload, len(ACK))
                waiting.difference_update(range(sent + 1, tag + 1) if multiple else [tag])
        database.commit()
        sent += len(rows)
    time.sleep(3600)


def consumer():
    database = psycopg.connect(plain(job.consumer_url), autocommit=True)
    wire = Wire()
    wire.call(spec.Basic.Qos(prefetch_count=4 * BATCH))
    wire.send(spec.Basic.Consume(queue=job.queue, consumer_tag="limit"))
    handled = 0
    while True:
        bodies = wire.receive(BODY)
        while len(bodies) < BATCH and select.select([wire.socket], [], [], 0.005)[0]:
            bodies += wire.receive(BODY)
        if bodies:
            events = json.loads(b"[%b]" % b",".join(bodies))
            database.execute(UPSERT, tally.fold((e["data"]["key"], e["data"]["number"]) for e in events))
            handled += len(bodies)
            wire.send(spec.Basic.Ack(handled, multiple=True))
