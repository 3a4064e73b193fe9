// Runs cells in JShell. Each line of its input is a cell in base64, and gets a line of JSON in the
// file that the argument names.

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.*;
import java.util.*;
import java.util.stream.Collectors;
import jdk.jshell.*;

class Evaluate {
    static final String[] IMPORTED = {
        "io", "math", "net", "nio.file", "time", "util", "util.concurrent", "util.function",
        "util.regex", "util.stream"
    };
    static final JShell SHELL = JShell.builder().executionEngine("local").build();
    static volatile boolean isInterrupted;

    public static void main(String[] arguments) throws IOException {
        var cells = new BufferedReader(new InputStreamReader(System.in));
        var replies = new PrintStream(new FileOutputStream(arguments[0]), true);
        System.setIn(InputStream.nullInputStream());
        sun.misc.Signal.handle(new sun.misc.Signal("INT"), signal -> {
            isInterrupted = true;
            SHELL.stop();
        });
        for (String name : IMPORTED) SHELL.eval("import java." + name + ".*;");
        replies.println("{}");
        for (String line; (line = cells.readLine()) != null; ) {
            String reply = run(new String(Base64.getDecoder().decode(line), UTF_8));
            System.out.flush();
            System.err.flush();
            replies.println(reply);
        }
    }

    // The cell's value is that of its last snippet, if that is an expression.
    static String run(String rest) {
        String value = null;
        isInterrupted = false;
        while (!rest.isBlank()) {
            var next = SHELL.sourceCodeAnalysis().analyzeCompletion(rest);
            if (next.completeness() == SourceCodeAnalysis.Completeness.EMPTY) break;
            boolean isWhole = next.source() != null;
            for (SnippetEvent event : SHELL.eval(isWhole ? next.source() : rest)) {
                // The others are about earlier snippets that this one has replaced.
                if (event.causeSnippet() != null) continue;
                if (event.exception() != null) return thrown(event.exception());
                if (event.status() == Snippet.Status.REJECTED) return rejected(event.snippet());
                var kind = event.snippet().subKind();
                boolean isExpression = kind == Snippet.SubKind.TEMP_VAR_EXPRESSION_SUBKIND
                    || kind == Snippet.SubKind.VAR_VALUE_SUBKIND;
                value = isExpression ? event.value() : null;
            }
            if (isInterrupted) return error("InterruptedException", "", "");
            rest = isWhole ? next.remaining() : "";
        }
        return value == null ? "{}" : "{\"data\":{\"text/plain\":" + quote(value) + "}}";
    }

    static String thrown(JShellException exception) {
        String name = "UnresolvedReference", message = Objects.toString(exception.getMessage(), "");
        if (exception instanceof EvalException inCell) name = inCell.getExceptionClassName();
        var trace = new StringBuilder(name + ": " + message);
        for (var frame : exception.getStackTrace()) trace.append("\n\tat ").append(frame);
        return error(name, message, trace.toString());
    }

    static String rejected(Snippet snippet) {
        String message = SHELL.diagnostics(snippet)
            .map(diagnostic -> diagnostic.getMessage(Locale.ENGLISH))
            .collect(Collectors.joining("\n"));
        return error("CompilationError", message, snippet.source() + "\n" + message);
    }

    static String error(String name, String message, String trace) {
        String form = "{\"error\":{\"ename\":%s,\"evalue\":%s,\"traceback\":[%s]}}";
        return form.formatted(quote(name), quote(message), quote(trace));
    }

    static String quote(String text) {
        var json = new StringBuilder("\"");
        for (char unit : text.toCharArray()) {
            boolean isPlain = unit >= ' ' && unit <= '~' && unit != '"' && unit != '\\';
            json.append(isPlain ? String.valueOf(unit) : "\\u" + HexFormat.of().toHexDigits(unit));
        }
        return json.append('"').toString();
    }
}
