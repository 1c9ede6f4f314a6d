//! Gives a client its first token, and each later one for as long as the client lives.

use std::ffi::{CString, c_char};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use pipeline_api::{Code, Error, Result, lock};
use rdkafka::bindings as native;
use rdkafka::types::RDKafkaRespErr;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::cache::{RETRY_PAUSE, Token, Tokens};

const MIN_PAUSE: Duration = Duration::from_millis(100);
/// Tokens expire by the wall clock, which goes on while a machine is suspended. So it is looked at this often.
const MAX_PAUSE: Duration = Duration::from_secs(30);

struct NativeClient(*mut native::rd_kafka_t);

// SAFETY: librdkafka allows a token to be set from any thread.
unsafe impl Send for NativeClient {}

/// It holds `None` once the client is about to be destroyed.
type SharedClient = Arc<Mutex<Option<NativeClient>>>;

pub struct Renewal {
    client: SharedClient,
    _task: AbortOnDropHandle<()>,
}

impl Renewal {
    /// Blocks until the client has a token, so that a refusal is reported as such and not as a timeout.
    ///
    /// # Safety
    ///
    /// `client` must stay alive until the result has been dropped.
    pub unsafe fn start(client: *mut native::rd_kafka_t, tokens: Arc<Tokens>) -> Result<Self> {
        let runtime = Handle::try_current().map_err(|cause| Error::new(Code::Internal, cause.to_string()))?;
        let token = tokio::task::block_in_place(|| runtime.block_on(tokens.get()))?;
        let client: SharedClient = Arc::new(Mutex::new(Some(NativeClient(client))));
        set_token(&client, &tokens, &token)?;

        let task = runtime.spawn(keep_renewing(client.clone(), tokens, token.renew_at));
        Ok(Self { client, _task: AbortOnDropHandle::new(task) })
    }
}

impl Drop for Renewal {
    /// An aborted task may still be running, so it is the lock that keeps it away from a destroyed client.
    fn drop(&mut self) {
        *lock(&self.client) = None;
    }
}

async fn keep_renewing(client: SharedClient, tokens: Arc<Tokens>, mut renew_at: SystemTime) {
    loop {
        let pause = renew_at.duration_since(SystemTime::now()).unwrap_or_default();
        tokio::time::sleep(pause.clamp(MIN_PAUSE, MAX_PAUSE)).await;

        // A failure is reported by the call that a broker refuses because of it.
        renew_at = match tokens.get().await {
            Ok(token) if set_token(&client, &tokens, &token).is_ok() => token.renew_at,
            _ => SystemTime::now() + RETRY_PAUSE,
        };
    }
}

fn set_token(client: &SharedClient, tokens: &Tokens, token: &Token) -> Result<()> {
    let value = CString::new(token.value.expose()).map_err(|_| Error::new(Code::Internal, "a token holds a NUL"))?;
    let expires_millis = token.expires_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64;
    let mut extensions: Vec<*const c_char> = Vec::new();
    for extension in &tokens.extensions {
        extensions.push(extension.name.as_ptr());
        extensions.push(extension.value.as_ptr());
    }
    let mut reason: [c_char; 512] = [0; 512];

    let client = lock(client);
    let Some(client) = client.as_ref() else { return Ok(()) };
    // SAFETY: the client lives while its lock is held. librdkafka copies the texts, which outlive the call.
    let outcome = unsafe {
        native::rd_kafka_oauthbearer_set_token(
            client.0,
            value.as_ptr(),
            expires_millis,
            // librdkafka only shows this name in errors. The broker takes the user's from the token.
            c"pipeline".as_ptr(),
            extensions.as_mut_ptr(),
            extensions.len(),
            reason.as_mut_ptr(),
            reason.len(),
        )
    };
    match outcome {
        RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR => Ok(()),
        // The texts have been checked, so only the time can be wrong.
        RDKafkaRespErr::RD_KAFKA_RESP_ERR__INVALID_ARG => {
            Err(Error::new(Code::Busy, "the token for Kafka expired before it could be used"))
        }
        other => Err(Error::new(Code::Internal, format!("the Kafka client takes no token: {other:?}"))),
    }
}
