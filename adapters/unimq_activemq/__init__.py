"""ActiveMQ Classic, over stomp.py."""

from unimq.adapter import Adapter

adapter = Adapter(
    schemes={"stomp": 61613},
    tls_schemes={"stomp+ssl": 61612},
    connection="unimq_activemq.connection:ActiveMQConnection",
    server="unimq_activemq.server:ActiveMQServer",
    container="unimq_activemq.container:recipe",
    requirement="unimq[activemq]",
    # The scheduler is off by default, and a wait queue only stores. A consumer does the timing.
    jobs={"delay": "unimq", "retry": "unimq"},
)
