import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import java.math.BigDecimal;
import java.util.Date;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

public class RabbitMQ extends Neighbour {
    private final Connection connection;

    public RabbitMQ(String url) throws Exception {
        var factory = new ConnectionFactory();
        factory.setUri(url);
        connection = factory.newConnection();
    }

    /** With flags and arguments that unimq never uses. */
    @Override
    void declare(Request request) throws Exception {
        try (Channel channel = connection.createChannel()) {
            if (!request.kind.isEmpty()) {
                channel.exchangeDeclare(request.topic, request.kind, false, false, null);
            }
            if (request.queue != null) {
                channel.queueDeclare(request.queue, true, false, false, Map.of("x-max-priority", 5));
                if (request.topic != null) channel.queueBind(request.queue, request.topic, "#");
            }
        }
    }

    @Override
    void send(Request request) throws Exception {
        var headers = new HashMap<String, Object>(request.headers);
        var properties = new AMQP.BasicProperties.Builder().deliveryMode(2).contentType("application/json");
        switch (request.kind) {
            case "typed" -> headers.putAll(Map.of("int", 7, "long", 1L << 40, "double", 96.5, "flag", true));
            case "amqp" -> {
                headers.put("null", null);
                headers.put("bytes", new byte[] {'a', -1});
                headers.put("decimal", new BigDecimal("-1.50"));
                headers.put("date", new Date(86_400_000));
                headers.put("table", Map.of("list", List.of(1, "é")));
                properties.correlationId("c-1").replyTo("answers");
            }
            case "far date" -> headers.put("date", new Date(Long.MAX_VALUE));
            case "early date" -> headers.put("date", new Date(-86_400_000));
            default -> {}
        }
        properties.messageId(request.id).headers(headers);
        try (Channel channel = connection.createChannel()) {
            channel.confirmSelect();
            String exchange = request.queue == null ? request.topic : "";
            String key = request.queue == null ? request.key : request.queue;
            channel.basicPublish(exchange, key, properties.build(), request.bytes());
            channel.waitForConfirmsOrDie(30_000);
        }
    }

    @Override
    AutoCloseable listen(Request request) throws Exception {
        Channel channel = connection.createChannel();
        channel.basicConsume(request.queue, true, (tag, message) -> {
            var properties = message.getProperties();
            String key = message.getEnvelope().getRoutingKey();
            saw(message.getBody(), properties.getMessageId(), key, properties.getHeaders(), properties.getContentType());
        }, tag -> {});
        return channel;
    }
}
