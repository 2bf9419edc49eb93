# Written by scripts/write_compose.py, as are the folders beside it. See docs/containers.md.
#
#   docker compose up --wait [SERVICE...]
#
# rabbitmq: amqp://guest:guest@127.0.0.1:5672
# activemq: stomp://127.0.0.1:61613
# rocketmq: rocketmq://127.0.0.1:9876
# redis: redis://127.0.0.1:6379

name: unimq

services:
  rabbitmq:
    image: ${UNIMQ_RABBITMQ_IMAGE:-rabbitmq:4.2.9}
    command: ["rabbitmq-server"]
    restart: unless-stopped
    stop_grace_period: 1m
    hostname: rabbitmq
    ports: ["127.0.0.1:5672:5672"]
    volumes:
      - rabbitmq:/var/lib/rabbitmq
      - ./rabbitmq/90-unimq.conf:/etc/rabbitmq/conf.d/90-unimq.conf:ro,z
    healthcheck:
      test: ["CMD", "bash", "-c", ": </dev/tcp/127.0.0.1/5672"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  activemq:
    image: ${UNIMQ_ACTIVEMQ_IMAGE:-apache/activemq:6.3.2}
    user: "0"
    entrypoint: ["sh", "-ec"]
    command: ["cd \"$${ACTIVEMQ_HOME:?is not set, so this is no image of ActiveMQ Classic}\"; user=$$(stat -c %u .) group=$$(stat -c %g .); mkdir -p /opt/apache-activemq/data; [ $$(stat -c %u /opt/apache-activemq/data) = $$user ] || chown -R $$user:$$group /opt/apache-activemq/data; exec setpriv --reuid=$$user --regid=$$group --clear-groups java -Xmx1g --add-opens=java.base/java.lang=ALL-UNNAMED --add-opens=java.base/java.net=ALL-UNNAMED --add-opens=java.base/java.security=ALL-UNNAMED --add-opens=java.base/java.util=ALL-UNNAMED --add-opens=java.base/java.util.concurrent=ALL-UNNAMED --add-opens=java.base/java.util.concurrent.atomic=ALL-UNNAMED --add-opens=java.base/sun.nio.ch=ALL-UNNAMED $$ACTIVEMQ_OPTS -jar \"$$ACTIVEMQ_HOME/bin/activemq.jar\" start xbean:file:/etc/unimq/activemq.xml"]
    restart: unless-stopped
    stop_grace_period: 1m
    hostname: activemq
    ports: ["127.0.0.1:61613:61613", "127.0.0.1:61616:61616"]
    volumes:
      - activemq:/opt/apache-activemq/data
      - ./activemq/activemq.xml:/etc/unimq/activemq.xml:ro,z
    healthcheck:
      test: ["CMD", "bash", "-c", ": </dev/tcp/127.0.0.1/61613"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  rocketmq-namesrv:
    image: ${UNIMQ_ROCKETMQ_IMAGE:-apache/rocketmq:5.5.0}
    command: ["sh", "-c", "exec java -Xmx1g -Duser.home=/var/tmp -Drmq.logback.configurationFile=/etc/unimq/logback.xml -cp \"$$ROCKETMQ_HOME/lib/*\" org.apache.rocketmq.namesrv.NamesrvStartup"]
    restart: unless-stopped
    stop_grace_period: 1m
    hostname: rocketmq-namesrv
    ports: ["127.0.0.1:9876:9876", "127.0.0.1:10911:10911"]
    volumes:
      - ./rocketmq/logback.xml:/etc/unimq/logback.xml:ro,z
    healthcheck:
      test: ["CMD", "bash", "-c", ": </dev/tcp/127.0.0.1/9876"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  rocketmq:
    image: ${UNIMQ_ROCKETMQ_IMAGE:-apache/rocketmq:5.5.0}
    command: ["sh", "-c", "exec java -Xmx1g -Duser.home=/var/tmp -Drmq.logback.configurationFile=/etc/unimq/logback.xml -cp \"$$ROCKETMQ_HOME/lib/*\" org.apache.rocketmq.broker.BrokerStartup -c /etc/unimq/broker.conf"]
    restart: unless-stopped
    stop_grace_period: 1m
    network_mode: service:rocketmq-namesrv
    depends_on:
      rocketmq-namesrv: {condition: service_healthy, restart: true}
    volumes:
      - rocketmq:/var/tmp
      - ./rocketmq/broker.conf:/etc/unimq/broker.conf:ro,z
      - ./rocketmq/logback.xml:/etc/unimq/logback.xml:ro,z
    healthcheck:
      test: ["CMD", "bash", "-ec", ": </dev/tcp/127.0.0.1/10911; exec 3<>/dev/tcp/127.0.0.1/9876; printf '\\0\\0\\0\\20\\0\\0\\0\\14{\"code\":106}' >&3; until [[ $$word = *:10911 ]]; do read -r -t 1 -d '\"' word <&3; done; while read -t 0 <&3; do read -r -N 1 <&3; done"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  redis:
    image: ${UNIMQ_REDIS_IMAGE:-redis:7.2.16}
    command: ["redis-server", "/etc/unimq/redis.conf"]
    restart: unless-stopped
    stop_grace_period: 1m
    hostname: redis
    ports: ["127.0.0.1:6379:6379"]
    volumes:
      - redis:/data
      - ./redis/redis.conf:/etc/unimq/redis.conf:ro,z
    healthcheck:
      test: ["CMD", "sh", "-c", "redis-cli ping | grep -q PONG"]
      interval: 2s
      timeout: 5s
      start_period: 2m

volumes:
  rabbitmq:
  activemq:
  rocketmq:
  redis:
