"""The recipe for three throwaway RabbitMQ nodes."""

import subprocess
from collections.abc import Mapping

from unimq.testing.local import LocalNode
from unimq.testing.ports import HOST
from unimq.testing.server import Node, ping
from unimq_rabbitmq import quorum
from unimq_rabbitmq.server import GUEST, RabbitMQServer


class _Member(LocalNode):
    def __init__(self, server: "RabbitMQCluster", index: int) -> None:
        super().__init__(
            server.nodes[index].process, lambda: server.wait_until(lambda: server.ping_node(index))
        )
        self._server = server

    def thaw(self) -> None:
        was_frozen = self.frozen
        super().thaw()
        # If the others have given up on it, it restarts, and the loss of another would leave no majority.
        if was_frozen and all(node.is_running for node in self._server.nodes):
            self._server.wait_until(self._server.ping)


class RabbitMQCluster(RabbitMQServer):
    def launch(self) -> None:
        self._amqp_ports = [self.port, *(self.reserve_ports() for _ in range(1, quorum.SIZE))]
        self._distribution_ports = [self.reserve_ports() for _ in self._amqp_ports]
        self.url = self.make_url("amqp", "amqps", GUEST, at=self._amqp_ports)
        self._prepare()
        # Debian has it on PATH, and conda only beside the real erl.
        self._erl_call = (self._erlang() / "erl").resolve().with_name("erl_call")
        nodes = [f"rabbit{index}" for index in range(quorum.SIZE)]
        joining = quorum.joining([f"{node}@localhost" for node in nodes])
        for index, node in enumerate(nodes):
            ports = self._amqp_ports[index], self._distribution_ports[index]
            self._spawn_node(f"rabbitmq{index}", node, *ports, quorum.SETTINGS | (joining if index else {}))
            self._nodes[index] = _Member(self, index)
            if not index:
                # Nodes that start together can each found a cluster of their own.
                self.wait_until()

    def environment(self) -> Mapping[str, str]:
        return {**super().environment(), **quorum.ENVIRONMENT}

    def ping(self) -> None:
        for index in range(quorum.SIZE):
            self.ping_node(index)
        self.leader()

    def ping_node(self, index: int) -> None:
        quorum.check_caught_up(self._ask, index, len(self._running()))
        ping(self.make_url("amqp", "amqps", GUEST, at=[self._amqp_ports[index]]))

    def leader(self) -> Node:
        return self.nodes[quorum.leader(self._ask, self._running())]

    def _running(self) -> list[int]:
        return [index for index, node in enumerate(self.nodes) if node.is_running]

    def _ask(self, index: int, expression: str) -> str:
        arguments, script = quorum.question(f"{HOST}:{self._distribution_ports[index]}", expression)
        result = subprocess.run(
            [self._erl_call, *arguments],
            env=self.environment(),
            input=script,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        return quorum.answer(index, result.stdout, result.stderr)
