import java.math.BigDecimal;
import org.apache.paimon.catalog.CatalogContext;
import org.apache.paimon.catalog.CatalogFactory;
import org.apache.paimon.catalog.Identifier;
import org.apache.paimon.fs.Path;

/** Prints the count of a warehouse's orders, and the sums of their ids and amounts. Paimon's reader merges the files. */
public class PaimonTotals {
    public static void main(String[] arguments) throws Exception {
        try (var catalog = CatalogFactory.createCatalog(CatalogContext.create(new Path(arguments[0])))) {
            var table = catalog.getTable(Identifier.create("public", "orders"));
            var read = table.newReadBuilder().withReadType(table.rowType().project("id", "amount"));
            var rows = read.newRead().createReader(read.newScan().plan()).toCloseableIterator();
            long count = 0, ids = 0, cents = 0;
            while (rows.hasNext()) {
                var row = rows.next();
                count += 1;
                ids += row.getLong(0);
                cents += row.getDecimal(1, 10, 2).toUnscaledLong();
            }
            rows.close();
            System.out.println(count + " " + ids + " " + BigDecimal.valueOf(cents, 2));
        }
    }
}
