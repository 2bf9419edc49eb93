import java.util.Arrays;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.hook.SendMessageContext;
import org.apache.rocketmq.client.hook.SendMessageHook;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.compression.CompressionType;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageAccessor;
import org.apache.rocketmq.common.message.MessageQueue;

public class RocketMQ extends Neighbour implements SendMessageHook {
    private final String nameServer;
    private final DefaultMQProducer producer = new DefaultMQProducer("java");
    private String kind;

    public RocketMQ(String address) throws Exception {
        nameServer = address;
        System.setProperty("rocketmq.client.rebalance.waitInterval", "500");
        producer.setNamesrvAddr(nameServer);
        producer.setSendMsgTimeout(30_000);
        producer.getDefaultMQProducerImpl().registerSendMessageHook(this);
        producer.start();
    }

    /** Two queues on every master, where unimq would make eight. */
    @Override
    void declare(Request request) throws Exception {
        producer.createTopic("TBW102", request.topic, 2, null);
    }

    @Override
    void send(Request request) throws Exception {
        kind = request.kind;
        var message = new Message(request.topic, request.key, request.bytes());
        request.headers.forEach(message::putUserProperty);
        if (request.id != null) MessageAccessor.putProperty(message, "UNIQ_KEY", request.id);
        producer.setCompressType(CompressionType.of(kind.matches("(lz4|zstd).*") ? kind.split(" ")[0] : "zlib"));
        // One queue, so that a marker arrives last.
        producer.send(message, new MessageQueue(request.topic, request.master == null ? "broker-a" : request.master, 0));
    }

    /** This runs after the client has compressed the body and added an ID. */
    @Override
    public void sendMessageBefore(SendMessageContext context) {
        Message message = context.getMessage();
        byte[] body = message.getBody();
        if (kind.endsWith("cut short")) message.setBody(Arrays.copyOf(body, body.length / 2));
        if (kind.endsWith("garbled")) message.setBody("not compressed".getBytes());
        if (kind.equals("no id")) MessageAccessor.clearProperty(message, "UNIQ_KEY");
    }

    @Override
    public void sendMessageAfter(SendMessageContext context) {}

    @Override
    public String hookName() {
        return "damage";
    }

    @Override
    AutoCloseable listen(Request request) throws Exception {
        var consumer = new DefaultMQPushConsumer(request.queue);
        consumer.setNamesrvAddr(nameServer);
        // A consumer whose first sign-on or share-out is too early would wait 30 s for the next.
        consumer.setHeartbeatBrokerInterval(500);
        consumer.setPollNameServerInterval(500);
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.subscribe(request.topic, request.key.isEmpty() ? "*" : request.key);
        consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            for (var m : messages) saw(m.getBody(), m.getMsgId(), m.getTags(), m.getProperties(), m.getBrokerName());
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        consumer.start();
        return consumer::shutdown;
    }
}
