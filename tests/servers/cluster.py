"""Several RabbitMQ nodes joined in one cluster."""

import json

from tests.waiting import until

from .process import Disposable
from .rabbitmq import Epmd, RabbitMQ


class RabbitCluster(Disposable):
    """Each of `nodes` can be stopped, crashed and started by itself. `kind` may be RabbitMQ4."""

    def __init__(self, size=3, config=None, kind=RabbitMQ):
        self._epmd = Epmd()
        self._has_formed = False
        self.nodes = [kind(config, epmd=self._epmd) for _ in range(size)]
        self.urls = [node.url for node in self.nodes]
        for position, node in enumerate(self.nodes[1:], start=1):
            node.config["cluster_formation.peer_discovery_backend"] = "classic_config"
            for number, peer in enumerate(self.nodes[: position + 1], start=1):
                node.config[f"cluster_formation.classic_config.nodes.{number}"] = peer.name

    def launch(self):
        """Let the first node boot while the caller starts other servers."""
        self.nodes[0].launch()

    def start(self):
        for node in self.nodes:
            node.launch()
            # New nodes join one at a time. Restarted ones wait for each other, so they boot together.
            if not self._has_formed:
                node.wait_until_ready()
        for node in self.nodes:
            node.wait_until_ready()
        self._has_formed = True
        return self

    def save_queues(self):
        for node in self.nodes:
            node.save_queues()

    def leader_of(self, queue):
        """Return the node that leads a quorum queue, waiting out an election."""

        def leader():
            running = {node.name: node for node in self.nodes if node.running}
            listing = next(iter(running.values())).ctl("list_queues", "name", "leader", "--formatter=json")
            leaders = {row["name"]: row.get("leader") for row in json.loads(listing)}
            return running.get(leaders.get(queue))

        return until(leader, timeout=60, message=f"no running node leads {queue}")

    def stop(self):
        for node in reversed(self.nodes):
            node.stop()

    def crash(self):
        for node in self.nodes:
            node.crash()

    def close(self):
        for server in [*self.nodes, self._epmd]:
            server.close()
