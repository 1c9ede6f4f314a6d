import java.nio.file.Files;
import java.nio.file.Path;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.apache.flink.api.common.JobStatus;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.api.TableResult;

/** Runs a Flink SQL script on a cluster in this process, on loopback. A blank line follows each statement. */
public class Flink {
  private static final Pattern SET = Pattern.compile("SET '([^']+)' = '([^']*)'");

  public static void main(String[] arguments) throws Exception {
    Configuration settings = new Configuration();
    settings.setString("execution.target", "local");
    settings.setString("rest.bind-port", "0");
    settings.setString("execution.checkpointing.dir", Path.of("checkpoints").toAbsolutePath().toUri().toString());
    settings.setString("restart-strategy.type", "none");
    String hosts = "rest.address rest.bind-address jobmanager.rpc.address jobmanager.bind-host taskmanager.host taskmanager.bind-host";
    for (String key : hosts.split(" ")) {
      settings.setString(key, "127.0.0.1");
    }
    TableEnvironment tables = TableEnvironment.create(settings);
    for (String statement : Files.readString(Path.of(arguments[0])).split(";\n\n")) {
      Matcher set = SET.matcher(statement);
      if (set.find()) {
        tables.getConfig().set(set.group(1), set.group(2));
        continue;
      }
      TableResult result = tables.executeSql(statement);
      if (result.getJobClient().isPresent()) {
        while (result.getJobClient().get().getJobStatus().get().ordinal() < JobStatus.RUNNING.ordinal()) {
          Thread.sleep(20);
        }
        System.out.println("the job is running");
        result.await();
      }
    }
    System.exit(0);
  }
}
