import java.io.FileInputStream;
import java.net.URI;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.KeyFactory;
import java.security.KeyStore;
import java.security.cert.Certificate;
import java.security.cert.CertificateFactory;
import java.security.spec.PKCS8EncodedKeySpec;
import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.Set;
import javax.net.ssl.KeyManager;
import javax.net.ssl.KeyManagerFactory;
import javax.net.ssl.TrustManager;
import javax.net.ssl.TrustManagerFactory;
import org.apache.activemq.broker.BrokerFactory;
import org.apache.activemq.broker.BrokerPlugin;
import org.apache.activemq.broker.BrokerService;
import org.apache.activemq.broker.SslContext;
import org.apache.activemq.broker.TransportConnector;
import org.apache.activemq.security.SimpleAuthenticationPlugin;
import org.springframework.beans.BeanWrapperImpl;

/**
 * Runs the broker that server.py describes in the working directory. The jars have no main class.
 * The argument is the file with this node's connectors.
 */
public class Launcher {
    public static void main(String[] args) {
        System.err.println("Process " + ProcessHandle.current().pid() + " begins");
        try {
            BrokerService broker = configure(read(args[0]));
            broker.start();
            broker.waitUntilStopped();
        } catch (Throwable error) {
            error.printStackTrace();
            Runtime.getRuntime().halt(1); // the threads of a half-started broker would keep the JVM alive
        }
    }

    static BrokerService configure(Properties launcher) throws Exception {
        BrokerService broker = BrokerFactory.createBroker(new URI("xbean:file:activemq.xml"));
        broker.setUseShutdownHook(true);
        new BeanWrapperImpl(broker).setPropertyValues(read("settings.properties"));
        if (launcher.containsKey("user")) {
            // Not setUsers, whose groups would need the jar activemq-jaas.
            var plugin = new SimpleAuthenticationPlugin();
            plugin.setUserPasswords(Map.of(launcher.getProperty("user"), launcher.getProperty("password")));
            plugin.setUserGroups(Map.of(launcher.getProperty("user"), Set.of()));
            broker.setPlugins(new BrokerPlugin[] {plugin});
        }
        if (Files.exists(Path.of("keyfile.pem"))) {
            broker.setSslContext(new SslContext(keyManagers(), trustManagers(), null));
        }
        for (String name : List.of("openwire", "stomp")) {
            // As activemq.xml does it. Given a URI, addConnector binds at once, and a standby would listen.
            var connector = new TransportConnector();
            connector.setName(name);
            connector.setUri(new URI(launcher.getProperty(name)));
            broker.addConnector(connector);
        }
        return broker;
    }

    static Properties read(String file) throws Exception {
        Properties properties = new Properties();
        try (var input = new FileInputStream(file)) {
            properties.load(input);
        }
        return properties;
    }

    static KeyManager[] keyManagers() throws Exception {
        Certificate[] chain = certificates("certfile.pem");
        byte[] der = Base64.getMimeDecoder().decode(Files.readString(Path.of("keyfile.pem")).replaceAll("-----.*-----", ""));
        var key = KeyFactory.getInstance(chain[0].getPublicKey().getAlgorithm()).generatePrivate(new PKCS8EncodedKeySpec(der));
        KeyStore store = emptyStore();
        store.setKeyEntry("broker", key, new char[0], chain);
        var factory = KeyManagerFactory.getInstance(KeyManagerFactory.getDefaultAlgorithm());
        factory.init(store, new char[0]);
        return factory.getKeyManagers();
    }

    static TrustManager[] trustManagers() throws Exception {
        KeyStore store = emptyStore();
        for (Certificate authority : certificates("cafile.pem")) {
            store.setCertificateEntry("authority" + store.size(), authority);
        }
        var factory = TrustManagerFactory.getInstance(TrustManagerFactory.getDefaultAlgorithm());
        factory.init(store);
        return factory.getTrustManagers();
    }

    static Certificate[] certificates(String file) throws Exception {
        try (var input = new FileInputStream(file)) {
            return CertificateFactory.getInstance("X.509").generateCertificates(input).toArray(new Certificate[0]);
        }
    }

    static KeyStore emptyStore() throws Exception {
        KeyStore store = KeyStore.getInstance("JKS");
        store.load(null, null);
        return store;
    }
}
