//! A connection to the primary that was elected when it was opened.

use std::sync::Arc;
use std::time::Duration;

use mongodb::bson::oid::ObjectId;
use mongodb::bson::{Document, RawDocument, RawDocumentBuf, doc};
use mongodb::{Client, ClientSession};
use pipeline_api::{Code, Error, Result, now_micros};

use super::address::Address;
use super::errors::{bad_reply, describe};
use super::time::ClusterTime;

/// That of MongoDB 6.0, which brought pre- and post-images.
const LEAST_WIRE_VERSION: i32 = 17;
/// While a command has no answer, the primary is asked this often whether it still is one.
const LIVENESS_INTERVAL: Duration = Duration::from_secs(5);
const LIVENESS_TIMEOUT: Duration = Duration::from_secs(20);
const MAJORITY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Connection {
    client: Client,
    /// Names the server in messages.
    name: Arc<str>,
    election: Option<ObjectId>,
    /// How many microseconds the server's clock is ahead of ours.
    clock_skew: i64,
}

impl Connection {
    pub async fn open(address: &Address) -> Result<Self> {
        let options = address.client_options().await.map_err(|cause| describe("MongoDB", &cause))?;
        let hosts: Vec<String> = options.hosts.iter().map(ToString::to_string).collect();
        let name = format!("MongoDB at {}", hosts.join(", "));
        let client = Client::with_options(options).map_err(|cause| describe(&name, &cause))?;
        let mut connection = Self { client, name: name.into(), election: None, clock_skew: 0 };

        let hello = connection.hello().await?;
        connection.check_deployment(&hello)?;
        connection.election = hello.get_object_id("electionId").ok();
        let server_millis = hello.get_datetime("localTime").map_err(bad_reply)?.timestamp_millis();
        connection.clock_skew = server_millis.saturating_mul(1000).saturating_sub(now_micros());
        Ok(connection)
    }

    fn check_deployment(&self, hello: &RawDocument) -> Result<()> {
        let refuse = |cause: &str, fix: &str| {
            Err(Error::new(Code::ServerSetting, format!("{} {cause}", self.name)).with_fix(fix))
        };
        // Of a replica set's members, only those of a sharded cluster have this field.
        let is_shard = hello.get_bool("isImplicitDefaultMajorityWC").is_ok();
        if hello.get_str("msg").is_ok_and(|message| message == "isdbgrid") || is_shard {
            return refuse("belongs to a sharded cluster, which is not supported", "use a replica set");
        }
        if hello.get_bool("isreplicaset").is_ok() {
            return refuse("has not been initiated", "run `rs.initiate()` in mongosh");
        }
        if hello.get_str("setName").is_err() {
            let fix = "start it with `--replSet rs0`, and run `rs.initiate()` in mongosh. One member is enough";
            return refuse("is not a replica set, and so has no change stream", fix);
        }
        if hello.get_i32("maxWireVersion").map_err(bad_reply)? < LEAST_WIRE_VERSION {
            return refuse("is older than version 6.0, and so has no post-images", "upgrade it");
        }
        if !hello.get_bool("isWritablePrimary").unwrap_or(false) {
            let error = Error::new(Code::Busy, format!("{} is not the primary", self.name));
            return Err(error.with_fix("list all members in `uri`, without `directConnection`"));
        }
        Ok(())
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The server's time in microseconds since 1970.
    pub fn now(&self) -> i64 {
        now_micros().saturating_add(self.clock_skew)
    }

    pub(super) async fn session(&self) -> Result<ClientSession> {
        self.client.start_session().await.map_err(|cause| describe(&self.name, &cause))
    }

    pub async fn run(&self, database: &str, command: Document) -> Result<RawDocumentBuf> {
        self.run_in(&mut self.session().await?, database, command).await
    }

    /// A command may rightly take long, so it has no timeout. It fails once its primary is gone.
    pub(super) async fn run_in(
        &self,
        session: &mut ClientSession,
        database: &str,
        command: Document,
    ) -> Result<RawDocumentBuf> {
        let database = self.client.database(database);
        tokio::select! {
            reply = database.run_command(command).session(session).as_raw() => {
                reply.map_err(|cause| describe(&self.name, &cause))
            }
            error = self.primary_lost() => Err(error),
        }
    }

    async fn primary_lost(&self) -> Error {
        loop {
            tokio::time::sleep(LIVENESS_INTERVAL).await;
            match self.hello().await {
                Ok(hello) if hello.get_object_id("electionId").ok() == self.election => {}
                Ok(_) => return Error::new(Code::Busy, format!("{} has elected a new primary", self.name)),
                Err(error) => return error,
            }
        }
    }

    async fn hello(&self) -> Result<RawDocumentBuf> {
        let admin = self.client.database("admin");
        match tokio::time::timeout(LIVENESS_TIMEOUT, admin.run_command(doc! { "hello": 1 }).as_raw()).await {
            Ok(reply) => reply.map_err(|cause| describe(&self.name, &cause)),
            Err(_) => Err(Error::new(Code::Unreachable, format!("{} does not answer", self.name))),
        }
    }

    /// A new primary lacks `majorityOpTime` until a majority has one of its writes.
    async fn last_write(&self, kind: &str) -> Result<Option<ClusterTime>> {
        let hello = self.hello().await?;
        let time = hello.get_document("lastWrite").and_then(|times| times.get_document(kind)?.get_timestamp("ts"));
        Ok(time.ok().map(ClusterTime::from))
    }

    /// The time of the latest write. It returns once a majority has that write, so that no election can undo it.
    pub async fn head(&self) -> Result<ClusterTime> {
        let head = self.last_write("opTime").await?;
        let head = head.ok_or_else(|| Error::new(Code::Busy, format!("{} has no oplog yet", self.name)))?;
        let deadline = tokio::time::Instant::now() + MAJORITY_TIMEOUT;
        while self.last_write("majorityOpTime").await? < Some(head) {
            if tokio::time::Instant::now() > deadline {
                let error = Error::new(Code::Busy, format!("{}: its writes do not reach a majority", self.name));
                return Err(error.with_fix("bring its secondaries back"));
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(head)
    }
}
