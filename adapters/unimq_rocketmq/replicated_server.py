"""The recipes for a throwaway RocketMQ that outlives one of its brokers."""

from unimq.port import Unavailable
from unimq.testing.local import LocalNode
from unimq_rocketmq import controller
from unimq_rocketmq.server import RocketMQServer


class ControlledServer(RocketMQServer):
    """A master and a replica. A controller promotes the replica when the master is lost."""

    def launch(self) -> None:
        self._controller = self.reserve_ports()
        self.spawn_name_server(controller.name_server_config(self._controller))
        self._name = self.name_master()
        self._brokers = first, second = self.reserve_broker_port(), self.reserve_broker_port()
        for number, port in enumerate(self._brokers):
            name, config = (
                f"{self._name}{number}",
                controller.broker_config(self._name, port, self._controller),
            )
            self.spawn(name, self.broker_command(name, port, config), None)
        # They load side by side, and then each waits for its turn.
        self.wait_until(self._ping_controller)
        self.write(f"turn-{first}")
        self.wait_until(lambda: self._ping_log(0))
        self.write(f"turn-{second}")

    def ping(self) -> None:
        for index in range(len(self.nodes)):
            self._ping_log(index)
        super().ping()

    def ping_node(self, index: int) -> None:
        """Promoted any sooner, it would deliver again all that was consumed while it was away."""
        self._ping_log(index)
        if not controller.has_offsets(
            self.url, self._brokers[index], controller.master(self.url, self._name)
        ):
            raise Unavailable(f"{self.nodes[index]} has not copied its master's offsets")

    def _ping_log(self, index: int) -> None:
        node = self.nodes[index]
        if not (self.folder / f"listed-{node.process.pid}").exists():
            raise Unavailable(f"the name server does not list {node}")
        if self._brokers[index] not in controller.in_sync(self.url, self._controller, self._name):
            raise Unavailable(f"{node} has not caught up")
        self.leader()

    def leader(self) -> LocalNode:
        node = self.nodes[self._brokers.index(controller.master(self.url, self._name))]
        if not node.is_running:
            raise Unavailable(f"no replica has taken over from {node}")
        return node

    def _ping_controller(self) -> None:
        controller.in_sync(self.url, self._controller, self._name)


class TwoMasters(RocketMQServer):
    """They have no replicas, so what one of them holds waits while it is away."""

    fails_over = False

    def launch(self) -> None:
        super().launch()
        self.spawn_master()

    def ping_node(self, index: int) -> None:
        self.ping_brokers()

    def leader(self) -> LocalNode:
        for node in self.nodes:
            if node.is_running and (self.folder / f"listed-{node.process.pid}").exists():
                return node
        raise Unavailable("no master is running")
