import java.net.InetAddress;
import java.net.UnknownHostException;
import java.util.Arrays;
import java.util.Collections;
import java.util.Hashtable;
import java.util.List;
import javax.naming.Context;
import javax.naming.NamingException;
import javax.naming.directory.InitialDirContext;

/**
 * Resolves each argument, and prints a line of answers for each. A name that begins with an
 * underscore is asked for SRV through JNDI, and any other for its addresses. If LOOKUPS is set, an
 * unknown host prints an empty line.
 */
final class Lookups {
  private Lookups() {}

  private static List<String> addresses(String name) throws UnknownHostException {
    try {
      return Arrays.stream(InetAddress.getAllByName(name)).map(InetAddress::getHostAddress).toList();
    } catch (UnknownHostException unknown) {
      if (System.getenv("LOOKUPS") == null) {
        throw unknown;
      }
      return List.of();
    }
  }

  private static List<String> targets(String name) throws NamingException {
    var settings = new Hashtable<String, String>();
    settings.put(Context.INITIAL_CONTEXT_FACTORY, "com.sun.jndi.dns.DnsContextFactory");
    // With one attempt, a lost query fails the lookup.
    settings.put("com.sun.jndi.dns.timeout.retries", "1");
    settings.put("com.sun.jndi.dns.timeout.initial", "5000");
    var records = new InitialDirContext(settings).getAttributes(name, new String[] {"SRV"});
    return Collections.list(records.get("SRV").getAll()).stream()
        .map(record -> record.toString().split(" ")[3])
        .toList();
  }

  public static void main(String[] names) throws NamingException, UnknownHostException {
    for (String name : names) {
      System.out.println(String.join(" ", name.startsWith("_") ? targets(name) : addresses(name)));
    }
  }
}
