import java.net.URI;
import org.apache.activemq.broker.BrokerFactory;
import org.apache.activemq.broker.BrokerService;

/** Runs the broker at a configuration URI. The jars have no main class. */
public class Console {
    public static void main(String[] args) {
        try {
            BrokerService broker = BrokerFactory.createBroker(new URI(args[0]));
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
