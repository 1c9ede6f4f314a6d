import java.io.IOException;
import java.net.URI;
import java.util.List;
import java.util.Map;
import java.util.Set;
import javax.security.auth.callback.Callback;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerToken;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;

/** Lets a broker take tokens that are not JWTs, such as MSK's. It asks the test, at the address in its login line. */
public class AskForTokens implements AuthenticateCallbackHandler {
    record Token(String value, Set<String> scope, long lifetimeMs, String principalName, Long startTimeMs)
            implements OAuthBearerToken {}

    private String address;

    @Override
    public void configure(Map<String, ?> settings, String mechanism, List<AppConfigurationEntry> logins) {
        address = (String) logins.get(0).getOptions().get("ask");
    }

    @Override
    public void handle(Callback[] callbacks) {
        for (Callback callback : callbacks) {
            if (callback instanceof OAuthBearerValidatorCallback check) {
                try {
                    URI.create(address + "/" + check.tokenValue()).toURL().openStream().close();
                    check.token(new Token(check.tokenValue(), Set.of(), System.currentTimeMillis() + 900_000, "cdc", null));
                } catch (IOException refusal) {
                    check.error("invalid_token", null, null);
                }
            }
        }
    }

    @Override
    public void close() {}
}
