import java.net.URI;
import org.apache.activemq.broker.BrokerFactory;
import org.apache.activemq.broker.BrokerService;

/** Stands in for bin/activemq.jar, of whose commands it knows `start URI`. */
public class Console {
    public static void main(String[] args) {
        try {
            if (!args[0].equals("start")) {
                throw new IllegalArgumentException(args[0]);
            }
            BrokerService broker = BrokerFactory.createBroker(new URI(args[1]));
            Runtime.getRuntime().addShutdownHook(new Thread(() -> stop(broker)));
            broker.start();
            broker.waitUntilStopped();
        } catch (Throwable error) {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
    }

    static void stop(BrokerService broker) {
        try {
            broker.stop();
        } catch (Exception error) {
            error.printStackTrace();
        }
    }
}
