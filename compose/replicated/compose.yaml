# Written by scripts/write_compose.py, as are the folders beside it. See docs/containers.md.
#
#   docker compose --profile NAME [--profile NAME...] up --wait
#
# rabbitmq: amqp://guest:guest@127.0.0.1:5672,127.0.0.1:5673,127.0.0.1:5674
# activemq: stomp://127.0.0.1:61613,127.0.0.1:61614
# rocketmq: rocketmq://127.0.0.1:9876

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
    environment: ["RABBITMQ_NODENAME=rabbit1@localhost", "RABBITMQ_DIST_PORT=4371", "RABBITMQ_ENABLED_PLUGINS_FILE=/etc/unimq/enabled_plugins"]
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
    environment: ["RABBITMQ_NODENAME=rabbit2@localhost", "RABBITMQ_DIST_PORT=4372", "RABBITMQ_ENABLED_PLUGINS_FILE=/etc/unimq/enabled_plugins"]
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
    environment: ["RABBITMQ_NODENAME=rabbit3@localhost", "RABBITMQ_DIST_PORT=4373", "RABBITMQ_ENABLED_PLUGINS_FILE=/etc/unimq/enabled_plugins"]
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

volumes:
  rabbitmq-1:
  rabbitmq-2:
  rabbitmq-3:
  activemq-1:
  rocketmq-namesrv:
  rocketmq-1:
  rocketmq-2:
