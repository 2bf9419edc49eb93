"""RocketMQ, over its remoting protocol."""

from unimq.adapter import Adapter

adapter = Adapter(
    schemes={"rocketmq": 9876},
    tls_schemes={"rocketmq+ssl": 9876},
    connection="unimq_rocketmq.connection:RocketMQConnection",
    server="unimq_rocketmq.server:RocketMQServer",
    container="unimq_rocketmq.container:recipe",
    requirement="unimq[rocketmq]",
    options={"cluster": str},
    # The broker keeps only offsets for these, and the adapter does the rest.
    jobs={"broadcast": "both", "depth": "both"},
    flush_settings={"flushDiskType": "SYNC_FLUSH"},
)
