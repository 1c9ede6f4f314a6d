import java.net.InetSocketAddress;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;
import org.apache.hadoop.conf.Configuration;
import org.apache.iceberg.Table;
import org.apache.iceberg.data.IcebergGenerics;
import org.apache.iceberg.data.Record;
import org.apache.iceberg.hadoop.HadoopTables;
import org.apache.iceberg.jdbc.JdbcCatalog;
import org.apache.iceberg.rest.RESTCatalogAdapter;
import org.apache.iceberg.rest.RESTCatalogServlet;
import org.apache.iceberg.util.JsonUtil;
import org.eclipse.jetty.ee10.servlet.ServletContextHandler;
import org.eclipse.jetty.server.Server;

/**
 * Iceberg's Java library for the tests. `serve PORT KEY=VALUE...` is a REST catalog on loopback. `read LOCATION...` prints
 * each table's rows as a line of JSON, with every value as text. A location is a metadata file or a hadoop table's folder.
 */
public class Lake {
  public static void main(String[] arguments) throws Exception {
    List<String> rest = Arrays.asList(arguments).subList(1, arguments.length);
    if (arguments[0].equals("serve")) {
      serve(Integer.parseInt(rest.get(0)), rest.subList(1, rest.size()));
      return;
    }
    for (String location : rest) {
      print(new HadoopTables(new Configuration()).load(location));
    }
  }

  static void serve(int port, List<String> pairs) throws Exception {
    var catalog = new JdbcCatalog();
    catalog.initialize("lake", pairs.stream().map(pair -> pair.split("=", 2)).collect(Collectors.toMap(pair -> pair[0], pair -> pair[1])));
    var routes = new ServletContextHandler();
    routes.addServlet(new RESTCatalogServlet(new RESTCatalogAdapter(catalog)), "/*");
    var server = new Server(new InetSocketAddress("127.0.0.1", port));
    server.setHandler(routes);
    server.start();
  }

  static void print(Table table) throws Exception {
    var rows = new java.util.ArrayList<Map<String, String>>();
    try (var records = IcebergGenerics.read(table).build()) {
      for (Record record : records) {
        var row = new HashMap<String, String>();
        table.schema().columns().forEach(column -> row.put(column.name(), java.util.Objects.toString(record.getField(column.name()), null)));
        rows.add(row);
      }
    }
    System.out.println(JsonUtil.mapper().writeValueAsString(rows));
  }
}
