import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.lang.reflect.Field;
import java.lang.reflect.Method;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Properties;
import java.util.Set;
import java.util.TreeSet;
import org.apache.rocketmq.auth.config.AuthConfig;
import org.apache.rocketmq.broker.BrokerController;
import org.apache.rocketmq.broker.BrokerStartup;
import org.apache.rocketmq.common.BrokerConfig;
import org.apache.rocketmq.remoting.exception.RemotingException;
import org.apache.rocketmq.remoting.netty.NettyClientConfig;
import org.apache.rocketmq.remoting.netty.NettyServerConfig;
import org.apache.rocketmq.store.DefaultMessageStore;
import org.apache.rocketmq.store.config.MessageStoreConfig;
import org.apache.rocketmq.store.ha.DefaultHAService;
import org.apache.rocketmq.store.ha.autoswitch.AutoSwitchHAService;

/** Runs a stock broker on loopback alone, and tells server.py when clients can find it. */
public class Launcher {
    public static void main(String[] args) {
        try {
            // A running broker whose settings are changed rewrites the file, with names that it cannot read.
            if (!Files.exists(Path.of(System.getProperty("user.home"), "store"))) {
                refuseUnknownSettings(Path.of(args[1]));
            }
            BrokerController broker = BrokerStartup.createBrokerController(args);
            if (broker.getBrokerConfig().isEnableControllerMode()) {
                confineReplicaPort(broker);
                awaitTurn(broker);
            } else {
                closeReplicaPort((DefaultMessageStore) broker.getMessageStore());
            }
            BrokerStartup.start(broker);
            // The name server boots at the same time, and the broker's own next try is 10 s away.
            while (!isListed(broker)) {
                Thread.sleep(100);
                // Until a controller has given it a role, it would pass for a master.
                if (!broker.isIsolated()) {
                    broker.registerBrokerAll(true, false, true);
                }
            }
            Files.writeString(Path.of("listed-" + ProcessHandle.current().pid()), "");
            cleanFromTheStart((DefaultMessageStore) broker.getMessageStore());
        } catch (Throwable error) {
            error.printStackTrace();
            Runtime.getRuntime().halt(1); // the threads of a half-started broker would keep the JVM alive
        }
    }

    /** The broker would ignore them, and a test would pass without the setting that it is about. */
    static void refuseUnknownSettings(Path file) throws IOException {
        Properties config = new Properties();
        try (var input = Files.newInputStream(file)) {
            config.load(input);
        }
        Set<String> unknown = new TreeSet<>(config.stringPropertyNames());
        for (Class<?> section : new Class<?>[] {
            BrokerConfig.class, MessageStoreConfig.class, AuthConfig.class,
            NettyServerConfig.class, NettyClientConfig.class,
        }) {
            for (Method method : section.getMethods()) {
                String name = method.getName();
                if (name.startsWith("set")) {
                    unknown.remove(Character.toLowerCase(name.charAt(3)) + name.substring(4));
                }
            }
        }
        if (!unknown.isEmpty()) {
            throw new IllegalArgumentException("unknown broker settings: " + unknown);
        }
    }

    /** That port listens on every interface, asks for no password and has no setting. */
    static void closeReplicaPort(DefaultMessageStore store) throws ReflectiveOperationException, IOException {
        DefaultHAService portless = new DefaultHAService() {
            // This part answers a send that waits for replicas.
            @Override public void start() { groupTransferService.start(); }
            @Override public void shutdown() { groupTransferService.shutdown(); }
        };
        portless.init(store);
        set(DefaultMessageStore.class, "haService", store, portless);
    }

    static void confineReplicaPort(BrokerController broker) throws ReflectiveOperationException {
        var address = new InetSocketAddress(
            InetAddress.getLoopbackAddress(), broker.getMessageStoreConfig().getHaListenPort());
        AutoSwitchHAService confined = new AutoSwitchHAService() {
            @Override public void start() throws Exception {
                set(AcceptSocketService.class, "socketAddressListen", acceptSocketService, address);
                super.start();
            }
        };
        set(DefaultMessageStore.class, "haService", broker.getMessageStore(), confined);
        set(broker.getReplicasManager().getClass(), "haService", broker.getReplicasManager(), confined);
    }

    static void set(Class<?> type, String name, Object owner, Object value) throws ReflectiveOperationException {
        Field field = type.getDeclaredField(name);
        field.setAccessible(true);
        field.set(owner, value);
    }

    /** The first broker to reach the controller is elected, and one that comes before it is up rests for 5 s. */
    static void awaitTurn(BrokerController broker) throws InterruptedException {
        while (!Files.exists(Path.of("turn-" + broker.getNettyServerConfig().getListenPort()))) {
            Thread.sleep(50);
        }
    }

    /** The broker deletes nothing in its first minute, which a test of retention would have to wait for. */
    static void cleanFromTheStart(DefaultMessageStore store) throws Exception {
        int interval = store.getMessageStoreConfig().getCleanResourceInterval();
        if (interval >= new MessageStoreConfig().getCleanResourceInterval()) {
            return;
        }
        while (ManagementFactory.getRuntimeMXBean().getUptime() < 60_000) {
            for (Object part : new Object[] {store, store.getQueueStore()}) {
                for (Method method : part.getClass().getDeclaredMethods()) {
                    if (method.getName().matches("clean(Queue)?FilesPeriodically")) {
                        method.setAccessible(true);
                        method.invoke(part);
                    }
                }
            }
            Thread.sleep(interval);
        }
    }

    static boolean isListed(BrokerController broker) throws Exception {
        try {
            var cluster = broker.getBrokerOuterAPI().getBrokerClusterInfo();
            var listed = cluster.getBrokerAddrTable().get(broker.getBrokerConfig().getBrokerName());
            return listed != null && listed.getBrokerAddrs().containsValue(broker.getBrokerAddr());
        } catch (RemotingException notYet) {
            return false;
        }
    }
}
