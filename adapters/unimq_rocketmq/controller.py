"""For recipes: the settings of a master and a replica under a controller, and asking which of them leads."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager

from unimq.adapter import find_adapter
from unimq.net import Network
from unimq.port import Deadline, Unavailable
from unimq.testing.ports import HOST
from unimq_rocketmq import admin
from unimq_rocketmq.name_servers import MASTER_ID
from unimq_rocketmq.remoting import Channel, Code

_TO_ANSWER = 5
#: A group, a topic and a queue that every broker has and no client uses.
_SPARE_OFFSET = "TOOLS_CONSUMER", "SELF_TEST_TOPIC", 0


def name_server_config(controller_port: int) -> dict[str, object]:
    """The controller runs inside the name server, which saves a JVM."""
    return {
        "enableControllerInNamesrv": "true",
        "controllerDLegerGroup": "unimq",
        "controllerDLegerPeers": f"n0-{HOST}:{controller_port}",
        "controllerDLegerSelfId": "n0",
        "mappedFileSize": 16 << 20,
        "scanNotActiveBrokerInterval": 500,
        "scanInactiveMasterInterval": 1000,
    }


def broker_config(name: str, port: int, controller_port: int) -> dict[str, object]:
    """A node that is silent for 4 s is given up. Stock settings take 10 to 20 s."""
    return {
        "brokerName": name,
        "enableControllerMode": "true",
        "controllerAddr": f"{HOST}:{controller_port}",
        "haListenPort": port + 1,
        "allAckInSyncStateSet": "true",
        "controllerHeartBeatTimeoutMills": 4000,
        "syncBrokerMetadataPeriod": 1000,
        "haSendHeartbeatInterval": 1000,
        "haMaxTimeSlaveNotCatchup": 4000,
        # Nothing else gives up a frozen replica, and every send waits for that.
        "haHousekeepingInterval": 4000,
        "checkSyncStateSetPeriod": 500,
        # A replica learns where to copy from when it registers.
        "registerNameServerPeriod": 10_000,
    }


@contextmanager
def _channel(url: str, port: int | None = None) -> Iterator[Channel]:
    _, [endpoint, *_] = find_adapter(url)
    with closing(Network(endpoint, Deadline(_TO_ANSWER))) as network:
        yield Channel(network, endpoint, endpoint.host, port or endpoint.port)


def _port(address: str) -> int:
    return int(address.rpartition(":")[2])


def in_sync(url: str, controller_port: int, name: str) -> set[int]:
    """The ports of the live brokers that have every confirmed message. Raises until the controller is up."""
    with _channel(url, controller_port) as channel:
        table = channel.call(Code.SYNC_STATE, body=json.dumps([name]).encode()).json()["replicasInfoTable"]
    brokers = table.get(name, {}).get("inSyncReplicas", [])
    return {_port(broker["brokerAddress"]) for broker in brokers if broker["alive"]}


def has_offsets(url: str, port: int, master_port: int) -> bool:
    """Whether a broker has copied its master's offsets since it started, which takes 10 s or more."""
    with _channel(url, port) as channel, _channel(url, master_port) as to_master:
        if not (started := int(admin.statistics(channel).get("bootTimestamp", 0))):
            return False
        admin.set_offset(to_master, *_SPARE_OFFSET, started)
        return admin.get_offset(channel, *_SPARE_OFFSET) == started


def master(url: str, name: str) -> int:
    """Its port. An elected broker registers as the master once it takes writes."""
    with _channel(url) as channel:
        brokers = channel.call(Code.CLUSTER).json()["brokerAddrTable"]
    if not (address := brokers.get(name, {}).get("brokerAddrs", {}).get(MASTER_ID)):
        raise Unavailable(f"{name} has no master")
    return _port(address)
