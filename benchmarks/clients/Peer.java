import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.locks.LockSupport;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageRequestMode;

/** Reads lines of "WORK COUNT RATE TOPIC GROUP MODE", and answers each with its figures. */
public class Peer {
    static final int SIZE = 1024, BATCH = 100;
    static final DefaultMQProducer producer = new DefaultMQProducer("peer");
    static volatile long began, cpuAtStart;

    public static void main(String[] arguments) throws Exception {
        producer.setNamesrvAddr(arguments[0]);
        producer.setSendMsgTimeout(30_000);
        producer.start();
        var input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; ) {
            String[] words = line.split(" ");
            int count = Integer.parseInt(words[1]);
            switch (words[0]) {
                case "single" -> single(words[3], count, Integer.parseInt(words[2]));
                case "bulk" -> bulk(words[3], count);
                default -> consume(words[3], words[4], words[5].equals("pop"), count, words[0].equals("latency"));
            }
        }
        System.exit(0);
    }

    static long cpu() {
        return ProcessHandle.current().info().totalCpuDuration().orElseThrow().toNanos();
    }

    static void startClock() {
        cpuAtStart = cpu();
        began = System.nanoTime();
    }

    static String figures(int count) {
        return count * 1e9 / (System.nanoTime() - began) + " " + (cpu() - cpuAtStart) / 1e3 / count;
    }

    /** With a rate, each body holds its scheduled time. */
    static void single(String topic, int count, int rate) throws Exception {
        producer.fetchPublishMessageQueues(topic);
        startClock();
        for (int n = 0; n < count; n++) {
            long due = rate == 0 ? 0 : began + n * 1_000_000_000L / rate;
            while (System.nanoTime() < due) LockSupport.parkNanos(due - System.nanoTime());
            producer.send(new Message(topic, ByteBuffer.allocate(SIZE).putLong(due).array()));
        }
        System.out.println(figures(count));
    }

    static void bulk(String topic, int count) throws Exception {
        producer.fetchPublishMessageQueues(topic);
        byte[] body = new byte[SIZE];
        startClock();
        for (int sent = 0; sent < count; sent += BATCH) {
            var batch = new ArrayList<Message>();
            for (int n = sent; n < Math.min(count, sent + BATCH); n++) batch.add(new Message(topic, body));
            producer.send(batch);
        }
        System.out.println(figures(count));
    }

    static void consume(String topic, String group, boolean pop, int count, boolean latency) throws Exception {
        var consumer = new DefaultMQPushConsumer(group);
        consumer.setNamesrvAddr(producer.getNamesrvAddr());
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.subscribe(topic, "*");
        if (pop) {
            var api = producer.getDefaultMQProducerImpl().getMqClientFactory().getMQClientAPIImpl();
            for (var broker : api.getTopicRouteInfoFromNameServer(topic, 5000).getBrokerDatas()) {
                api.setMessageRequestMode(broker.selectBrokerAddr(), topic, group, MessageRequestMode.POP, 0, 5000);
            }
            consumer.setClientRebalance(false);
        }
        var seen = new AtomicInteger();
        var done = new CountDownLatch(count);
        long[] delays = new long[count];
        consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            for (var message : messages) {
                int number = seen.getAndIncrement();
                if (number == 0) {
                    startClock();
                    if (latency) System.out.println("ready");
                } else if (latency && number < count) {
                    delays[number] = System.nanoTime() - ByteBuffer.wrap(message.getBody()).getLong();
                }
                done.countDown();
            }
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        consumer.start();
        done.await();
        String answer = figures(count - 1);
        consumer.shutdown();
        Arrays.sort(delays);
        System.out.println(latency ? delays[count / 2] / 1e6 : answer);
    }
}
