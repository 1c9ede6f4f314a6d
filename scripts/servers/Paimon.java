import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.math.BigDecimal;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HexFormat;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.stream.IntStream;
import org.apache.paimon.Snapshot;
import org.apache.paimon.append.AppendCompactCoordinator;
import org.apache.paimon.append.AppendCompactTask;
import org.apache.paimon.catalog.Catalog;
import org.apache.paimon.catalog.CatalogContext;
import org.apache.paimon.catalog.CatalogFactory;
import org.apache.paimon.catalog.Identifier;
import org.apache.paimon.data.BinaryString;
import org.apache.paimon.data.DataGetters;
import org.apache.paimon.data.Decimal;
import org.apache.paimon.data.GenericArray;
import org.apache.paimon.data.GenericMap;
import org.apache.paimon.data.GenericRow;
import org.apache.paimon.data.InternalArray;
import org.apache.paimon.data.InternalMap;
import org.apache.paimon.data.InternalRow;
import org.apache.paimon.data.Timestamp;
import org.apache.paimon.disk.IOManager;
import org.apache.paimon.manifest.BucketEntry;
import org.apache.paimon.manifest.ManifestEntry;
import org.apache.paimon.operation.BaseAppendFileStoreWrite;
import org.apache.paimon.options.ExpireConfig;
import org.apache.paimon.options.Options;
import org.apache.paimon.predicate.Predicate;
import org.apache.paimon.predicate.PredicateBuilder;
import org.apache.paimon.schema.Schema;
import org.apache.paimon.schema.SchemaChange;
import org.apache.paimon.shade.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.paimon.shade.jackson2.com.fasterxml.jackson.databind.ObjectMapper;
import org.apache.paimon.table.BucketMode;
import org.apache.paimon.table.FileStoreTable;
import org.apache.paimon.table.sink.BatchTableCommit;
import org.apache.paimon.table.sink.BatchTableWrite;
import org.apache.paimon.table.sink.BatchWriteBuilder;
import org.apache.paimon.table.sink.CommitMessage;
import org.apache.paimon.table.source.ReadBuilder;
import org.apache.paimon.types.ArrayType;
import org.apache.paimon.types.DataType;
import org.apache.paimon.types.DataTypeJsonParser;
import org.apache.paimon.types.DecimalType;
import org.apache.paimon.types.MapType;
import org.apache.paimon.types.RowKind;
import org.apache.paimon.types.RowType;
import org.apache.paimon.utils.InternalRowUtils;

/**
 * Works on Paimon tables for paimon.py: a line of JSON on stdin is a request, and one on stdout is its answer.
 *
 * <p>Floats and decimals travel as text, bytes as hex, dates as days, times as milliseconds, timestamps as
 * microseconds, maps as lists of pairs, and rows as lists.
 */
public class Paimon {
  private static final ObjectMapper JSON = new ObjectMapper();

  public static void main(String[] arguments) throws Exception {
    PrintStream answers = new PrintStream(System.out, true, StandardCharsets.UTF_8);
    // What a library prints must not pass for an answer.
    System.setOut(System.err);
    BufferedReader requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line; (line = requests.readLine()) != null; ) {
      Map<String, Object> answer = new LinkedHashMap<>();
      try {
        answer.put("result", answer(JSON.readTree(line)));
      } catch (Exception error) {
        StringWriter trace = new StringWriter();
        error.printStackTrace(new PrintWriter(trace));
        answer.put("error", trace.toString());
      }
      answers.println(JSON.writeValueAsString(answer));
    }
    System.exit(0);
  }

  private static Object answer(JsonNode request) throws Exception {
    // Other processes change the tables between requests.
    Options options = Options.fromMap(Map.of("warehouse", request.get("warehouse").asText(), "cache-enabled", "false"));
    Identifier name = Identifier.fromString(request.get("table").asText());
    String action = request.get("action").asText();
    try (Catalog catalog = CatalogFactory.createCatalog(CatalogContext.create(options))) {
      if (action.equals("exists")) {
        return exists(catalog, name);
      }
      if (action.equals("create")) {
        catalog.createDatabase(name.getDatabaseName(), true);
        catalog.createTable(name, schema(request), false);
        return null;
      }
      FileStoreTable table = (FileStoreTable) catalog.getTable(name);
      switch (action) {
        case "fields":
          return fields(table);
        case "read":
          return read(table, request.get("where"));
        case "describe":
          return describe(table);
        case "expire":
          return expire(table, request.get("keep").asInt());
        case "set":
          catalog.alterTable(name, SchemaChange.setOption(request.get("key").asText(), request.get("value").asText()), false);
          return null;
        case "reset":
          catalog.alterTable(name, SchemaChange.removeOption(request.get("key").asText()), false);
          return null;
        case "add-column":
          DataType type = DataTypeJsonParser.parseDataType(request.get("type"));
          catalog.alterTable(name, SchemaChange.addColumn(request.get("column").asText(), type), false);
          return null;
        case "drop":
          catalog.dropTable(name, false);
          return null;
        case "roll-back":
          table.rollbackTo(request.get("snapshot").asLong());
          return null;
        case "write":
          write(table, table.newBatchWriteBuilder(), request.get("rows"), RowKind.fromShortString(request.get("kind").asText()));
          return null;
        case "overwrite":
          write(table, table.newBatchWriteBuilder().withOverwrite(), request.get("rows"), RowKind.INSERT);
          return null;
        case "truncate":
          try (BatchTableCommit commit = table.newBatchWriteBuilder().newCommit()) {
            commit.truncateTable();
          }
          return null;
        case "compact":
          compact(table.copy(Map.of("write-only", "false")));
          return null;
        default:
          throw new IllegalArgumentException("unknown action: " + action);
      }
    }
  }

  private static boolean exists(Catalog catalog, Identifier name) {
    try {
      catalog.getTable(name);
      return true;
    } catch (Catalog.TableNotExistException missing) {
      return false;
    }
  }

  private static Schema schema(JsonNode request) {
    Schema.Builder schema = Schema.newBuilder();
    AtomicInteger ids = new AtomicInteger(-1);
    request.get("columns").fields().forEachRemaining(
        column -> schema.column(column.getKey(), DataTypeJsonParser.parseDataType(column.getValue(), ids)));
    request.get("options").fields().forEachRemaining(option -> schema.option(option.getKey(), option.getValue().asText()));
    schema.primaryKey(JSON.convertValue(request.get("primary_keys"), String[].class));
    schema.partitionKeys(JSON.convertValue(request.get("partition_keys"), String[].class));
    return schema.build();
  }

  private static JsonNode fields(FileStoreTable table) throws Exception {
    return JSON.readTree(table.schema().toString()).get("fields");
  }

  private static Object read(FileStoreTable table, JsonNode where) throws Exception {
    RowType type = table.rowType();
    PredicateBuilder builder = new PredicateBuilder(type);
    List<Predicate> filters = new ArrayList<>();
    where.fields().forEachRemaining(column -> {
      int index = type.getFieldIndex(column.getKey());
      Object value = fromJson(column.getValue(), type.getTypeAt(index));
      filters.add(value == null ? builder.isNull(index) : builder.equal(index, value));
    });
    ReadBuilder read = table.newReadBuilder().withFilter(filters);
    List<Object> rows = new ArrayList<>();
    // Without executeFilter, a filter only skips files and pages.
    read.newRead().executeFilter().createReader(read.newScan().plan()).forEachRemaining(row -> rows.add(rowToJson(row, type)));
    return Map.of("fields", fields(table), "rows", rows);
  }

  private static Object describe(FileStoreTable table) throws Exception {
    List<JsonNode> snapshots = new ArrayList<>();
    for (Snapshot snapshot : table.snapshotManager().safelyGetAllSnapshots()) {
      snapshots.add(JSON.readTree(snapshot.toJson()));
    }
    List<Object> files = new ArrayList<>();
    for (ManifestEntry entry : table.store().newScan().plan().files()) {
      files.add(Map.of(
          "path", table.store().pathFactory().relativeBucketPath(entry.partition(), entry.bucket()) + "/" + entry.fileName(),
          "bucket", entry.bucket(),
          "level", entry.level(),
          "rows", entry.file().rowCount(),
          "schema_id", entry.file().schemaId(),
          "min_sequence", entry.file().minSequenceNumber(),
          "max_sequence", entry.file().maxSequenceNumber()));
    }
    return Map.of("schema", JSON.readTree(table.schema().toString()), "snapshots", snapshots, "files", files);
  }

  private static int expire(FileStoreTable table, int keep) {
    ExpireConfig.Builder config = ExpireConfig.builder().snapshotRetainMin(keep).snapshotRetainMax(keep);
    config.snapshotTimeRetain(Duration.ZERO).snapshotMaxDeletes(Integer.MAX_VALUE);
    return table.newExpireSnapshots().config(config.build()).expire();
  }

  private static void write(FileStoreTable table, BatchWriteBuilder builder, JsonNode rows, RowKind kind) throws Exception {
    try (IOManager spill = spill(); BatchTableWrite write = builder.newWrite()) {
      write.withIOManager(spill);
      for (JsonNode values : rows) {
        GenericRow row = (GenericRow) fromJson(values, table.rowType());
        row.setRowKind(kind);
        write.write(row);
      }
      commit(builder, write.prepareCommit());
    }
  }

  private static void compact(FileStoreTable table) throws Exception {
    BatchWriteBuilder builder = table.newBatchWriteBuilder();
    if (table.bucketMode() == BucketMode.BUCKET_UNAWARE) {
      commit(builder, compactWithoutBuckets(table));
      return;
    }
    try (IOManager spill = spill(); BatchTableWrite write = builder.newWrite()) {
      write.withIOManager(spill);
      for (BucketEntry bucket : table.newSnapshotReader().bucketEntries()) {
        write.compact(bucket.partition(), bucket.bucket(), true);
      }
      commit(builder, write.prepareCommit());
    }
  }

  /** Such a table's writer never compacts. Paimon plans separate tasks for it. */
  private static List<CommitMessage> compactWithoutBuckets(FileStoreTable table) throws Exception {
    FileStoreTable eager = table.copy(Map.of("compaction.min.file-num", "2"));
    List<CommitMessage> messages = new ArrayList<>();
    if (table.latestSnapshot().isEmpty()) {
      return messages;
    }
    BaseAppendFileStoreWrite write = (BaseAppendFileStoreWrite) eager.store().newWrite("compaction");
    try {
      for (AppendCompactTask task : new AppendCompactCoordinator(eager, false).run()) {
        messages.add(task.doCompact(eager, write));
      }
    } finally {
      write.close();
    }
    return messages;
  }

  private static void commit(BatchWriteBuilder builder, List<CommitMessage> messages) throws Exception {
    try (BatchTableCommit commit = builder.newCommit()) {
      commit.commit(messages);
    }
  }

  private static IOManager spill() {
    return IOManager.create(System.getProperty("java.io.tmpdir"));
  }

  private static List<Object> rowToJson(InternalRow row, RowType type) {
    return IntStream.range(0, type.getFieldCount()).mapToObj(index -> toJson(row, index, type.getTypeAt(index))).toList();
  }

  private static Object toJson(DataGetters parent, int position, DataType type) {
    Object value = InternalRowUtils.get(parent, position, type);
    if (value == null) {
      return null;
    }
    return switch (type.getTypeRoot()) {
      case CHAR, VARCHAR, DOUBLE -> value.toString();
      // A float's own shortest text would parse to another double.
      case FLOAT -> Double.toString((Float) value);
      case DECIMAL -> ((Decimal) value).toBigDecimal().toPlainString();
      case BINARY, VARBINARY -> HexFormat.of().formatHex((byte[]) value);
      case TIMESTAMP_WITHOUT_TIME_ZONE, TIMESTAMP_WITH_LOCAL_TIME_ZONE -> ((Timestamp) value).toMicros();
      case ROW -> rowToJson((InternalRow) value, (RowType) type);
      case ARRAY -> arrayToJson((InternalArray) value, ((ArrayType) type).getElementType());
      case MAP -> {
        List<Object> keys = arrayToJson(((InternalMap) value).keyArray(), ((MapType) type).getKeyType());
        List<Object> values = arrayToJson(((InternalMap) value).valueArray(), ((MapType) type).getValueType());
        yield IntStream.range(0, keys.size()).mapToObj(index -> new Object[] {keys.get(index), values.get(index)}).toList();
      }
      default -> value;
    };
  }

  private static List<Object> arrayToJson(InternalArray array, DataType element) {
    return IntStream.range(0, array.size()).mapToObj(index -> toJson(array, index, element)).toList();
  }

  private static Object fromJson(JsonNode value, DataType type) {
    if (value.isNull()) {
      return null;
    }
    return switch (type.getTypeRoot()) {
      case BOOLEAN -> value.asBoolean();
      case TINYINT -> Byte.parseByte(value.asText());
      case SMALLINT -> Short.parseShort(value.asText());
      case INTEGER, DATE, TIME_WITHOUT_TIME_ZONE -> Integer.parseInt(value.asText());
      case BIGINT -> Long.parseLong(value.asText());
      case FLOAT -> Float.parseFloat(value.asText());
      case DOUBLE -> Double.parseDouble(value.asText());
      case CHAR, VARCHAR -> BinaryString.fromString(value.asText());
      case BINARY, VARBINARY -> HexFormat.of().parseHex(value.asText());
      case TIMESTAMP_WITHOUT_TIME_ZONE, TIMESTAMP_WITH_LOCAL_TIME_ZONE -> Timestamp.fromMicros(value.asLong());
      case DECIMAL -> {
        DecimalType decimal = (DecimalType) type;
        yield Decimal.fromBigDecimal(new BigDecimal(value.asText()), decimal.getPrecision(), decimal.getScale());
      }
      case ROW -> GenericRow.of(
          IntStream.range(0, value.size()).mapToObj(index -> fromJson(value.get(index), ((RowType) type).getTypeAt(index))).toArray());
      case ARRAY -> new GenericArray(
          IntStream.range(0, value.size()).mapToObj(index -> fromJson(value.get(index), ((ArrayType) type).getElementType())).toArray());
      case MAP -> {
        MapType map = (MapType) type;
        Map<Object, Object> entries = new LinkedHashMap<>();
        value.forEach(pair -> entries.put(fromJson(pair.get(0), map.getKeyType()), fromJson(pair.get(1), map.getValueType())));
        yield new GenericMap(entries);
      }
      default -> throw new IllegalArgumentException("unsupported type: " + type);
    };
  }
}
