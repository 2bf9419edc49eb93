"""A RocketMQ whose rights, settings and retention a test can change."""

import json
import re
from contextlib import closing, contextmanager
from pathlib import Path

import unimq
from unimq._engine.connections import Connector
from unimq.port import Deadline
from unimq.testing import eventually
from unimq_rocketmq import admin

UPDATE_SETTINGS, CREATE_USER, CREATE_ACL = 25, 3001, 3006
LOG_FILE = 1 << 20
SETTINGS = {
    "autoCreateTopicEnable": False,
    "autoCreateSubscriptionGroup": False,
    "brokerRole": "SYNC_MASTER",
    "slaveTimeout": 50,
    "mappedFileSizeCommitLog": LOG_FILE,
    "cleanResourceInterval": 50,
    "deleteCommitLogFilesInterval": 0,
    "diskMaxUsedSpaceRatio": 95,
    "deleteWhen": "99",
}


class Rig:
    """A broker set up as in production, with an administrator and a user who has the documented rights."""

    def __init__(self, server, query=""):
        self.server, self.admin_url = server, server.url + query
        self.url = self.admin_url.replace("root:secret", "app:pw")

    @contextmanager
    def masters(self):
        with closing(Connector(self.admin_url).open(Deadline(60))) as connection:
            yield [connection.cluster.channel(it) for _, it in sorted(connection.cluster.masters().items())]

    def add_user(self, channel, user="app", *more_rights):
        manual = (Path(__file__).parents[2] / "docs/rocketmq.md").read_text("utf-8")
        rights = re.findall(r"^\| `((?:Topic|Group):.*?)` \| (.*) \|$", manual, re.M)
        get = ["Get"] if (self.server.options.version or "").startswith("5.3") else []
        entries = [
            {"resource": resource, "actions": re.findall(r"\w+", actions) + get, "decision": "Allow"}
            for resource, actions in [*rights, *more_rights]
        ]
        login = {"username": user, "password": "pw", "userType": "Normal"}
        acl = {"subject": f"User:{user}", "policies": [{"policyType": "Custom", "entries": entries}]}
        channel.call(CREATE_USER, {"username": user}, json.dumps(login).encode()).ok()
        channel.call(CREATE_ACL, {"subject": f"User:{user}"}, json.dumps(acl).encode()).ok()

    @contextmanager
    def set(self, **settings):
        def update(values):
            lines = "\n".join(f"{name}={values[name]}" for name in settings)
            channel.call(UPDATE_SETTINGS, body=lines.encode()).ok()

        with self.masters() as [channel, *_]:
            before = admin.settings(channel)
            update(settings)
            try:
                yield
            finally:
                update(before)

    def declare(self, name, **options):
        with unimq.connect(self.admin_url, dedup="") as mq:
            return mq.queue(name, **options)._address

    def end_the_log_file(self):
        with unimq.connect(self.admin_url, dedup="") as mq:
            for _ in range(2):
                mq.queue("filler").publish(bytes(LOG_FILE * 6 // 10))

    def delete_ended_files(self):
        hours = ";".join(map(str, range(24)))
        files = self.server.folder / "broker-a/store/commitlog"
        with self.masters() as [channel, *_], self.set(fileReservedTime=0, deleteWhen=hours):
            last = int(admin.statistics(channel)["commitLogMaxOffset"]) // LOG_FILE * LOG_FILE
            eventually(lambda: min(int(file.name) for file in files.iterdir()) >= last)

    def expire(self, connection, *addresses):
        """Have retention delete all that is stored, and wait until it shows in these."""
        self.end_the_log_file()
        self.delete_ended_files()
        eventually(lambda: not any(connection.count(address, None) for address in addresses))


def fetch(connection, prefetch, count):
    deliveries = []
    eventually(lambda: deliveries.extend(connection.fetch(prefetch, 0.05)) or len(deliveries) >= count)
    return deliveries
