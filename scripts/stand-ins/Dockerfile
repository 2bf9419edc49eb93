# Each stand-in has the user, folders, variables and entry point of its maker's image, as far as a
# recipe could depend on them. docs/containers.md lists the sources.

FROM unimq-stand-in/base AS redis
RUN echo redis:x:999:999::/home/redis:/bin/sh >>/etc/passwd && echo redis:x:999: >>/etc/group \
    && mkdir /data && chown redis:redis /data
VOLUME /data
WORKDIR /data
ENTRYPOINT ["step-down", "redis", "/data"]

FROM unimq-stand-in/base AS rabbitmq
RUN echo rabbitmq:x:999:999::/var/lib/rabbitmq:/bin/sh >>/etc/passwd && echo rabbitmq:x:999: >>/etc/group \
    && mkdir -p /var/lib/rabbitmq /var/log/rabbitmq /etc/rabbitmq/conf.d \
    && printf 'loopback_users.guest = false\nlog.console = true\n' >/etc/rabbitmq/conf.d/10-defaults.conf \
    && chown -R rabbitmq:rabbitmq /var/lib/rabbitmq /var/log/rabbitmq /etc/rabbitmq
ENV PATH=/opt/rabbitmq/sbin:/usr/lib/erlang/bin:$PATH HOME=/var/lib/rabbitmq LANG=C.UTF-8 RUNNING_UNDER_SYSTEMD=true
VOLUME /var/lib/rabbitmq
ENTRYPOINT ["step-down", "rabbitmq", "/var/lib/rabbitmq"]

# The options are not the makers'. No server here lives long enough to repay Java's optimizer.
FROM unimq-stand-in/base AS java
ENV PATH=/opt/java/openjdk/bin:$PATH JAVA_TOOL_OPTIONS="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"

FROM java AS activemq-classic
ENV PATH=$PATH:/opt/apache-activemq/bin ACTIVEMQ_HOME=/opt/apache-activemq

FROM activemq-classic AS activemq
RUN echo activemq:x:999:999::/home/activemq:/bin/sh >>/etc/passwd && echo activemq:x:999: >>/etc/group \
    && chown -R activemq:activemq $ACTIVEMQ_HOME
USER activemq
ENTRYPOINT ["activemq-entry-point"]

FROM java AS rocketmq
RUN echo rocketmq:x:3000:3000::/home/rocketmq:/bin/bash >>/etc/passwd && echo rocketmq:x:3000: >>/etc/group \
    && chown rocketmq:rocketmq /home/rocketmq && chmod 750 /home/rocketmq
ENV ROCKETMQ_HOME=/home/rocketmq/rocketmq-stand-in
USER rocketmq
WORKDIR $ROCKETMQ_HOME/bin
