import jakarta.jms.BytesMessage;
import jakarta.jms.Connection;
import jakarta.jms.Destination;
import jakarta.jms.JMSException;
import jakarta.jms.MapMessage;
import jakarta.jms.Message;
import jakarta.jms.ObjectMessage;
import jakarta.jms.Session;
import jakarta.jms.StreamMessage;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import org.apache.activemq.ActiveMQConnection;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.command.ActiveMQMessage;

public class ActiveMQ extends Neighbour {
    private final Connection connection;
    private final Session session;

    public ActiveMQ(String url) throws Exception {
        // Without these two the ID generator briefly listens on every interface.
        System.setProperty("activemq.idgenerator.hostname", "localhost");
        System.setProperty("activemq.idgenerator.localport", "1");
        var factory = new ActiveMQConnectionFactory(url);
        factory.setTrustedPackages(List.of("java.lang", "java.util"));
        connection = factory.createConnection();
        connection.start();
        session = connection.createSession();
    }

    private Destination destination(Request request) throws JMSException {
        if (request.topic == null) return session.createQueue(request.queue);
        if (request.queue == null) return session.createTopic("VirtualTopic." + request.topic);
        return session.createQueue("Consumer." + request.queue + ".VirtualTopic." + request.topic);
    }

    @Override
    void declare(Request request) throws Exception {
        session.createConsumer(destination(request)).close();
    }

    @Override
    void send(Request request) throws Exception {
        ((ActiveMQConnection) connection).setUseCompression(request.kind.startsWith("compressed"));
        Message message = create(request);
        message.setJMSType(request.key);
        if (request.id != null) message.setStringProperty("unimq_id", request.id);
        for (var header : request.headers.entrySet()) message.setStringProperty(header.getKey(), header.getValue());
        if (request.kind.equals("typed")) {
            message.setIntProperty("int", 7);
            message.setLongProperty("long", 1L << 40);
            message.setDoubleProperty("double", 96.5);
            message.setBooleanProperty("flag", true);
        }
        try (var producer = session.createProducer(destination(request))) {
            producer.setDisableMessageID(request.id == null);
            producer.send(message);
        }
    }

    private Message create(Request request) throws JMSException {
        String text = new String(request.bytes(), StandardCharsets.UTF_8);
        switch (request.kind) {
            case "bytes", "compressed bytes":
                var bytes = session.createBytesMessage();
                bytes.writeBytes(request.bytes());
                return bytes;
            case "map":
                var map = session.createMapMessage();
                map.setString("content", text);
                return map;
            case "stream":
                var stream = session.createStreamMessage();
                stream.writeString(text);
                return stream;
            case "object":
                return session.createObjectMessage(new ArrayList<>(List.of(text)));
            default:
                return session.createTextMessage(text);
        }
    }

    @Override
    AutoCloseable listen(Request request) throws Exception {
        Session own = connection.createSession();
        String test = request.headers.get("test");
        String selector = test == null ? null : "test = '" + test + "'";
        own.createConsumer(destination(request), selector).setMessageListener(message -> {
            try {
                var properties = ((ActiveMQMessage) message).getProperties();
                String id = message.getStringProperty("unimq_id");
                saw(content(message), id, message.getJMSType(), properties, message.getClass().getSimpleName());
            } catch (Exception error) {
                error.printStackTrace();
            }
        });
        return own;
    }

    private static byte[] content(Message message) throws JMSException {
        if (message instanceof BytesMessage bytes) {
            var body = new byte[(int) bytes.getBodyLength()];
            bytes.readBytes(body);
            return body;
        }
        Object content = message instanceof MapMessage map ? map.getString("content")
            : message instanceof StreamMessage stream ? stream.readString()
            : message instanceof ObjectMessage object ? ((List<?>) object.getObject()).get(0)
            : message.getBody(String.class);
        return String.valueOf(content).getBytes(StandardCharsets.UTF_8);
    }
}
