//! Checks the server's version and settings, and the rights of our role.

use pipeline_api::{Code, Problem, Result};
use serde::Deserialize;

use crate::client::{Session, sql};
use crate::config::PostgresConfig;
use crate::hosting::{AppliesAt, Hosting};

const MIN_VERSION: i32 = 140_000;
/// The first release that decodes its log on a standby.
const MIN_STANDBY_VERSION: i32 = 160_000;
/// A fix that raises a limit raises it by this much.
const LIMIT_INCREASE: i64 = 4;

#[derive(Deserialize)]
pub struct ServerFacts {
    wal_level: String,
    /// The server is a standby whose primary may remove the rows that our slot needs.
    lacks_feedback: bool,
    can_replicate: bool,
    /// RDS takes no IAM token on a replication connection.
    refuses_iam_replication: bool,
    #[serde(skip)]
    hosting: Hosting,
    /// Our role may create a publication in the database.
    pub can_publish: bool,
    max_slots: i64,
    slots: i64,
    max_senders: i64,
    senders: i64,
}

/// Amazon RDS grants replication through the role `rds_replication`.
const SERVER_FACTS: &str = "
    SELECT current_setting('wal_level') AS wal_level,
           pg_is_in_recovery() AND NOT current_setting('hot_standby_feedback')::bool AS lacks_feedback,
           rolsuper OR rolreplication OR COALESCE(pg_has_role(to_regrole('rds_replication'), 'MEMBER'), false) AS can_replicate,
           COALESCE(current_setting('rds.iam_auth_for_replication', true) IN ('off', '0'), false) AS refuses_iam_replication,
           has_database_privilege(current_database(), 'CREATE') AND NOT pg_is_in_recovery() AS can_publish,
           current_setting('max_replication_slots')::int AS max_slots, (SELECT count(*) FROM pg_replication_slots) AS slots,
           current_setting('max_wal_senders')::int AS max_senders, (SELECT count(*) FROM pg_stat_replication) AS senders
    FROM pg_roles WHERE rolname = current_user";

impl ServerFacts {
    /// Returns `None` if the server is too old.
    pub async fn of_supported(session: &Session) -> Result<Option<Self>> {
        let min_version = if session.is_standby { MIN_STANDBY_VERSION } else { MIN_VERSION };
        let facts: Option<Self> = session.select(SERVER_FACTS, &[]).await?.pop();
        let Some(facts) = facts.filter(|_| session.version >= min_version) else { return Ok(None) };
        let hosting = Hosting::find(session).await?;
        Ok(Some(Self { hosting, ..facts }))
    }

    pub fn problems(&self, config: &PostgresConfig) -> Vec<Problem> {
        let mut problems = Vec::new();
        if self.wal_level != "logical" {
            let fix = self.hosting.log_rows();
            let problem = Problem::error(format!("wal_level is {}, and must be logical", self.wal_level)).fix(fix);
            problems.push(problem.with_code(Code::ServerSetting));
        }
        if self.lacks_feedback {
            let problem = Problem::error("hot_standby_feedback is off, so the primary's VACUUM would ruin the slot")
                .fix(self.hosting.set("hot_standby_feedback", "on", AppliesAt::Reload));
            problems.push(problem.with_code(Code::ServerSetting));
        }
        if !self.can_replicate {
            let user = sql::identifier(&config.server.login.user);
            let fix = self.hosting.allow_replication(&config.server.login.user);
            let problem = Problem::error(format!("role {user} may not replicate")).fix(fix);
            problems.push(problem.about_writing().with_code(Code::PermissionDenied));
        }
        if self.refuses_iam_replication && config.server.login.tokens.is_some() {
            let problem = Problem::error("rds.iam_auth_for_replication is off, so the log cannot be read with IAM")
                .fix(self.hosting.set("rds.iam_auth_for_replication", "1", AppliesAt::Reload));
            problems.push(problem.about_writing().with_code(Code::ServerSetting));
        }
        problems
    }

    /// The statements that remove [`Self::problems`].
    pub fn fixes(&self, config: &PostgresConfig) -> Vec<String> {
        self.problems(config).into_iter().filter_map(|problem| problem.fix).collect()
    }

    /// An error if no WAL sender is free. It is retried, since a sender is freed when its client disconnects.
    pub fn lacks_free_sender(&self) -> Option<Problem> {
        if self.senders < self.max_senders {
            return None;
        }
        Some(self.limit_reached("WAL sender", "max_wal_senders", self.max_senders).with_code(Code::Busy))
    }

    /// An error if no further slot can be created.
    pub fn lacks_free_slot(&self) -> Option<Problem> {
        if self.slots < self.max_slots {
            return None;
        }
        Some(self.limit_reached("slot", "max_replication_slots", self.max_slots).with_code(Code::ServerSetting))
    }

    fn limit_reached(&self, resource: &str, setting: &str, limit: i64) -> Problem {
        let fix = self.hosting.set(setting, &(limit + LIMIT_INCREASE).to_string(), AppliesAt::Restart);
        Problem::error(format!("no {resource} is free: {setting} is {limit}")).fix(fix)
    }
}
