import java.io.IOException;
import java.lang.reflect.Field;
import java.net.Socket;
import org.apache.rocketmq.broker.BrokerController;
import org.apache.rocketmq.broker.BrokerStartup;
import org.apache.rocketmq.common.utils.NetworkUtil;
import org.apache.rocketmq.store.DefaultMessageStore;
import org.apache.rocketmq.store.ha.DefaultHAService;

/** Runs a stock broker without its replica port. */
public class Launcher {
    public static void main(String[] args) {
        try {
            BrokerController broker = BrokerStartup.createBrokerController(args);
            closeReplicaPort((DefaultMessageStore) broker.getMessageStore());
            awaitNameServer(broker.getBrokerConfig().getNamesrvAddr());
            BrokerStartup.start(broker);
        } catch (Throwable error) {
            error.printStackTrace();
            Runtime.getRuntime().halt(1); // the threads of a half-started broker would keep the JVM alive
        }
    }

    /** That port listens on every interface, asks for no password and has no setting. */
    static void closeReplicaPort(DefaultMessageStore store) throws ReflectiveOperationException {
        Field service = DefaultMessageStore.class.getDeclaredField("haService");
        service.setAccessible(true);
        service.set(store, new DefaultHAService() {
            @Override public void start() {}
            @Override public void shutdown() {}
        });
    }

    /** Both boot at once, and a broker whose first registration fails waits 10 s for the next. */
    static void awaitNameServer(String address) throws InterruptedException {
        while (true) {
            try (Socket probe = new Socket()) {
                probe.connect(NetworkUtil.string2SocketAddress(address));
                return;
            } catch (IOException notYet) {
                Thread.sleep(50);
            }
        }
    }
}
