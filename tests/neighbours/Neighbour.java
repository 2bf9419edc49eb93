import com.google.gson.Gson;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;

/** A Java service that answers each line of JSON on its input with one line. */
public abstract class Neighbour {
    static class Request {
        String action, topic, queue, kind = "", key = "", id, body = "", master;
        Map<String, String> headers = Map.of();
        int count = 1;

        byte[] bytes() {
            return HexFormat.of().parseHex(body);
        }
    }

    record Seen(String body, String id, String key, Map<String, String> headers, String detail) {}

    private final BlockingQueue<Seen> seen = new LinkedBlockingQueue<>();

    abstract void send(Request request) throws Exception;

    /** Consume with the client library, pass each message to `saw`, and return how to stop. */
    abstract AutoCloseable listen(Request request) throws Exception;

    abstract void declare(Request request) throws Exception;

    void saw(byte[] body, String id, String key, Map<String, ?> headers, String detail) {
        var texts = new TreeMap<String, String>();
        headers.forEach((name, value) -> texts.put(name, String.valueOf(value)));
        seen.add(new Seen(HexFormat.of().formatHex(body), id, key, texts, detail));
    }

    private List<Seen> read(Request request) throws Exception {
        var taken = new ArrayList<Seen>();
        seen.clear();
        try (var consumer = listen(request)) {
            while (taken.size() < request.count) {
                Seen next = seen.poll(30, TimeUnit.SECONDS);
                if (next == null) throw new IllegalStateException("only these arrived: " + taken);
                taken.add(next);
            }
        }
        return taken;
    }

    public static void main(String[] args) {
        var answers = new PrintStream(System.out, true, StandardCharsets.UTF_8);
        System.setOut(System.err); // a library's output must not be taken for an answer
        try (var lines = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8))) {
            var neighbour = (Neighbour) Class.forName(args[0]).getConstructor(String.class).newInstance(args[1]);
            var json = new Gson();
            for (String line; (line = lines.readLine()) != null; ) {
                answers.println(json.toJson(neighbour.answer(json.fromJson(line, Request.class))));
            }
        } catch (Throwable error) {
            error.printStackTrace();
        }
        Runtime.getRuntime().halt(0); // the client's threads would outlive the tests
    }

    private Map<String, ?> answer(Request request) {
        try {
            switch (request.action) {
                case "send" -> send(request);
                case "declare" -> declare(request);
                default -> {
                    return Map.of("seen", read(request));
                }
            }
            return Map.of();
        } catch (Exception error) {
            return Map.of("error", error + ", caused by " + error.getCause());
        }
    }
}
