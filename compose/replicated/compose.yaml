# Written by scripts/write_compose.py, as are the folders beside it. See docs/containers.md.
#
#   docker compose --profile NAME [--profile NAME...] up --wait
#
# rabbitmq: amqp://guest:guest@127.0.0.1:5672,127.0.0.1:5673,127.0.0.1:5674
# activemq: stomp://127.0.0.1:61613,127.0.0.1:61614
# rocketmq: rocketmq://127.0.0.1:9876
# redis: redis+sentinel://127.0.0.1:26379,127.0.0.1:26380,127.0.0.1:26381/unimq/0
# redis-cluster: redis+cluster://127.0.0.1:7001,127.0.0.1:7002,127.0.0.1:7003,127.0.0.1:7004,127.0.0.1:7005,127.0.0.1:7006

name: unimq-replicated

services:
  rabbitmq-network:
    profiles: ["rabbitmq"]
    image: ${UNIMQ_RABBITMQ_IMAGE:-rabbitmq:4.2.9}
    entrypoint: ["sh", "-c"]
    command: ["trap 'exit 0' TERM; epmd -address 127.0.0.1 & wait $$!"]
    restart: unless-stopped
    stop_grace_period: 1m
    hostname: rabbitmq-network
    ports: ["127.0.0.1:5672:5672", "127.0.0.1:5673:5673", "127.0.0.1:5674:5674"]
    healthcheck:
      test: ["CMD", "bash", "-c", ": </dev/tcp/127.0.0.1/4369"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  rabbitmq-1:
    profiles: ["rabbitmq"]
    image: ${UNIMQ_RABBITMQ_IMAGE:-rabbitmq:4.2.9}
    user: "rabbitmq"
    environment: ["RABBITMQ_NODENAME=rabbit1@localhost", "RABBITMQ_DIST_PORT=4371", "RABBITMQ_ENABLED_PLUGINS_FILE=/etc/unimq/enabled_plugins", "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS=-kernel net_setuptime 2"]
    command: ["bash", "-ec", "(umask 077; printf unimq >/var/lib/rabbitmq/.erlang.cookie); exec rabbitmq-server"]
    restart: unless-stopped
    stop_grace_period: 1m
    network_mode: service:rabbitmq-network
    depends_on:
      rabbitmq-network: {condition: service_healthy, restart: true}
    volumes:
      - rabbitmq-1:/var/lib/rabbitmq
      - ./rabbitmq/90-unimq-1.conf:/etc/rabbitmq/conf.d/90-unimq-1.conf:ro,z
      - ./rabbitmq/enabled_plugins:/etc/unimq/enabled_plugins:ro,z
    healthcheck:
      test: ["CMD", "bash", "-c", ": </dev/tcp/127.0.0.1/5672"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  rabbitmq-2:
    profiles: ["rabbitmq"]
    image: ${UNIMQ_RABBITMQ_IMAGE:-rabbitmq:4.2.9}
    user: "rabbitmq"
    environment: ["RABBITMQ_NODENAME=rabbit2@localhost", "RABBITMQ_DIST_PORT=4372", "RABBITMQ_ENABLED_PLUGINS_FILE=/etc/unimq/enabled_plugins", "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS=-kernel net_setuptime 2"]
    command: ["bash", "-ec", "until [ -e /var/lib/rabbitmq/waited ] || : </dev/tcp/127.0.0.1/5672; do sleep 0.2; done 2>/dev/null; : >/var/lib/rabbitmq/waited; (umask 077; printf unimq >/var/lib/rabbitmq/.erlang.cookie); exec rabbitmq-server"]
    restart: unless-stopped
    stop_grace_period: 1m
    network_mode: service:rabbitmq-network
    depends_on:
      rabbitmq-network: {condition: service_healthy, restart: true}
    volumes:
      - rabbitmq-2:/var/lib/rabbitmq
      - ./rabbitmq/90-unimq-2.conf:/etc/rabbitmq/conf.d/90-unimq-2.conf:ro,z
      - ./rabbitmq/enabled_plugins:/etc/unimq/enabled_plugins:ro,z
    healthcheck:
      test: ["CMD", "bash", "-c", ": </dev/tcp/127.0.0.1/5673"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  rabbitmq-3:
    profiles: ["rabbitmq"]
    image: ${UNIMQ_RABBITMQ_IMAGE:-rabbitmq:4.2.9}
    user: "rabbitmq"
    environment: ["RABBITMQ_NODENAME=rabbit3@localhost", "RABBITMQ_DIST_PORT=4373", "RABBITMQ_ENABLED_PLUGINS_FILE=/etc/unimq/enabled_plugins", "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS=-kernel net_setuptime 2"]
    command: ["bash", "-ec", "until [ -e /var/lib/rabbitmq/waited ] || : </dev/tcp/127.0.0.1/5672; do sleep 0.2; done 2>/dev/null; : >/var/lib/rabbitmq/waited; (umask 077; printf unimq >/var/lib/rabbitmq/.erlang.cookie); exec rabbitmq-server"]
    restart: unless-stopped
    stop_grace_period: 1m
    network_mode: service:rabbitmq-network
    depends_on:
      rabbitmq-network: {condition: service_healthy, restart: true}
    volumes:
      - rabbitmq-3:/var/lib/rabbitmq
      - ./rabbitmq/90-unimq-3.conf:/etc/rabbitmq/conf.d/90-unimq-3.conf:ro,z
      - ./rabbitmq/enabled_plugins:/etc/unimq/enabled_plugins:ro,z
    healthcheck:
      test: ["CMD", "bash", "-c", ": </dev/tcp/127.0.0.1/5674"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  activemq-network:
    profiles: ["activemq"]
    image: ${UNIMQ_ACTIVEMQ_IMAGE:-apache/activemq:6.3.2}
    entrypoint: ["sh", "-c"]
    command: ["trap 'exit 0' TERM; sleep infinity & wait $$!"]
    restart: unless-stopped
    stop_grace_period: 1m
    hostname: activemq-network
    ports: ["127.0.0.1:61613:61613", "127.0.0.1:61614:61614", "127.0.0.1:61616:61616", "127.0.0.1:61617:61617"]
    healthcheck:
      test: ["CMD", "sh", "-c", ":"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  activemq-1:
    profiles: ["activemq"]
    image: ${UNIMQ_ACTIVEMQ_IMAGE:-apache/activemq:6.3.2}
    user: "0"
    entrypoint: ["sh", "-ec"]
    command: ["cd \"$${ACTIVEMQ_HOME:?is not set, so this is no image of ActiveMQ Classic}\"; user=$$(stat -c %u .) group=$$(stat -c %g .); mkdir -p /opt/apache-activemq/data; [ $$(stat -c %u /opt/apache-activemq/data) = $$user ] || chown -R $$user:$$group /opt/apache-activemq/data; exec setpriv --reuid=$$user --regid=$$group --clear-groups java -Xmx1g --add-opens=java.base/java.lang=ALL-UNNAMED --add-opens=java.base/java.net=ALL-UNNAMED --add-opens=java.base/java.security=ALL-UNNAMED --add-opens=java.base/java.util=ALL-UNNAMED --add-opens=java.base/java.util.concurrent=ALL-UNNAMED --add-opens=java.base/java.util.concurrent.atomic=ALL-UNNAMED --add-opens=java.base/sun.nio.ch=ALL-UNNAMED $$ACTIVEMQ_OPTS -jar \"$$ACTIVEMQ_HOME/bin/activemq.jar\" start xbean:file:/etc/unimq/activemq-1.xml"]
    restart: unless-stopped
    stop_grace_period: 1m
    network_mode: service:activemq-network
    depends_on:
      activemq-network: {condition: service_healthy, restart: true}
    volumes:
      - activemq-1:/opt/apache-activemq/data
      - ./activemq/activemq-1.xml:/etc/unimq/activemq-1.xml:ro,z
    healthcheck:
      test: ["CMD", "bash", "-c", ": </dev/tcp/127.0.0.1/61613 || : </dev/tcp/127.0.0.1/61614"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  activemq-2:
    profiles: ["activemq"]
    image: ${UNIMQ_ACTIVEMQ_IMAGE:-apache/activemq:6.3.2}
    user: "0"
    entrypoint: ["sh", "-ec"]
    command: ["cd \"$${ACTIVEMQ_HOME:?is not set, so this is no image of ActiveMQ Classic}\"; user=$$(stat -c %u .) group=$$(stat -c %g .); mkdir -p /opt/apache-activemq/data; [ $$(stat -c %u /opt/apache-activemq/data) = $$user ] || chown -R $$user:$$group /opt/apache-activemq/data; exec setpriv --reuid=$$user --regid=$$group --clear-groups java -Xmx1g --add-opens=java.base/java.lang=ALL-UNNAMED --add-opens=java.base/java.net=ALL-UNNAMED --add-opens=java.base/java.security=ALL-UNNAMED --add-opens=java.base/java.util=ALL-UNNAMED --add-opens=java.base/java.util.concurrent=ALL-UNNAMED --add-opens=java.base/java.util.concurrent.atomic=ALL-UNNAMED --add-opens=java.base/sun.nio.ch=ALL-UNNAMED $$ACTIVEMQ_OPTS -jar \"$$ACTIVEMQ_HOME/bin/activemq.jar\" start xbean:file:/etc/unimq/activemq-2.xml"]
    restart: unless-stopped
    stop_grace_period: 1m
    network_mode: service:activemq-network
    depends_on:
      activemq-network: {condition: service_healthy, restart: true}
    volumes:
      - activemq-1:/opt/apache-activemq/data
      - ./activemq/activemq-2.xml:/etc/unimq/activemq-2.xml:ro,z
    healthcheck:
      test: ["CMD", "bash", "-c", ": </dev/tcp/127.0.0.1/61613 || : </dev/tcp/127.0.0.1/61614"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  rocketmq-namesrv:
    profiles: ["rocketmq"]
    image: ${UNIMQ_ROCKETMQ_IMAGE:-apache/rocketmq:5.5.0}
    command: ["sh", "-c", "exec java -Xmx1g -Duser.home=/var/tmp -Drmq.logback.configurationFile=/etc/unimq/logback.xml -cp \"$$ROCKETMQ_HOME/lib/*\" org.apache.rocketmq.namesrv.NamesrvStartup -c /etc/unimq/namesrv.conf"]
    restart: unless-stopped
    stop_grace_period: 1m
    hostname: rocketmq-namesrv
    ports: ["127.0.0.1:9876:9876", "127.0.0.1:10911:10911", "127.0.0.1:10921:10921", "127.0.0.1:9877:9877"]
    volumes:
      - rocketmq-namesrv:/var/tmp
      - ./rocketmq/logback.xml:/etc/unimq/logback.xml:ro,z
      - ./rocketmq/namesrv.conf:/etc/unimq/namesrv.conf:ro,z
    healthcheck:
      test: ["CMD", "bash", "-c", ": </dev/tcp/127.0.0.1/9876"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  rocketmq-1:
    profiles: ["rocketmq"]
    image: ${UNIMQ_ROCKETMQ_IMAGE:-apache/rocketmq:5.5.0}
    command: ["sh", "-c", "exec java -Xmx1g -Duser.home=/var/tmp -Drmq.logback.configurationFile=/etc/unimq/logback.xml -cp \"$$ROCKETMQ_HOME/lib/*\" org.apache.rocketmq.broker.BrokerStartup -c /etc/unimq/broker-1.conf"]
    restart: unless-stopped
    stop_grace_period: 1m
    network_mode: service:rocketmq-namesrv
    depends_on:
      rocketmq-namesrv: {condition: service_healthy, restart: true}
    volumes:
      - rocketmq-1:/var/tmp
      - ./rocketmq/broker-1.conf:/etc/unimq/broker-1.conf:ro,z
      - ./rocketmq/logback.xml:/etc/unimq/logback.xml:ro,z
    healthcheck:
      test: ["CMD", "bash", "-ec", ": </dev/tcp/127.0.0.1/10911; exec 3<>/dev/tcp/127.0.0.1/9876; printf '\\0\\0\\0\\20\\0\\0\\0\\14{\"code\":106}' >&3; until [[ $$word = *:10911 ]]; do read -r -t 1 -d '\"' word <&3; done; while read -t 0 <&3; do read -r -N 1 <&3; done"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  rocketmq-2:
    profiles: ["rocketmq"]
    image: ${UNIMQ_ROCKETMQ_IMAGE:-apache/rocketmq:5.5.0}
    command: ["sh", "-c", "exec java -Xmx1g -Duser.home=/var/tmp -Drmq.logback.configurationFile=/etc/unimq/logback.xml -cp \"$$ROCKETMQ_HOME/lib/*\" org.apache.rocketmq.broker.BrokerStartup -c /etc/unimq/broker-2.conf"]
    restart: unless-stopped
    stop_grace_period: 1m
    network_mode: service:rocketmq-namesrv
    depends_on:
      rocketmq-namesrv: {condition: service_healthy, restart: true}
    volumes:
      - rocketmq-2:/var/tmp
      - ./rocketmq/broker-2.conf:/etc/unimq/broker-2.conf:ro,z
      - ./rocketmq/logback.xml:/etc/unimq/logback.xml:ro,z
    healthcheck:
      test: ["CMD", "bash", "-ec", ": </dev/tcp/127.0.0.1/10921; exec 3<>/dev/tcp/127.0.0.1/9876; printf '\\0\\0\\0\\20\\0\\0\\0\\14{\"code\":106}' >&3; until [[ $$word = *:10921 ]]; do read -r -t 1 -d '\"' word <&3; done; while read -t 0 <&3; do read -r -N 1 <&3; done"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  redis-network:
    profiles: ["redis"]
    image: ${UNIMQ_REDIS_IMAGE:-redis:7.2.16}
    entrypoint: ["sh", "-c"]
    command: ["trap 'exit 0' TERM; sleep infinity & wait $$!"]
    restart: unless-stopped
    stop_grace_period: 1m
    hostname: redis-network
    ports: ["127.0.0.1:26379:26379", "127.0.0.1:26380:26380", "127.0.0.1:26381:26381", "127.0.0.1:6380:6380", "127.0.0.1:6381:6381"]
    healthcheck:
      test: ["CMD", "sh", "-c", ":"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  redis-1:
    profiles: ["redis"]
    image: ${UNIMQ_REDIS_IMAGE:-redis:7.2.16}
    user: "redis"
    entrypoint: ["sh", "-c"]
    command: ["[ -e /data/redis.conf ] || cp /etc/unimq/redis-1.conf /data/redis.conf; exec redis-server /data/redis.conf"]
    restart: unless-stopped
    stop_grace_period: 1m
    network_mode: service:redis-network
    depends_on:
      redis-network: {condition: service_healthy, restart: true}
    volumes:
      - redis-1:/data
      - ./redis/redis-1.conf:/etc/unimq/redis-1.conf:ro,z
    healthcheck:
      test: ["CMD", "sh", "-c", "redis-cli -p 6380 ping | grep -q PONG"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  redis-2:
    profiles: ["redis"]
    image: ${UNIMQ_REDIS_IMAGE:-redis:7.2.16}
    user: "redis"
    entrypoint: ["sh", "-c"]
    command: ["[ -e /data/redis.conf ] || cp /etc/unimq/redis-2.conf /data/redis.conf; exec redis-server /data/redis.conf"]
    restart: unless-stopped
    stop_grace_period: 1m
    network_mode: service:redis-network
    depends_on:
      redis-network: {condition: service_healthy, restart: true}
    volumes:
      - redis-2:/data
      - ./redis/redis-2.conf:/etc/unimq/redis-2.conf:ro,z
    healthcheck:
      test: ["CMD", "sh", "-c", "redis-cli -p 6381 ping | grep -q PONG"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  redis-sentinel-1:
    profiles: ["redis"]
    image: ${UNIMQ_REDIS_IMAGE:-redis:7.2.16}
    user: "redis"
    entrypoint: ["sh", "-c"]
    command: ["[ -e /data/redis.conf ] || cp /etc/unimq/redis-sentinel-1.conf /data/redis.conf; exec redis-server /data/redis.conf --sentinel"]
    restart: unless-stopped
    stop_grace_period: 1m
    network_mode: service:redis-network
    depends_on:
      redis-network: {condition: service_healthy, restart: true}
    volumes:
      - redis-sentinel-1:/data
      - ./redis/redis-sentinel-1.conf:/etc/unimq/redis-sentinel-1.conf:ro,z
    healthcheck:
      test: ["CMD", "sh", "-c", "redis-cli -p 26379 ping | grep -q PONG"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  redis-sentinel-2:
    profiles: ["redis"]
    image: ${UNIMQ_REDIS_IMAGE:-redis:7.2.16}
    user: "redis"
    entrypoint: ["sh", "-c"]
    command: ["[ -e /data/redis.conf ] || cp /etc/unimq/redis-sentinel-2.conf /data/redis.conf; exec redis-server /data/redis.conf --sentinel"]
    restart: unless-stopped
    stop_grace_period: 1m
    network_mode: service:redis-network
    depends_on:
      redis-network: {condition: service_healthy, restart: true}
    volumes:
      - redis-sentinel-2:/data
      - ./redis/redis-sentinel-2.conf:/etc/unimq/redis-sentinel-2.conf:ro,z
    healthcheck:
      test: ["CMD", "sh", "-c", "redis-cli -p 26380 ping | grep -q PONG"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  redis-sentinel-3:
    profiles: ["redis"]
    image: ${UNIMQ_REDIS_IMAGE:-redis:7.2.16}
    user: "redis"
    entrypoint: ["sh", "-c"]
    command: ["[ -e /data/redis.conf ] || cp /etc/unimq/redis-sentinel-3.conf /data/redis.conf; exec redis-server /data/redis.conf --sentinel"]
    restart: unless-stopped
    stop_grace_period: 1m
    network_mode: service:redis-network
    depends_on:
      redis-network: {condition: service_healthy, restart: true}
    volumes:
      - redis-sentinel-3:/data
      - ./redis/redis-sentinel-3.conf:/etc/unimq/redis-sentinel-3.conf:ro,z
    healthcheck:
      test: ["CMD", "sh", "-c", "redis-cli -p 26381 ping | grep -q PONG"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  redis-cluster-network:
    profiles: ["redis-cluster"]
    image: ${UNIMQ_REDIS_IMAGE:-redis:7.2.16}
    entrypoint: ["sh", "-c"]
    command: ["trap 'exit 0' TERM; sleep infinity & wait $$!"]
    restart: unless-stopped
    stop_grace_period: 1m
    hostname: redis-cluster-network
    ports: ["127.0.0.1:7001:7001", "127.0.0.1:7002:7002", "127.0.0.1:7003:7003", "127.0.0.1:7004:7004", "127.0.0.1:7005:7005", "127.0.0.1:7006:7006"]
    healthcheck:
      test: ["CMD", "sh", "-c", ":"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  redis-cluster-1:
    profiles: ["redis-cluster"]
    image: ${UNIMQ_REDIS_IMAGE:-redis:7.2.16}
    command: ["redis-server", "/etc/unimq/redis-cluster-1.conf"]
    restart: unless-stopped
    stop_grace_period: 1m
    network_mode: service:redis-cluster-network
    depends_on:
      redis-cluster-network: {condition: service_healthy, restart: true}
    volumes:
      - redis-cluster-1:/data
      - ./redis-cluster/redis-cluster-1.conf:/etc/unimq/redis-cluster-1.conf:ro,z
    healthcheck:
      test: ["CMD", "sh", "-c", "redis-cli -p 7001 ping | grep -q PONG"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  redis-cluster-2:
    profiles: ["redis-cluster"]
    image: ${UNIMQ_REDIS_IMAGE:-redis:7.2.16}
    command: ["redis-server", "/etc/unimq/redis-cluster-2.conf"]
    restart: unless-stopped
    stop_grace_period: 1m
    network_mode: service:redis-cluster-network
    depends_on:
      redis-cluster-network: {condition: service_healthy, restart: true}
    volumes:
      - redis-cluster-2:/data
      - ./redis-cluster/redis-cluster-2.conf:/etc/unimq/redis-cluster-2.conf:ro,z
    healthcheck:
      test: ["CMD", "sh", "-c", "redis-cli -p 7002 ping | grep -q PONG"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  redis-cluster-3:
    profiles: ["redis-cluster"]
    image: ${UNIMQ_REDIS_IMAGE:-redis:7.2.16}
    command: ["redis-server", "/etc/unimq/redis-cluster-3.conf"]
    restart: unless-stopped
    stop_grace_period: 1m
    network_mode: service:redis-cluster-network
    depends_on:
      redis-cluster-network: {condition: service_healthy, restart: true}
    volumes:
      - redis-cluster-3:/data
      - ./redis-cluster/redis-cluster-3.conf:/etc/unimq/redis-cluster-3.conf:ro,z
    healthcheck:
      test: ["CMD", "sh", "-c", "redis-cli -p 7003 ping | grep -q PONG"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  redis-cluster-4:
    profiles: ["redis-cluster"]
    image: ${UNIMQ_REDIS_IMAGE:-redis:7.2.16}
    command: ["redis-server", "/etc/unimq/redis-cluster-4.conf"]
    restart: unless-stopped
    stop_grace_period: 1m
    network_mode: service:redis-cluster-network
    depends_on:
      redis-cluster-network: {condition: service_healthy, restart: true}
    volumes:
      - redis-cluster-4:/data
      - ./redis-cluster/redis-cluster-4.conf:/etc/unimq/redis-cluster-4.conf:ro,z
    healthcheck:
      test: ["CMD", "sh", "-c", "redis-cli -p 7004 ping | grep -q PONG"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  redis-cluster-5:
    profiles: ["redis-cluster"]
    image: ${UNIMQ_REDIS_IMAGE:-redis:7.2.16}
    command: ["redis-server", "/etc/unimq/redis-cluster-5.conf"]
    restart: unless-stopped
    stop_grace_period: 1m
    network_mode: service:redis-cluster-network
    depends_on:
      redis-cluster-network: {condition: service_healthy, restart: true}
    volumes:
      - redis-cluster-5:/data
      - ./redis-cluster/redis-cluster-5.conf:/etc/unimq/redis-cluster-5.conf:ro,z
    healthcheck:
      test: ["CMD", "sh", "-c", "redis-cli -p 7005 ping | grep -q PONG"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  redis-cluster-6:
    profiles: ["redis-cluster"]
    image: ${UNIMQ_REDIS_IMAGE:-redis:7.2.16}
    command: ["redis-server", "/etc/unimq/redis-cluster-6.conf"]
    restart: unless-stopped
    stop_grace_period: 1m
    network_mode: service:redis-cluster-network
    depends_on:
      redis-cluster-network: {condition: service_healthy, restart: true}
    volumes:
      - redis-cluster-6:/data
      - ./redis-cluster/redis-cluster-6.conf:/etc/unimq/redis-cluster-6.conf:ro,z
    healthcheck:
      test: ["CMD", "sh", "-c", "redis-cli -p 7006 ping | grep -q PONG"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  redis-cluster-founder:
    profiles: ["redis-cluster"]
    image: ${UNIMQ_REDIS_IMAGE:-redis:7.2.16}
    entrypoint: ["sh", "-c"]
    command: ["trap 'exit 0' TERM; (until redis-cli -p 7001 cluster info | grep -q cluster_state:ok; do redis-cli --cluster create 127.0.0.1:7001 127.0.0.1:7002 127.0.0.1:7003 127.0.0.1:7004 127.0.0.1:7005 127.0.0.1:7006 --cluster-replicas 1 --cluster-yes; sleep 1; done; sleep infinity) & wait $$!"]
    restart: unless-stopped
    stop_grace_period: 1m
    network_mode: service:redis-cluster-network
    depends_on:
      redis-cluster-network: {condition: service_healthy, restart: true}
    healthcheck:
      test: ["CMD", "sh", "-c", "redis-cli -p 7001 cluster info | grep -q cluster_state:ok"]
      interval: 2s
      timeout: 5s
      start_period: 2m

volumes:
  rabbitmq-1:
  rabbitmq-2:
  rabbitmq-3:
  activemq-1:
  rocketmq-namesrv:
  rocketmq-1:
  rocketmq-2:
  redis-1:
  redis-2:
  redis-sentinel-1:
  redis-sentinel-2:
  redis-sentinel-3:
  redis-cluster-1:
  redis-cluster-2:
  redis-cluster-3:
  redis-cluster-4:
  redis-cluster-5:
  redis-cluster-6:
